"""The handoff JSON, in its short form and in the builder's: names and defaults."""

import json
import os
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorferry.apps._errors import AppFileError
from tensorferry.apps._formats.files import StrPath, read_text
from tensorferry.apps._formats.graph import Tile

_T = TypeVar("_T")
_ROW_OF_TYPE = {"IT": 0, "MT": 1}
_JSON_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "text"}


@dataclass(frozen=True)
class Parameter:
    name: str
    # Its place among all of the kernel's ports, which the sequence holds as a placeholder.
    position: int
    c_type: str
    default: Any


@dataclass(frozen=True)
class Kernel:
    """A compute kernel or, in the builder's form, a buffer on an interface or memory tile."""

    name: str
    computes: bool
    tile: Tile
    ports: dict[str, Any]
    parameters: list[Parameter]


@dataclass(frozen=True)
class Handoff:
    path: str
    document: dict[str, Any]
    application: str
    kernels: list[Kernel]
    # From source to sink. The short form has none.
    connections: list[tuple[Kernel, Kernel]]


def read_handoff(path: StrPath) -> Handoff:
    name = os.fspath(path)
    text = read_text(name)
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise AppFileError(f"{name}: not valid JSON: {error}") from None
    try:
        application = _member(document, "application", str, "the file")
        entries = _member(document, "kernels", dict, "the file")
        kernels = [_kernel(key, entry) for key, entry in entries.items()]
        return Handoff(name, document, application, kernels, _connections(document, kernels))
    except AppFileError as error:
        raise AppFileError(f"{name}: {error}") from None


def _member(entry: object, key: str, kind: type[_T], owner: str) -> _T:
    value = entry.get(key) if isinstance(entry, dict) else None
    if not isinstance(value, kind):
        raise AppFileError(f"{owner} needs {_JSON_NAMES[kind]} named {key!r}")
    return value


def _kernel(key: str, entry: Any) -> Kernel:
    owner = f"kernel {key!r}"
    name = _member(entry, "name", str, owner)
    tile_type = _member(entry, "type", str, owner)
    if tile_type in _ROW_OF_TYPE:
        return Kernel(name, False, Tile(0, _ROW_OF_TYPE[tile_type]), {}, [])
    if tile_type != "CT":
        raise AppFileError(f"{owner} has the type {tile_type!r}, not CT, MT or IT")

    place = entry.get("tloc")
    if not (isinstance(place, list) and [type(part) for part in place] == [int, int]):
        raise AppFileError(f"{owner} is not placed on a tile: its 'tloc' is {place!r}")
    ports = _member(entry, "ports", dict, owner)
    parameters = []
    for position, port_key in enumerate(ports):
        port = _member(ports, port_key, dict, owner)
        if port.get("ctype") == "rtp":
            port_owner = f"port {port_key!r} of {owner}"
            port_name = _member(port, "name", str, port_owner)
            c_type = _member(port, "c_dtype", str, port_owner)
            parameters.append(Parameter(port_name, position, c_type, port.get("value")))
    return Kernel(name, True, Tile(*place), ports, parameters)


def _connections(document: dict[str, Any], kernels: list[Kernel]) -> list[tuple[Kernel, Kernel]]:
    if "connections" not in document:
        return []
    by_name = {kernel.name: kernel for kernel in kernels}
    pairs = []
    for key, entry in _member(document, "connections", dict, "the file").items():
        owner = f"connection {key!r}"
        source, sink = (_member(entry, end, str, owner) for end in ("srckernel", "sinkkernel"))
        # Parameters come from "user", which is not a kernel.
        if source in by_name and sink in by_name:
            pairs.append((by_name[source], by_name[sink]))
    return pairs
