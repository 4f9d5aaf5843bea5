"""Lists of descriptors, each an address, a length and a device, and what they are made from."""

import enum
import json
import operator
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry._engine.log import logger
from tensorferry._engine.ranges import ADDRESS_LIMIT
from tensorferry.compat.nixl._errors import (
    nixlInvalidParamError,
    nixlMismatchError,
    nixlNotFoundError,
)


class nixl_mem_t(enum.IntEnum):
    DRAM_SEG = 0
    VRAM_SEG = 1
    BLK_SEG = 2
    OBJ_SEG = 3
    FILE_SEG = 4


MEMORY_TYPES = dict(zip(("DRAM", "VRAM", "BLOCK", "OBJ", "FILE"), nixl_mem_t, strict=True))
MEMORY_TYPES |= {"cpu": nixl_mem_t.DRAM_SEG, "cuda": nixl_mem_t.VRAM_SEG}


def rows_of(descs: Any, width: int) -> NDArray[np.int64]:
    """A copy of an array or a list of tuples, whose numbers can be added without overflow."""
    if isinstance(descs, np.ndarray) and descs.dtype.kind not in "iu":
        raise ValueError(f"descriptors are integers, not {descs.dtype}")
    try:
        rows = np.array(descs, np.int64).reshape(len(descs), width)
    except OverflowError:
        rows = np.full((1, width), -1)
    if rows.size and not 0 <= rows.min() <= rows.max() < ADDRESS_LIMIT:
        raise nixlInvalidParamError("a descriptor lies outside the address space")
    return rows


class _DescriptorList:
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, type: nixl_mem_t, descs: Any = 0) -> None:
        self._type = nixl_mem_t(type)
        self._rows = np.zeros((descs, 3), np.int64) if isinstance(descs, int) else rows_of(descs, 3)

    def getType(self) -> nixl_mem_t:
        return self._type

    def descCount(self) -> int:
        return len(self._rows)

    def isEmpty(self) -> bool:
        return not len(self._rows)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return tuple(self._rows[operator.index(index)].tolist())

    def __setitem__(self, index: int, desc: tuple[Any, ...]) -> None:
        self._rows[operator.index(index)] = rows_of([desc[:3]], 3)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._contents() == other._contents()

    def addDesc(self, desc: tuple[Any, ...]) -> None:
        self._rows = np.concatenate([self._rows, rows_of([desc[:3]], 3)])

    def append(self, desc: tuple[Any, ...]) -> None:
        self.addDesc(desc)

    def index(self, desc: tuple[Any, ...]) -> int:
        for found in np.flatnonzero((self._rows == desc[:3]).all(axis=1)):
            return int(found)
        raise nixlNotFoundError(f"the list has no descriptor {desc}")

    def remDesc(self, index: int) -> None:
        self._rows = np.delete(self._rows, index, axis=0)

    def clear(self) -> None:
        self._rows = self._rows[:0]

    def print(self) -> None:
        print(*self._contents(), sep="\n")

    def _contents(self) -> list[Any]:
        return [self._type, *map(self.__getitem__, range(self.descCount()))]


class nixlXferDList(_DescriptorList): ...


class nixlRegDList(_DescriptorList):
    """Each descriptor also has a label, which for a file is its path."""

    def __init__(self, type: nixl_mem_t, descs: Any = 0) -> None:
        labelled = not isinstance(descs, int | np.ndarray)
        super().__init__(type, [desc[:3] for desc in descs] if labelled else descs)
        self._labels = [_label(desc) for desc in descs] if labelled else [b""] * self.descCount()

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        return (*super().__getitem__(index), self._labels[index])

    def __setitem__(self, index: int, desc: tuple[Any, ...]) -> None:
        super().__setitem__(index, desc)
        self._labels[index] = _label(desc)

    def addDesc(self, desc: tuple[Any, ...]) -> None:
        super().addDesc(desc)
        self._labels.append(_label(desc))

    def remDesc(self, index: int) -> None:
        super().remDesc(index)
        del self._labels[index]

    def clear(self) -> None:
        super().clear()
        self._labels.clear()

    def trim(self) -> nixlXferDList:
        return nixlXferDList(self._type, self._rows)


def _label(desc: tuple[Any, ...]) -> bytes:
    return desc[3].encode() if isinstance(desc[3], str) else bytes(desc[3])


def list_from(kind: type[_DescriptorList], descs: Any, mem_type: str | None) -> Any:
    """As in NIXL, a badly formed list is logged and gives None."""
    if isinstance(descs, _DescriptorList):
        return descs if isinstance(descs, kind) else _refuse(f"it must be a {kind.__name__}")
    torch = sys.modules.get("torch")
    if torch and isinstance(descs, torch.Tensor):
        descs = [descs]
    if torch and isinstance(descs[0], torch.Tensor):
        return _list_of_tensors(kind, descs)
    if mem_type is None:
        return _refuse("only tensors need no mem_type")
    width = 4 if kind is nixlRegDList else 3
    is_array = isinstance(descs, np.ndarray) and descs.shape[1:] == (3,)
    if not (is_array or (isinstance(descs[0], tuple) and len(descs[0]) == width)):
        return _refuse(f"it must have tuples of {width}, or be an array of 3 columns")
    return kind(MEMORY_TYPES[mem_type], descs)


def _list_of_tensors(kind: type[_DescriptorList], tensors: Any) -> Any:
    if not all(each.is_contiguous() and each.device == tensors[0].device for each in tensors):
        return _refuse("its tensors must be contiguous, and on one device")
    device = tensors[0].get_device()
    rows = [
        (each.data_ptr(), each.numel() * each.element_size(), max(device, 0)) for each in tensors
    ]
    return kind(MEMORY_TYPES["DRAM" if device < 0 else "VRAM"], np.array(rows, np.uint64))


def _refuse(cause: str) -> Any:
    logger.error("nixl: a descriptor list is badly formed: %s", cause)
    return None


def serialize(descs: _DescriptorList) -> bytes:
    """NIXL pickles a list, but what a peer has sent must not be unpickled."""
    labels = [each.hex() for each in descs._labels] if isinstance(descs, nixlRegDList) else None
    return json.dumps([descs._type, descs._rows.tolist(), labels]).encode()


def deserialize(data: bytes) -> _DescriptorList:
    try:
        kind, rows, labels = json.loads(data)
        if labels is None:
            return nixlXferDList(kind, list(rows))
        pairs = zip(rows, labels, strict=True)
        return nixlRegDList(kind, [(*row, bytes.fromhex(label)) for row, label in pairs])
    except (ValueError, TypeError, IndexError, RecursionError) as error:
        raise nixlMismatchError(f"these are no descriptors of this drop-in: {error}") from None
