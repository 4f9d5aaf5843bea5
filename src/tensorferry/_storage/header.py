"""The header of a safetensors file. It is untrusted, and nothing here does I/O."""

import itertools
import json
import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorferry._storage import element_types
from tensorferry._storage.element_types import ElementType

LENGTH_BYTES = 8
MAX_BYTES = 100_000_000
# One request moves all the tensors, and its buffer list has a limit a little above this.
MAX_TENSORS = 1_000_000
METADATA = "__metadata__"
# Enough of a file's start to tell what else it is.
START_BYTES = 64

_MAX_DIMENSIONS = 32
_MAX_ELEMENTS = 1 << 59

_PICKLE = "it is a pickle from torch.save, not a safetensors file: convert it"
_OTHER_FORMATS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the weights: run `git lfs pull`",
    b"PK\x03\x04": f"{_PICKLE} (or it is another zip archive, such as .npz)",
    b"\x80\x02": _PICKLE,
    b"\x80\x03": _PICKLE,
    b"\x80\x04": _PICKLE,
    b"\x80\x05": _PICKLE,
    b"GGUF": "it is a GGUF file, not a safetensors file",
    b"\x93NUMPY": "it is a .npy file, not a safetensors file",
    b"\x89HDF": "it is an HDF5 file, not a safetensors file",
    b"\x1f\x8b": "it is compressed with gzip: unpack it",
    b"<": "it is an HTML or XML page, which a failed download may have left",
}

_brief = reprlib.Repr()
_brief.maxstring = 200


class FormatError(Exception):
    """What is wrong with a file. Whoever knows the file's name makes it a ``CheckpointError``."""


@dataclass(frozen=True, slots=True)
class Entry:
    """One tensor. Its offsets count from the start of the data."""

    name: str
    kind: ElementType
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def nbytes(self) -> int:
        return self.end - self.start


@dataclass(frozen=True, slots=True)
class Header:
    entries: dict[str, Entry]
    metadata: dict[str, Any]
    data_start: int


def name_other_format(start: bytes) -> str | None:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((cause for magic, cause in _OTHER_FORMATS.items() if text.startswith(magic)), None)


def stated_length(start: bytes, file_size: int) -> int:
    """The length of the JSON, from the first bytes of a file."""
    if file_size == 0:
        raise FormatError("the file is empty")
    length = int.from_bytes(start[:LENGTH_BYTES], "little")
    # A real header's length may well begin with the same bytes as another format.
    opens_json = start[LENGTH_BYTES:].lstrip()[:1] in (b"{", b"")
    if (length > MAX_BYTES or not opens_json) and (cause := name_other_format(start)):
        raise FormatError(cause)
    if file_size < LENGTH_BYTES:
        raise FormatError(f"the file is truncated: it has only {file_size} bytes")
    if length > MAX_BYTES:
        raise FormatError(
            f"its header of {length} bytes is over the limit of {MAX_BYTES}, "
            "so it is probably not a safetensors file"
        )
    if LENGTH_BYTES + length > file_size:
        raise FormatError(
            f"the file is truncated in its header: it has {file_size} bytes, "
            f"and the header alone takes {LENGTH_BYTES + length}"
        )
    if length == 0 or not opens_json:
        raise FormatError("its header is not a JSON object, so it is not a safetensors file")
    return length


def parse_json(text: bytes | str, what: str) -> dict[str, Any]:
    try:
        fields = json.loads(text, object_pairs_hook=_without_duplicates)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{what} is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise FormatError(f"{what} is not a JSON object")
    return fields


def parse(text: bytes, file_size: int) -> Header:
    """Check that the tensors fill the rest of the file exactly, each byte once."""
    try:
        fields = parse_json(text.decode(), "its header")
    except UnicodeDecodeError as error:
        raise FormatError(f"its header is not valid JSON in UTF-8: {error}") from None
    metadata = fields.pop(METADATA, None)
    if not isinstance(metadata, dict | None):
        raise FormatError(f"its {METADATA} is not a JSON object")
    check_count(len(fields))
    data_start = LENGTH_BYTES + len(text)
    entries = {name: _entry(name, each) for name, each in fields.items()}
    _check_places(list(entries.values()), file_size - data_start)
    return Header(entries, metadata or {}, data_start)


def encode(entries: list[Entry], metadata: Mapping[str, Any] | None) -> bytes:
    """The length and the JSON, padded so that the data is aligned."""
    fields: dict[str, Any] = {} if metadata is None else {METADATA: dict(metadata)}
    for entry in entries:
        offsets = entry.start, entry.end
        fields[entry.name] = {
            "dtype": entry.kind.code,
            "shape": entry.shape,
            "data_offsets": offsets,
        }
    try:
        text = json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise FormatError("a name or the metadata is not valid Unicode") from None
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_BYTES:
        raise FormatError(f"its header of {len(text)} bytes would be over the limit of {MAX_BYTES}")
    return len(text).to_bytes(LENGTH_BYTES, "little") + text


def lay_out(tensors: Mapping[str, tuple[ElementType, tuple[int, ...]]]) -> list[Entry]:
    """Place tensors end to end, widest type first."""
    rank = {kind: -index for index, kind in enumerate(element_types.ALL)}
    entries, end = [], 0
    for name in sorted(tensors, key=lambda name: (rank[tensors[name][0]], name)):
        kind, shape = tensors[name]
        start, end = end, end + math.prod(shape) * kind.bits // 8
        entries.append(Entry(name, kind, shape, start, end))
    return entries


def check_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise FormatError(f"{count} tensors are over the limit of {MAX_TENSORS} for one file")


def check_shape(name: str, shape: Any) -> None:
    if not _are_sizes(shape):
        raise _fault(name, f"has the invalid shape {_brief.repr(shape)}")
    if len(shape) > _MAX_DIMENSIONS:
        raise _fault(name, f"has {len(shape)} dimensions, over the limit of {_MAX_DIMENSIONS}")
    # Zeros aside, since even an empty array must have strides that fit.
    if math.prod(size or 1 for size in shape) > _MAX_ELEMENTS:
        raise _fault(name, f"has the impossibly large shape {_brief.repr(shape)}")


def _fault(name: str, text: str) -> FormatError:
    return FormatError(f"tensor {_brief.repr(name)} {text}")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key, value) is not value and fields[key] != value:
            raise FormatError(f"it names {_brief.repr(key)} twice, with different values")
    return fields


def _are_sizes(values: Any) -> bool:
    return isinstance(values, list) and all(type(each) is int and each >= 0 for each in values)


def _entry(name: str, fields: Any) -> Entry:
    if not isinstance(fields, dict):
        raise _fault(name, "is not described by a JSON object")
    code, offsets = fields.get("dtype"), fields.get("data_offsets")
    shape: Any = fields.get("shape")
    kind = element_types.BY_CODE.get(code) if isinstance(code, str) else None
    if kind is None:
        raise _fault(name, f"has the unknown dtype {_brief.repr(code)}")
    check_shape(name, shape)
    if not (offsets and _are_sizes(offsets) and len(offsets) == 2 and offsets[0] <= offsets[1]):
        cause = f"has data_offsets that are invalid or out of range: {_brief.repr(offsets)}"
        raise _fault(name, cause)
    return Entry(name, kind, tuple(shape), *offsets)


def _check_places(entries: list[Entry], room: int) -> None:
    entries.sort(key=lambda entry: (entry.start, entry.end))
    filled = [entry for entry in entries if entry.nbytes]
    for earlier, later in itertools.pairwise(filled):
        if later.start < earlier.end:
            names = f"{_brief.repr(earlier.name)} and {_brief.repr(later.name)}"
            raise FormatError(f"the offsets of tensors {names} overlap")
    for entry in entries:
        if entry.end > room:
            raise FormatError(
                f"the file is truncated, or tensor {_brief.repr(entry.name)} is out of range: "
                f"it ends at byte {_brief.repr(entry.end)} of the data, of which there are {room}"
            )
        if math.prod(entry.shape) * entry.kind.bits != 8 * entry.nbytes:
            raise FormatError(
                f"the offsets of tensor {_brief.repr(entry.name)} span {entry.nbytes} bytes, "
                f"which disagrees with its shape {list(entry.shape)} of {entry.kind.code}"
            )
    end = 0
    for entry in filled:
        if entry.start > end:
            gap = f"a gap of {entry.start - end} bytes"
            raise FormatError(f"the offsets leave {gap} before tensor {_brief.repr(entry.name)}")
        end = entry.end
    if end < room:
        raise FormatError(f"there are {room - end} trailing bytes after the last tensor")
