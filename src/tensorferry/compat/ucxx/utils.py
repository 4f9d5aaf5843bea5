"""``ucxx.utils``: the host's address, the logger, and what its benchmarks print with."""

import contextlib
import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tensorferry.compat._interfaces import get_address

__all__ = [
    "format_bytes",
    "format_time",
    "get_address",
    "get_ucxpy_logger",
    "hmean",
    "nvtx_annotate",
    "parse_bytes",
    "print_key_value",
    "print_multi",
    "print_separator",
]

_PREFIXES = ["", "k", "m", "g", "t", "p"]


def parse_bytes(s: float | str) -> int:
    """Parse a size such as "100", "10 MB" or "1.5KiB"."""
    if not isinstance(s, str):
        return int(s)
    match = re.fullmatch(r"(.*?)(?:([kmgtp])(i?))?b?", s.replace(" ", "").lower())
    number, prefix, binary = match.groups("") if match else (s, "", "")
    return int(float(number or 1) * (1024 if binary else 1000) ** _PREFIXES.index(prefix))


def format_bytes(x: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if x >= 1 << power:
            return f"{x / (1 << power):.2f} {unit}"
    return f"{x} B"


def format_time(x: float) -> str:
    for scale, unit in ((1, "s"), (1e-3, "ms"), (1e-6, "us")):
        if x >= scale:
            return f"{x / scale:.3f} {unit}"
    return f"{x * 1e9:.3f} ns"


def print_separator(separator: str = "-", length: int = 80) -> None:
    print(separator * length)


def print_key_value(key: object, value: object, key_length: int = 25) -> None:
    print_multi((key, value), key_length)


def print_multi(values: Sequence[object], key_length: int = 25) -> None:
    *keys, last = map(str, values)
    print(*(key.ljust(key_length) for key in keys), last, sep=" | ")


def hmean(a: Any) -> float:
    """The harmonic mean, or 0 of no values."""
    return float(len(a) / np.sum(1 / np.asarray(a))) if len(a) else 0


@contextlib.contextmanager
def nvtx_annotate(
    message: object = None, color: object = None, domain: object = None
) -> Iterator[None]:
    """A range for NVIDIA's profilers, where the package ``nvtx`` is installed."""
    try:
        from nvtx import annotate
    except ImportError:
        yield
    else:
        with annotate(message, color or "blue", domain):
            yield


def get_ucxpy_logger() -> logging.Logger:
    """The logger "ucx", at the level that ``UCXPY_LOG_LEVEL`` names."""
    logger = logging.getLogger("ucx")
    logger.setLevel(os.environ.get("UCXPY_LOG_LEVEL", "WARNING"))
    return logger
