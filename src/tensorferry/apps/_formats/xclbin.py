"""The xclbin (axlf) container: what it says about kernels and memory."""

import os
import struct
from dataclasses import dataclass
from uuid import UUID
from xml.etree import ElementTree

from tensorferry.apps._errors import AppFileError
from tensorferry.apps._formats.files import StrPath, read_bytes

_MAGIC = b"xclbin2\0"
# Magic, signature length, key block, total length, platform, uuid, number of sections.
_HEADER = struct.Struct("<8si284s8xQ40x64s16s16xI4x")
_SECTION = struct.Struct("<I16x4xQQ")
_EMBEDDED_METADATA, _MEM_TOPOLOGY, _CONNECTIVITY, _IP_LAYOUT = 2, 6, 7, 8
_APPLICATION_INSTANCE = "Riallto"


@dataclass(frozen=True)
class _Table:
    """A section that holds a count and then that many records."""

    kind: int
    name: str
    count: struct.Struct
    record: struct.Struct


_MEMORIES = _Table(_MEM_TOPOLOGY, "memory", struct.Struct("<i4x"), struct.Struct("<BB6xQQ16s"))
_IPS = _Table(_IP_LAYOUT, "IP", struct.Struct("<i4x"), struct.Struct("<IIQ64s"))
_CONNECTIONS = _Table(_CONNECTIVITY, "connectivity", struct.Struct("<i"), struct.Struct("<iii"))


@dataclass(frozen=True)
class Memory:
    index: int
    tag: str
    used: bool
    size_kb: int
    base_address: int


@dataclass(frozen=True)
class Argument:
    name: str
    c_type: str
    # The index of its memory, or -1 for a scalar.
    group: int


@dataclass(frozen=True)
class KernelEntry:
    name: str
    arguments: list[Argument]
    # False for the leftovers of the vendor's template.
    is_application: bool


@dataclass(frozen=True)
class Xclbin:
    path: str
    data: bytes
    uuid: UUID
    platform: str
    memories: list[Memory]
    kernels: list[KernelEntry]

    def kernel(self, name: str | None = None) -> KernelEntry:
        """The kernel of this name or, without one, the application's."""
        for kernel in self.kernels:
            if kernel.is_application if name is None else kernel.name == name:
                return kernel
        wanted = f"with a {_APPLICATION_INSTANCE} instance" if name is None else f"named {name!r}"
        present = ", ".join(kernel.name for kernel in self.kernels) or "none"
        raise AppFileError(f"{self.path}: no kernel {wanted} (it has: {present})")


def read_xclbin(path: StrPath) -> Xclbin:
    name = os.fspath(path)
    data = read_bytes(name)
    try:
        return _decode(name, data)
    except AppFileError as error:
        raise AppFileError(f"{name}: Invalid xclbin: {error}") from None


def _decode(path: str, data: bytes) -> Xclbin:
    if not data.startswith(_MAGIC):
        raise AppFileError("it does not start with 'xclbin2'")
    if len(data) < _HEADER.size:
        raise AppFileError("cut off inside its header")
    *_, length, platform, uuid, section_count = _HEADER.unpack_from(data)
    if length > len(data):
        raise AppFileError(f"cut off after {len(data)} of {length} bytes")
    table_end = _HEADER.size + section_count * _SECTION.size
    if table_end > length:
        raise AppFileError(f"its table of {section_count} sections runs past its end")
    sections: dict[int, bytes] = {}
    for kind, offset, size in _SECTION.iter_unpack(data[_HEADER.size : table_end]):
        if offset + size > length:
            raise AppFileError(f"a section of kind {kind} runs past its end")
        if kind in (_EMBEDDED_METADATA, _MEM_TOPOLOGY, _CONNECTIVITY, _IP_LAYOUT):
            sections.setdefault(kind, data[offset : offset + size])

    memories = [
        Memory(index, _text(tag), bool(used), size_kb, base)
        for index, (_, used, size_kb, base, tag) in enumerate(
            _MEMORIES.record.iter_unpack(_records(sections, _MEMORIES))
        )
    ]
    ip_names = [_text(name) for *_, name in _IPS.record.iter_unpack(_records(sections, _IPS))]
    groups = {}
    for argument, ip, memory in _CONNECTIONS.record.iter_unpack(_records(sections, _CONNECTIONS)):
        if not (0 <= ip < len(ip_names) and 0 <= memory < len(memories)):
            raise AppFileError(f"it connects IP {ip} to memory {memory}, and lacks one of them")
        groups[ip_names[ip].partition(":")[0], argument] = memory
    kernels = _kernels(sections.get(_EMBEDDED_METADATA), groups)
    return Xclbin(path, data, UUID(bytes=uuid), _text(platform), memories, kernels)


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")


def _records(sections: dict[int, bytes], table: _Table) -> bytes:
    section = sections.get(table.kind)
    if section is None:
        return b""
    count = int.from_bytes(section[:4], "little")
    end = table.count.size + count * table.record.size
    if end > len(section):
        raise AppFileError(f"its {table.name} section is too short for {count} entries")
    return section[table.count.size : end]


def _kernels(xml: bytes | None, groups: dict[tuple[str, int], int]) -> list[KernelEntry]:
    if xml is None:
        raise AppFileError("it has no section that describes its kernels")
    try:
        project = ElementTree.fromstring(xml.rstrip(b"\0"))
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise AppFileError(f"its kernel description is not XML: {error}") from None
    kernels = []
    for node in project.iter("kernel"):
        name = node.get("name", "")
        arguments = [
            Argument(arg.get("name", ""), arg.get("type", ""), groups.get((name, index), -1))
            for index, arg in enumerate(node.iter("arg"))
        ]
        instances = [instance.get("name", "") for instance in node.iter("instance")]
        is_application = any(_APPLICATION_INSTANCE in instance for instance in instances)
        kernels.append(KernelEntry(name, arguments, is_application))
    return kernels


def encode_xclbin(kernel_name: str, uuid: UUID, buffer_count: int) -> bytes:
    """A container that describes one application's kernel and holds no machine code."""
    ip_name = f"{kernel_name}:{_APPLICATION_INSTANCE}".encode()
    if len(ip_name) >= 64:
        raise AppFileError(f"the name {kernel_name!r} is too long for an xclbin")
    buffers = ["in", "tmp", "out", *(f"buffer{i}" for i in range(3, buffer_count))]
    host, sram, base, ddr_type, dpu_type = 0, 1, 0x4000000, 2, 7
    tables: dict[_Table, list[tuple[int | bytes, ...]]] = {
        _MEMORIES: [(ddr_type, 1, 65536, base, b"HOST"), (ddr_type, 1, 49152, base, b"SRAM")],
        _IPS: [(dpu_type, 1, (1 << 64) - 1, ip_name)],
        _CONNECTIONS: [(0, 0, sram), *((2 + i, 0, host) for i in range(len(buffers)))],
    }
    sections = {_EMBEDDED_METADATA: _describe_kernel(kernel_name, ["instr", "ninstr", *buffers])}
    for table, rows in tables.items():
        records = b"".join(table.record.pack(*row) for row in rows)
        sections[table.kind] = table.count.pack(len(rows)) + records

    start = _HEADER.size + len(sections) * _SECTION.size
    entries = body = b""
    for kind, section in sections.items():
        body += bytes(-len(body) % 8)
        entries += _SECTION.pack(kind, start + len(body), len(section))
        body += section
    header = _HEADER.pack(
        _MAGIC, -1, b"\xff" * 284, start + len(body), b"tensorferry_cpu", uuid.bytes, len(sections)
    )
    return header + entries + body


def _describe_kernel(name: str, arguments: list[str]) -> bytes:
    project = node = ElementTree.Element("project")
    for tag in ("platform", "device", "core"):
        node = ElementTree.SubElement(node, tag)
    kernel = ElementTree.SubElement(node, "kernel", name=name)
    for index, argument in enumerate(arguments):
        is_scalar = argument == "ninstr"
        attributes = {
            "name": argument,
            "addressQualifier": "0" if is_scalar else "1",
            "id": str(index),
            "size": "0x8",
            "offset": hex(8 * index),
            "type": "uint64_t" if is_scalar else "char *",
        }
        ElementTree.SubElement(kernel, "arg", attributes)
    ElementTree.SubElement(kernel, "instance", name=_APPLICATION_INSTANCE)
    return bytes(ElementTree.tostring(project))
