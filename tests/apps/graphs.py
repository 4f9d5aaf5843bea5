"""Short ways to write the MLIR of test applications. Tile 0 is the interface, 1 the memory tile."""

import numpy as np

# The reader takes an element's type from its FIFO, so statements can all name this one.
_ANY = "memref<1xi32>"
_SUBVIEW = f"!AIE.objectFifoSubview<{_ANY}>"


def fifo(name, producer, consumers, nbytes):
    tiles = ", ".join(f"%t{row}" for row in np.atleast_1d(consumers))
    element = f"!AIE.objectFifo<memref<{nbytes}xui8>>"
    return f"AIE.objectFifo @{name}(%t{producer}, {{{tiles}}}, 2 : i32) : {element}\n"


def link(sources, targets):
    sides = (", ".join(f"@{name}" for name in side.split()) for side in (sources, targets))
    return "AIE.objectFifo.link [{}] -> [{}] ()\n".format(*sides)


def acquire(name, role, *elements):
    view = f"%{elements[0]}_view"
    lines = [f"{view} = AIE.objectFifo.acquire @{name}({role}, {len(elements)}) : {_SUBVIEW}"]
    for index, element in enumerate(elements):
        lines.append(
            f"%{element} = AIE.objectFifo.subview.access {view}[{index}] : {_SUBVIEW} -> {_ANY}"
        )
    return "\n".join(lines) + "\n"


def release(name, role, count=1):
    return f"AIE.objectFifo.release @{name}({role}, {count})\n"


def call(kernel, *arguments):
    return f"func.call @{kernel}({', '.join(f'%{each}' for each in arguments)}) : (i32) -> ()\n"


def constant(name, value, kind="i32"):
    return f"%{name} = arith.constant {value} : {kind}\n"


def load(name, buffer, index="c0"):
    return f"%{name} = memref.load %{buffer}[%{index}] : {_ANY}\n"


def loop(*body, stop="forever", counter="i"):
    return f"scf.for %{counter} = %c0 to %{stop} step %c1 {{\n{''.join(body)}}}\n"


def core(row, *body):
    return f"AIE.core(%t{row}) {{\n{''.join(body)}AIE.end\n}}\n"


def step(source, target, *body):
    """``body`` between taking %x from one FIFO and giving %y to another."""
    return (
        acquire(source, "Consume", "x")
        + acquire(target, "Produce", "y")
        + "".join(body)
        + release(source, "Consume")
        + release(target, "Produce")
    )


def parameter(row, slot, value):
    return f'AIEX.ipu.rtp_write(0, {row}, {slot}, {value}) {{buffer_sym_name = "p{row}"}}\n'


def transfer(argument, name, lengths, strides=(0, 0, 0), offset=0):
    """Sizes are in words, outermost first. A single length is a plain run."""
    lengths = (1, 1, 1, lengths) if isinstance(lengths, int) else lengths
    values = [0, 0, 0, offset, *lengths, *strides]
    names = [f"%{name}_{argument}_{offset}_{i}" for i in range(len(values))]
    lists = "".join(f"[{', '.join(part)}]" for part in (names[:4], names[4:8], names[8:]))
    return "".join(constant(n[1:], value) for n, value in zip(names, values, strict=True)) + (
        f"AIEX.ipu.dma_memcpy_nd(%c0, %c0, %b{argument}{lists}) "
        f"{{metadata = @{name}, id = {argument} : i32}} : (i32)\n"
    )


WAIT = "AIEX.ipu.sync {column = 0 : i32, direction = 0 : i32, channel = 0 : i32}\n"


def design(*parts, host):
    """A whole module. Each compute tile has a parameter buffer, %p2 to %p5."""
    tiles = "".join(f"%t{row} = AIE.tile(0, {row})\n" for row in range(6))
    buffers = "".join(
        f'%p{row} = AIE.buffer(%t{row}) {{sym_name = "p{row}"}} : memref<4xi32>\n'
        for row in range(2, 6)
    )
    numbers = "".join(constant(f"c{n}", n, "index") for n in range(5))
    numbers += constant("forever", "0xFFFFFFFF", "index")
    signature = ", ".join(f"%b{n} : {_ANY}" for n in range(3))
    sequence = f"func.func @sequence({signature}) {{\n{''.join(host)}{WAIT}return\n}}\n"
    return f"module {{ AIE.device(ipu) {{\n{tiles}{buffers}{numbers}{''.join(parts)}{sequence}}} }}"


def through(words, out_words=None):
    """The host side of an application with the FIFOs @in and @out."""
    return [transfer(0, "in", words), transfer(1, "out", out_words or words)]


def one_core(*body, line=16, lines=4, before=(), host=()):
    """One core that runs ``body`` on each line."""
    return design(
        fifo("in", 0, 2, line),
        fifo("out", 2, 0, line),
        core(2, constant("n", line), *before, loop(step("in", "out", *body))),
        host=[*host, *through(line * lines // 4)],
    )


def thresholder(line=16, lines=4):
    """Has the parameters p2.level (100), p2.peak (255) and p2.mode (0)."""
    return one_core(
        load("level", "p2"),
        load("peak", "p2", "c1"),
        load("mode", "p2", "c2"),
        "%level16 = arith.trunci %level : i32 to i16\n",
        call("thresholdLine", "x", "y", "n", "level16", "peak", "mode"),
        line=line,
        lines=lines,
        host=[parameter(2, 0, 100), parameter(2, 1, 255), parameter(2, 2, 0)],
    )


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def process(app, data, shape=None):
    """Send ``data`` through ``app`` and return a copy of the output."""
    source, target = app.allocate(data.shape, data.dtype), app.allocate(shape or data.shape)
    source[:] = data
    source.sync_to_npu()
    app.call(source, target)
    target.sync_from_npu()
    return np.array(target)
