"""Writes an application for the CPU device from the source of its graph."""

import json
import os
import uuid
from pathlib import Path
from typing import Any

from tensorferry.apps._errors import AppFileError
from tensorferry.apps._formats.dma import encode_wait
from tensorferry.apps._formats.files import StrPath, sibling
from tensorferry.apps._formats.graph import (
    Constant,
    Graph,
    Load,
    ParameterWrite,
    TileBuffer,
    Transfer,
    Truncate,
    walk,
)
from tensorferry.apps._formats.mlir import parse_graph
from tensorferry.apps._formats.operations import Coord, RTPOp, to_word
from tensorferry.apps._formats.xclbin import encode_xclbin

# Any address would do: the CPU device recovers it from the sequence.
_PARAMETER_BASE = 0x2C00
_EMPTY_HEADER = 1


def write_application(xclbin_name: StrPath, graph: str) -> Path:
    """Write the four files of an application, and return the path of its xclbin.

    ``graph`` is MLIR source. Its ``@sequence`` function becomes the .seq file. Each value that
    the function writes becomes the default of a parameter, ``app.<buffer>.<name>``, where
    ``<name>`` is the name under which the core loads it.

    The xclbin holds no machine code, so the application runs on the CPU device only.
    """
    path = Path(os.fspath(xclbin_name).removesuffix(".xclbin") + ".xclbin")
    parsed = parse_graph(str(sibling(path, ".mlir")), graph)
    transfers = [step for step in parsed.host_steps if isinstance(step, Transfer)]
    if not transfers:
        raise AppFileError(f"{parsed.path}: the graph has no @sequence function that moves data")
    try:
        words, kernels = _compile(parsed)
    except ValueError as error:
        raise AppFileError(f"{parsed.path}: {error}") from None

    identity = uuid.uuid5(uuid.NAMESPACE_OID, path.stem + graph)
    buffer_count = 1 + max(transfer.descriptor.argument for transfer in transfers)
    path.write_bytes(encode_xclbin(path.stem, identity, buffer_count))
    texts = {
        ".mlir": graph,
        ".seq": "".join(f"{word:08X}\n" for word in words),
        ".json": json.dumps({"application": path.stem, "kernels": kernels}, indent=2) + "\n",
    }
    for suffix, text in texts.items():
        sibling(path, suffix).write_text(text, encoding="utf-8")
    return path


def _compile(graph: Graph) -> tuple[list[int], dict[str, Any]]:
    """The words of the sequence, and the kernels of the handoff that fills in its placeholders."""
    words = [_EMPTY_HEADER]
    kernels: dict[str, Any] = {}
    for step in graph.host_steps:
        if isinstance(step, ParameterWrite):
            buffer, (col, row) = step.buffer, step.buffer.tile
            kernel = {"name": buffer.symbol, "type": "CT", "tloc": [col, row], "ports": {}}
            ports = kernels.setdefault(buffer.symbol, kernel)["ports"]
            name, c_type = _describe_slot(graph, buffer, step.slot)
            if name in ports:
                name = f"{name}_{len(ports)}"
            to_word(step.value, f"{buffer.symbol}.{name}")
            address = _PARAMETER_BASE + 4 * step.slot
            words += RTPOp(coords=Coord(row, col), addr=address, value=len(ports)).bin
            ports[name] = {"name": name, "ctype": "rtp", "c_dtype": c_type, "value": step.value}
        elif isinstance(step, Transfer):
            words += step.descriptor.encode() + step.task.encode()
        else:
            words += encode_wait(step)
    return words, kernels


def _describe_slot(graph: Graph, buffer: TileBuffer, slot: int) -> tuple[str, str]:
    """The name under which a core loads a parameter, and the C type that it narrows it to."""
    constants = dict(graph.constants)
    loaded = None
    for statement in walk(graph.cores.get(buffer.tile, ())):
        if isinstance(statement, Constant):
            constants[statement.result] = statement.value
        elif isinstance(statement, Load) and statement.cell.memory == buffer.value:
            if [constants.get(index) for index in statement.cell.indices] == [slot]:
                loaded = loaded or statement.result
        elif isinstance(statement, Truncate) and statement.source == loaded:
            return statement.source[1:], f"int{statement.to.bits}_t"
    return loaded[1:] if loaded else f"slot{slot}", "int32_t"
