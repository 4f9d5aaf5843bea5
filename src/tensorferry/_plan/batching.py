"""Cutting work into pieces of a bounded size."""

import math
from collections.abc import Iterator, Mapping
from typing import TypeVar

from tensorferry._plan.slices import Index

T = TypeVar("T")


def batches(sizes: Mapping[T, int], limit: int) -> Iterator[list[T]]:
    """The keys in their order. Only a batch of one may be over the limit."""
    batch: list[T] = []
    nbytes = 0
    for key, size in sizes.items():
        if batch and nbytes + size > limit:
            yield batch
            batch, nbytes = [], 0
        batch.append(key)
        nbytes += size
    if batch:
        yield batch


def boxes(shape: Index, itemsize: int, limit: int) -> Iterator[tuple[Index, Index]]:
    """The start and shape of boxes that make up a tensor in C order, each within the limit."""
    if math.prod(shape) * itemsize <= limit or not shape:
        yield (0,) * len(shape), shape
    elif rows := limit // (math.prod(shape[1:]) * itemsize):
        for row in range(0, shape[0], rows):
            yield (row, *[0] * len(shape[1:])), (min(rows, shape[0] - row), *shape[1:])
    else:
        for row in range(shape[0]):
            for start, size in boxes(shape[1:], itemsize, limit):
                yield (row, *start), (1, *size)
