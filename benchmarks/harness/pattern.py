"""Data in which every 8-byte word differs and none is zero, so that a misplaced copy shows."""

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Indices = NDArray[np.int64]

WORD_BYTES = 8

# Multiplying by an odd number permutes the 64-bit words, and this one changes all their bytes.
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_CHUNK_WORDS = 1 << 15


class WrongBytesError(Exception):
    """A destination does not hold what was sent."""


def fill(buffer: Bytes) -> None:
    words = buffer.view(np.uint64)
    first_chunk = _words_at(np.arange(_CHUNK_WORDS))
    for start in range(0, len(words), _CHUNK_WORDS):
        chunk = words[start : start + _CHUNK_WORDS]
        np.add(first_chunk[: len(chunk)], _step(start), out=chunk)


def verify(destination: Bytes, offsets: Indices, source_offsets: Indices, length: int) -> None:
    """Checks a cleared buffer into which ranges of a filled one were copied.

    Each range of `length` bytes at `offsets` must hold the pattern from the matching
    `source_offsets`, and the rest must still be zero. All are multiples of `WORD_BYTES`.
    """
    words = destination.view(np.uint64)
    range_words = length // WORD_BYTES
    first_chunk = _words_at(np.arange(min(range_words, _CHUNK_WORDS)))
    starts = (offsets // WORD_BYTES).tolist()
    source_starts = (source_offsets // WORD_BYTES).tolist()
    for start, source_start in zip(starts, source_starts, strict=True):
        for done in range(0, range_words, _CHUNK_WORDS):
            expected = first_chunk[: range_words - done] + _step(source_start + done)
            wrong = words[start + done : start + done + len(expected)] != expected
            if wrong.any():
                position = (start + done + int(wrong.argmax())) * WORD_BYTES
                raise WrongBytesError(f"the word at byte {position} is wrong")
    stray = np.count_nonzero(words) - len(starts) * range_words
    if stray:
        raise WrongBytesError(f"{stray} words outside the requested ranges were written")


def _words_at(positions: Indices) -> NDArray[np.uint64]:
    return (positions.astype(np.uint64) + np.uint64(1)) * _MULTIPLIER


def _step(distance: int) -> np.uint64:
    """The difference between any two words that are `distance` apart."""
    return np.uint64(distance * int(_MULTIPLIER) % 2**64)
