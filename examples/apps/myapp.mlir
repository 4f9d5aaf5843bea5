// One core thresholds 256 bytes: 255 where a byte is above the level, and 0 elsewhere.
module {
  AIE.device(ipu) {
    %host = AIE.tile(0, 0)
    %worker = AIE.tile(0, 2)
    %parameters = AIE.buffer(%worker) {sym_name = "threshold"} : memref<1xi32>
    AIE.objectFifo @in(%host, {%worker}, 2 : i32) : !AIE.objectFifo<memref<256xui8>>
    AIE.objectFifo @out(%worker, {%host}, 2 : i32) : !AIE.objectFifo<memref<256xui8>>
    func.func private @thresholdLine(memref<256xui8>, memref<256xui8>, i32, i16, i16, i8) -> ()

    AIE.core(%worker) {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %forever = arith.constant 0xFFFFFFFF : index
      %width = arith.constant 256 : i32
      %white = arith.constant 255 : i16
      %binary = arith.constant 0 : i8
      scf.for %i = %c0 to %forever step %c1 {
        %ins = AIE.objectFifo.acquire @in(Consume, 1) : !AIE.objectFifoSubview<memref<256xui8>>
        %in = AIE.objectFifo.subview.access %ins[0] : !AIE.objectFifoSubview<memref<256xui8>> -> memref<256xui8>
        %outs = AIE.objectFifo.acquire @out(Produce, 1) : !AIE.objectFifoSubview<memref<256xui8>>
        %out = AIE.objectFifo.subview.access %outs[0] : !AIE.objectFifoSubview<memref<256xui8>> -> memref<256xui8>
        %level = memref.load %parameters[%c0] : memref<1xi32>
        %level16 = arith.trunci %level : i32 to i16
        func.call @thresholdLine(%in, %out, %width, %level16, %white, %binary) : (memref<256xui8>, memref<256xui8>, i32, i16, i16, i8) -> ()
        AIE.objectFifo.release @in(Consume, 1)
        AIE.objectFifo.release @out(Produce, 1)
      }
      AIE.end
    }

    func.func @sequence(%in : memref<64xi32>, %out : memref<64xi32>) {
      %c0 = arith.constant 0 : i32
      %c1 = arith.constant 1 : i32
      %words = arith.constant 64 : i32
      AIEX.ipu.rtp_write(0, 2, 0, 127) {buffer_sym_name = "threshold"}
      AIEX.ipu.dma_memcpy_nd(%c0, %c0, %in[%c0, %c0, %c0, %c0][%c1, %c1, %c1, %words][%c0, %c0, %c0]) {metadata = @in, id = 0 : i32} : (i32, i32, memref<64xi32>, [i32,i32,i32,i32], [i32,i32,i32,i32], [i32,i32,i32])
      AIEX.ipu.dma_memcpy_nd(%c0, %c0, %out[%c0, %c0, %c0, %c0][%c1, %c1, %c1, %words][%c0, %c0, %c0]) {metadata = @out, id = 1 : i32} : (i32, i32, memref<64xi32>, [i32,i32,i32,i32], [i32,i32,i32,i32], [i32,i32,i32])
      AIEX.ipu.sync {column = 0 : i32, row = 0 : i32, direction = 0 : i32, channel = 0 : i32, column_num = 1 : i32, row_num = 1 : i32}
      return
    }
  }
}
