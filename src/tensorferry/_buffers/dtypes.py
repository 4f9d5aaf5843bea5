"""Element types under names that NumPy, torch and the wire have in common."""

import functools
import importlib
import operator
import re
import sys
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from tensorferry._errors import InvalidArgumentError, UnavailableError

# A name such as "bfloat16", or else NumPy's description of a structure, string or byte order.
TypeName: TypeAlias = str | list[Any]

_TIME_UNIT = re.compile(r"\[[^\]]*\]")
_BAD_DIVISOR = re.compile(r"/(?![1-9][0-9]{0,8}\])")

_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_BYTES = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


@functools.cache
def optional_module(name: str) -> ModuleType | None:
    try:
        return importlib.import_module(name)
    except ImportError:
        return None


def is_torch_dtype(dtype: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(dtype, torch.dtype)


@functools.cache
def name_of_torch(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


@functools.lru_cache(maxsize=256)
def name_of_numpy(dtype: np.dtype[Any]) -> TypeName:
    if dtype.hasobject or dtype.kind == "T":
        raise InvalidArgumentError(f"an array of {dtype} holds pointers, which cannot be moved")
    if dtype.isnative and (dtype.kind in "biufc" or dtype.type.__module__ == "ml_dtypes"):
        return dtype.name
    described: TypeName = np.lib.format.dtype_to_descr(dtype)
    return described


def name_unless_bytes(dtype: np.dtype[Any] | TypeName) -> str | None:
    """What both sides of a transfer must agree on. Plain bytes go with any type."""
    name = str(name_of_numpy(dtype) if isinstance(dtype, np.dtype) else dtype)
    return None if name in ("uint8", "|S1") or name.startswith("|V") else name


def name_of_dlpack(code: int, bits: int, lanes: int) -> str:
    if lanes == 1 and bits == 8 and code in _DLPACK_BYTES:
        return _DLPACK_BYTES[code]
    if lanes == 1 and bits % 8 == 0 and code in _DLPACK_KINDS:
        return f"{_DLPACK_KINDS[code]}{bits}"
    raise InvalidArgumentError(f"DLPack's type {code} with {lanes} x {bits} bits is not supported")


def to_dlpack(dtype: np.dtype[Any]) -> tuple[int, int]:
    """Return DLPack's type code and bit width for an element type."""
    bits = 8 * dtype.itemsize
    names = {f"{kind}{bits}": code for code, kind in _DLPACK_KINDS.items()}
    names |= {name: code for code, name in _DLPACK_BYTES.items()}
    if dtype.name not in names or not dtype.isnative:
        raise BufferError(f"DLPack has no type for {dtype}")
    return names[dtype.name], bits


def to_numpy(name: TypeName) -> np.dtype[Any]:
    try:
        dtype = np.lib.format.descr_to_dtype(_description(name))
        hash(dtype)  # NumPy takes a list as a field's title, and then cannot do this.
    except (TypeError, ValueError, SyntaxError):  # NumPy parses part of "2f4,i8" as Python.
        extra = getattr(optional_module("ml_dtypes"), str(name), None)
        if not (isinstance(extra, type) and issubclass(extra, np.generic)):
            raise UnavailableError(
                f"NumPy has no dtype {name!r}; bfloat16 and the float8 types need ml_dtypes"
            ) from None
        dtype = np.dtype(extra)
    name_of_numpy(dtype)  # A peer must not make us fill an array of pointers.
    return dtype


def to_torch(name: TypeName) -> Any:
    """Return None where torch is missing or lacks the type."""
    torch = optional_module("torch")
    dtype = getattr(torch, name, None) if isinstance(name, str) else None
    return dtype if is_torch_dtype(dtype) else None


def _check_time_units(name: str) -> None:
    """NumPy divides by both numbers of a unit such as "M8[2s/4]", so a 0 kills the process."""
    counts = (np.datetime_data(f"M8{unit}")[1] for unit in _TIME_UNIT.findall(name))
    if _BAD_DIVISOR.search(name) or any(count <= 0 for count in counts):
        raise ValueError(name)


def _description(name: TypeName) -> Any:
    """What NumPy can safely parse, with the tuples that JSON turned into lists."""
    if isinstance(name, str):
        if "[" in name:
            _check_time_units(name)
        return name
    return [
        (
            field if isinstance(field, str) else tuple(field),
            _description(kind),
            # NumPy takes a shape that holds text for another type.
            *(tuple(map(operator.index, sizes)) for sizes in shape),
        )
        for field, kind, *shape in name
    ]
