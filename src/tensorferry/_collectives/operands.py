"""Tensors as contiguous host memory, which is their own unless they have to be staged."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorferry import _native
from tensorferry._buffers import Spec, View, copy, view_of
from tensorferry._buffers.spec import private_bytes
from tensorferry._errors import InvalidArgumentError

Reach: TypeAlias = tuple[int, int]  # The first address, and the one past the last.


@functools.lru_cache(maxsize=1024)
def _measure(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, bool]:
    """The size in bytes, and whether they are contiguous."""
    view = View(Spec(shape, "", itemsize), 0, strides, None)
    return view.spec.nbytes, view.contiguous


class Operand:
    """Hold it for as long as ``memory`` is in use, and ``store`` it once that has been written."""

    __slots__ = ("_staged", "_view", "dtype", "itemsize", "memory", "shape")

    def __init__(self, tensor: object, *, reads: bool = True, writes: bool = False) -> None:
        self._view = view = view_of(tensor)
        spec = view.spec
        self.shape, self.dtype, self.itemsize = spec.shape, str(spec.dtype), spec.itemsize
        if writes and view.readonly:
            raise InvalidArgumentError("the destination is read-only")
        nbytes, contiguous = _measure(spec.shape, view.strides, spec.itemsize)
        self._staged = view.placement is not None or view.may_fault or not contiguous
        if not self._staged:
            if writes:
                view.begin_write()
            self.memory = _native.bytes_at(view.address, nbytes)
            return
        if writes and not contiguous:
            _native.require_disjoint(view)
        self._stage(nbytes, reads)

    def store(self) -> None:
        if self._staged:
            copy(self._view, self.memory)
        else:
            self._view.end_write()

    def keep_clear_of(self, parts: "Parts", rank: int, *, reads: bool) -> None:
        """Stage it if it overlaps them. Being exactly the part of ``rank`` does no harm."""
        reach = self.reaches([len(self.memory)])
        harmful = [each for r, each in enumerate(parts.reaches) if r != rank or [each] != reach]
        if _overlap(reach, harmful):
            self._stage(len(self.memory), reads)

    def reaches(self, lengths: list[int]) -> list[Reach]:
        """Return the address ranges of consecutive parts of ``memory``, empty if it is staged."""
        if self._staged:
            return [(0, 0)] * len(lengths)
        return list(itertools.pairwise(itertools.accumulate(lengths, initial=self._view.address)))

    def _stage(self, nbytes: int, reads: bool) -> None:
        self._staged, self.memory = True, private_bytes(nbytes).data
        if reads:
            copy(self.memory, self._view)


@dataclass(frozen=True, slots=True)
class Slices:
    """One tensor in place of a list: cut into ``rows`` along its first axis, or else evenly."""

    tensor: Any
    rows: Sequence[int] = ()


class Parts:
    """An operand for each rank."""

    def __init__(
        self,
        tensors: Sequence[Any] | Slices,
        count: int,
        *,
        reads: bool = True,
        writes: bool = False,
    ) -> None:
        if isinstance(tensors, Slices):
            self.operands = [whole := Operand(tensors.tensor, reads=reads, writes=writes)]
            lengths = _lengths_of(whole, tensors.rows, count)
            ends = itertools.accumulate(lengths)
            self.memory = [
                whole.memory[end - n : end] for n, end in zip(lengths, ends, strict=True)
            ]
            self.reaches = whole.reaches(lengths)
        elif len(tensors) != count:
            raise InvalidArgumentError(f"{count} ranks need {count} tensors, not {len(tensors)}")
        else:
            self.operands = [Operand(each, reads=reads, writes=writes) for each in tensors]
            self.memory = [operand.memory for operand in self.operands]
            self.reaches = [each.reaches([len(each.memory)])[0] for each in self.operands]
            if writes:
                _native.require_disjoint(self.memory)
        self.dtype, self.itemsize = self.operands[0].dtype, self.operands[0].itemsize
        if any(operand.dtype != self.dtype for operand in self.operands):
            raise InvalidArgumentError("the tensors of the list differ in dtype")

    def shapes(self, own: Operand, rank: int) -> object:
        """What all ranks must agree on, given that ``own`` stands for the part of ``rank``."""
        if own.dtype != self.dtype or len(own.memory) != len(self.memory[rank]):
            count = len(self.memory[rank]) // max(self.itemsize, 1)
            raise InvalidArgumentError(
                f"the tensor is {own.dtype}{list(own.shape)}, "
                f"and the part for rank {rank} has {count} of {self.dtype}"
            )
        if all(len(part) == len(own.memory) for part in self.memory):
            return own.shape
        return tuple(operand.shape for operand in self.operands)

    def overlaps(self, other: "Parts") -> bool:
        return _overlap(self.reaches, other.reaches)

    def store(self) -> None:
        for operand in self.operands:
            operand.store()


def _overlap(ours: list[Reach], theirs: list[Reach]) -> bool:
    return any(max(low, start) < min(high, end) for low, high in ours for start, end in theirs)


def _lengths_of(whole: Operand, rows: Sequence[int], count: int) -> list[int]:
    if not rows:
        if math.prod(whole.shape) % count:
            raise InvalidArgumentError(f"{count} ranks cannot share the shape {whole.shape} evenly")
        return [len(whole.memory) // count] * count
    if len(rows) != count or min(rows) < 0 or (sum(rows),) != whole.shape[:1]:
        raise InvalidArgumentError(
            f"the sizes {list(rows)} do not split the shape {whole.shape} among {count} ranks"
        )
    return [size * math.prod(whole.shape[1:]) * whole.itemsize for size in rows]
