// RGBA in and out: grey, a Laplacian, then a threshold. edge_map.py fills in the picture's size.
module {
  AIE.device(ipu) {
    %host = AIE.tile(0, 0)
    %to_gray = AIE.tile(0, 2)
    %filter = AIE.tile(0, 3)
    %threshold = AIE.tile(0, 4)
    %parameters = AIE.buffer(%threshold) {sym_name = "threshold"} : memref<1xi32>
    AIE.objectFifo @picture(%host, {%to_gray}, 2 : i32) : !AIE.objectFifo<memref<${width}xi32>>
    AIE.objectFifo @gray(%to_gray, {%filter}, 4 : i32) : !AIE.objectFifo<memref<${width}xui8>>
    AIE.objectFifo @slopes(%filter, {%threshold}, 2 : i32) : !AIE.objectFifo<memref<${width}xui8>>
    AIE.objectFifo @mask(%threshold, {%threshold}, 1 : i32) : !AIE.objectFifo<memref<${width}xui8>>
    AIE.objectFifo @edges(%threshold, {%host}, 2 : i32) : !AIE.objectFifo<memref<${width}xi32>>
    func.func private @rgba2grayLine(memref<${width}xi32>, memref<${width}xui8>, i32) -> ()
    func.func private @filter2dLine(memref<${width}xui8>, memref<${width}xui8>, memref<${width}xui8>, memref<${width}xui8>, i32, memref<3x3xi16>) -> ()
    func.func private @thresholdLine(memref<${width}xui8>, memref<${width}xui8>, i32, i16, i16, i8) -> ()
    func.func private @gray2rgbaLine(memref<${width}xui8>, memref<${width}xi32>, i32) -> ()

    AIE.core(%to_gray) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %forever = arith.constant 0xFFFFFFFF : index
      %width = arith.constant ${width} : i32
      scf.for %i = %c0 to %forever step %c1 {
        %ins = AIE.objectFifo.acquire @picture(Consume, 1) : !AIE.objectFifoSubview<memref<${width}xi32>>
        %in = AIE.objectFifo.subview.access %ins[0] : !AIE.objectFifoSubview<memref<${width}xi32>> -> memref<${width}xi32>
        %outs = AIE.objectFifo.acquire @gray(Produce, 1) : !AIE.objectFifoSubview<memref<${width}xui8>>
        %out = AIE.objectFifo.subview.access %outs[0] : !AIE.objectFifoSubview<memref<${width}xui8>> -> memref<${width}xui8>
        func.call @rgba2grayLine(%in, %out, %width) : (memref<${width}xi32>, memref<${width}xui8>, i32) -> ()
        AIE.objectFifo.release @picture(Consume, 1)
        AIE.objectFifo.release @gray(Produce, 1)
      }
      AIE.end
    }

    AIE.core(%filter) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %forever = arith.constant 0xFFFFFFFF : index
      %width = arith.constant ${width} : i32
      %c2 = arith.constant 2 : index
      %last_row = arith.constant ${last_row} : index
      // Weights are scaled by 4096.
      %zero = arith.constant 0 : i16
      %one = arith.constant 4096 : i16
      %minus_four = arith.constant -16384 : i16
      %weights = memref.alloc() : memref<3x3xi16>
      memref.store %zero, %weights[%c0, %c0] : memref<3x3xi16>
      memref.store %one, %weights[%c0, %c1] : memref<3x3xi16>
      memref.store %zero, %weights[%c0, %c2] : memref<3x3xi16>
      memref.store %one, %weights[%c1, %c0] : memref<3x3xi16>
      memref.store %minus_four, %weights[%c1, %c1] : memref<3x3xi16>
      memref.store %one, %weights[%c1, %c2] : memref<3x3xi16>
      memref.store %zero, %weights[%c2, %c0] : memref<3x3xi16>
      memref.store %one, %weights[%c2, %c1] : memref<3x3xi16>
      memref.store %zero, %weights[%c2, %c2] : memref<3x3xi16>
      scf.for %frame = %c0 to %forever step %c1 {
        // The top and bottom rows stand in for their missing neighbours.
        %top_lines = AIE.objectFifo.acquire @gray(Consume, 2) : !AIE.objectFifoSubview<memref<${width}xui8>>
        %first = AIE.objectFifo.subview.access %top_lines[0] : !AIE.objectFifoSubview<memref<${width}xui8>> -> memref<${width}xui8>
        %second = AIE.objectFifo.subview.access %top_lines[1] : !AIE.objectFifoSubview<memref<${width}xui8>> -> memref<${width}xui8>
        %top_outs = AIE.objectFifo.acquire @slopes(Produce, 1) : !AIE.objectFifoSubview<memref<${width}xui8>>
        %top_out = AIE.objectFifo.subview.access %top_outs[0] : !AIE.objectFifoSubview<memref<${width}xui8>> -> memref<${width}xui8>
        func.call @filter2dLine(%first, %first, %second, %top_out, %width, %weights) : (memref<${width}xui8>, memref<${width}xui8>, memref<${width}xui8>, memref<${width}xui8>, i32, memref<3x3xi16>) -> ()
        AIE.objectFifo.release @slopes(Produce, 1)
        scf.for %row = %c1 to %last_row step %c1 {
          %middle_lines = AIE.objectFifo.acquire @gray(Consume, 3) : !AIE.objectFifoSubview<memref<${width}xui8>>
          %above = AIE.objectFifo.subview.access %middle_lines[0] : !AIE.objectFifoSubview<memref<${width}xui8>> -> memref<${width}xui8>
          %line = AIE.objectFifo.subview.access %middle_lines[1] : !AIE.objectFifoSubview<memref<${width}xui8>> -> memref<${width}xui8>
          %below = AIE.objectFifo.subview.access %middle_lines[2] : !AIE.objectFifoSubview<memref<${width}xui8>> -> memref<${width}xui8>
          %middle_outs = AIE.objectFifo.acquire @slopes(Produce, 1) : !AIE.objectFifoSubview<memref<${width}xui8>>
          %middle_out = AIE.objectFifo.subview.access %middle_outs[0] : !AIE.objectFifoSubview<memref<${width}xui8>> -> memref<${width}xui8>
          func.call @filter2dLine(%above, %line, %below, %middle_out, %width, %weights) : (memref<${width}xui8>, memref<${width}xui8>, memref<${width}xui8>, memref<${width}xui8>, i32, memref<3x3xi16>) -> ()
          AIE.objectFifo.release @gray(Consume, 1)
          AIE.objectFifo.release @slopes(Produce, 1)
        }
        %bottom_lines = AIE.objectFifo.acquire @gray(Consume, 2) : !AIE.objectFifoSubview<memref<${width}xui8>>
        %next_to_last = AIE.objectFifo.subview.access %bottom_lines[0] : !AIE.objectFifoSubview<memref<${width}xui8>> -> memref<${width}xui8>
        %last = AIE.objectFifo.subview.access %bottom_lines[1] : !AIE.objectFifoSubview<memref<${width}xui8>> -> memref<${width}xui8>
        %bottom_outs = AIE.objectFifo.acquire @slopes(Produce, 1) : !AIE.objectFifoSubview<memref<${width}xui8>>
        %bottom_out = AIE.objectFifo.subview.access %bottom_outs[0] : !AIE.objectFifoSubview<memref<${width}xui8>> -> memref<${width}xui8>
        func.call @filter2dLine(%next_to_last, %last, %last, %bottom_out, %width, %weights) : (memref<${width}xui8>, memref<${width}xui8>, memref<${width}xui8>, memref<${width}xui8>, i32, memref<3x3xi16>) -> ()
        AIE.objectFifo.release @gray(Consume, 2)
        AIE.objectFifo.release @slopes(Produce, 1)
      }
      AIE.end
    }

    AIE.core(%threshold) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %forever = arith.constant 0xFFFFFFFF : index
      %width = arith.constant ${width} : i32
      %white = arith.constant 255 : i16
      %binary = arith.constant 0 : i8
      scf.for %i = %c0 to %forever step %c1 {
        %ins = AIE.objectFifo.acquire @slopes(Consume, 1) : !AIE.objectFifoSubview<memref<${width}xui8>>
        %in = AIE.objectFifo.subview.access %ins[0] : !AIE.objectFifoSubview<memref<${width}xui8>> -> memref<${width}xui8>
        %new_masks = AIE.objectFifo.acquire @mask(Produce, 1) : !AIE.objectFifoSubview<memref<${width}xui8>>
        %new_mask = AIE.objectFifo.subview.access %new_masks[0] : !AIE.objectFifoSubview<memref<${width}xui8>> -> memref<${width}xui8>
        %level = memref.load %parameters[%c0] : memref<1xi32>
        %level16 = arith.trunci %level : i32 to i16
        func.call @thresholdLine(%in, %new_mask, %width, %level16, %white, %binary) : (memref<${width}xui8>, memref<${width}xui8>, i32, i16, i16, i8) -> ()
        AIE.objectFifo.release @slopes(Consume, 1)
        AIE.objectFifo.release @mask(Produce, 1)
        %masks = AIE.objectFifo.acquire @mask(Consume, 1) : !AIE.objectFifoSubview<memref<${width}xui8>>
        %mask = AIE.objectFifo.subview.access %masks[0] : !AIE.objectFifoSubview<memref<${width}xui8>> -> memref<${width}xui8>
        %outs = AIE.objectFifo.acquire @edges(Produce, 1) : !AIE.objectFifoSubview<memref<${width}xi32>>
        %out = AIE.objectFifo.subview.access %outs[0] : !AIE.objectFifoSubview<memref<${width}xi32>> -> memref<${width}xi32>
        func.call @gray2rgbaLine(%mask, %out, %width) : (memref<${width}xui8>, memref<${width}xi32>, i32) -> ()
        AIE.objectFifo.release @mask(Consume, 1)
        AIE.objectFifo.release @edges(Produce, 1)
      }
      AIE.end
    }

    func.func @sequence(%in : memref<${pixels}xi32>, %out : memref<${pixels}xi32>) {
      %c0 = arith.constant 0 : i32
      %c1 = arith.constant 1 : i32
      %words = arith.constant ${pixels} : i32
      AIEX.ipu.rtp_write(0, 4, 0, 40) {buffer_sym_name = "threshold"}
      AIEX.ipu.dma_memcpy_nd(%c0, %c0, %in[%c0, %c0, %c0, %c0][%c1, %c1, %c1, %words][%c0, %c0, %c0]) {metadata = @picture, id = 0 : i32} : (i32, i32, memref<${pixels}xi32>, [i32,i32,i32,i32], [i32,i32,i32,i32], [i32,i32,i32])
      AIEX.ipu.dma_memcpy_nd(%c0, %c0, %out[%c0, %c0, %c0, %c0][%c1, %c1, %c1, %words][%c0, %c0, %c0]) {metadata = @edges, id = 1 : i32} : (i32, i32, memref<${pixels}xi32>, [i32,i32,i32,i32], [i32,i32,i32,i32], [i32,i32,i32])
      AIEX.ipu.sync {column = 0 : i32, row = 0 : i32, direction = 0 : i32, channel = 0 : i32, column_num = 1 : i32, row_num = 1 : i32}
      return
    }
  }
}
