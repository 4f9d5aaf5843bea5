"""Arrays of cuFile's C structs, over NumPy record arrays."""

import ctypes
import operator
from typing import Any, ClassVar, Self

import numpy as np


def _layout(itemsize: int, **fields: tuple[Any, int]) -> np.dtype[np.void]:
    formats, offsets = zip(*fields.values(), strict=True)
    return np.dtype(
        {"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": itemsize}
    )


_handle = _layout(8, fd=("i4", 0), handle=("i8", 0))
_batch = _layout(
    32, dev_ptr_base=("i8", 0), file_offset=("i8", 8), dev_ptr_offset=("i8", 16), size_=("u8", 24)
)
descr_dtype = _layout(24, type=("i4", 0), handle=(_handle, 8), fs_ops=("i8", 16))
io_params_dtype = _layout(
    64,
    mode=("i4", 0),
    u=(_layout(32, batch=(_batch, 0)), 8),
    fh=("i8", 40),
    opcode=("i4", 48),
    cookie=("i8", 56),
)
io_events_dtype = _layout(24, cookie=("i8", 0), status=("i4", 8), ret=("u8", 16))


class _Field:
    """An int in an array of one struct, and otherwise a view of that field in each."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, structs: "_Structs | None", owner: type | None = None) -> Any:
        if structs is None:
            return self
        column = structs._data[self._name]
        if column.dtype.names:
            return column.view(np.recarray)
        return column.item() if len(column) == 1 else column

    def __set__(self, structs: "_Structs", value: Any) -> None:
        structs._data[self._name] = value


class _Structs:
    __slots__ = ("_data",)
    _DTYPE: ClassVar[np.dtype[np.void]]

    def __init__(self, size: int = 1) -> None:
        self._data: Any = np.zeros(operator.index(size), self._DTYPE)

    @classmethod
    def from_data(cls, data: Any) -> Self:
        """A view of a one-dimensional NumPy array of this struct's dtype."""
        if not isinstance(data, np.ndarray):
            raise TypeError(f"data must be a NumPy array, not {type(data).__name__}")
        if data.ndim != 1 or data.dtype != cls._DTYPE:
            raise ValueError(f"data must have one dimension and the dtype of {cls.__name__}")
        return cls._over(np.asarray(data))

    @classmethod
    def from_buffer(cls, buffer: Any) -> Self:
        return cls._over(np.frombuffer(buffer, cls._DTYPE))

    @classmethod
    def from_ptr(
        cls, ptr: int, size: int = 1, readonly: bool = False, owner: object = None
    ) -> Self:
        """A view of ``size`` structs at an address. It keeps ``owner`` alive."""
        if ptr == 0:
            raise ValueError("ptr must not be null (0)")
        memory: Any = (ctypes.c_char * (size * cls._DTYPE.itemsize)).from_address(ptr)
        memory.owner = owner
        return cls.from_buffer(memoryview(memory).toreadonly() if readonly else memory)

    @classmethod
    def _over(cls, data: Any) -> Self:
        structs = object.__new__(cls)
        structs._data = data
        return structs

    @property
    def ptr(self) -> int:
        return int(self._data.ctypes.data)

    def __int__(self) -> int:
        return self.ptr

    def __len__(self) -> int:
        return len(self._data)

    def __getitem__(self, key: int | slice | str) -> Any:
        if isinstance(key, str):
            return self._data[key]
        if isinstance(key, slice):
            return self._over(self._data[key])
        index = range(len(self._data))[key]
        return self._over(self._data[index : index + 1])

    def __setitem__(self, key: int | slice | str, value: Any) -> None:
        if isinstance(value, _Structs):
            value = value._data[0] if len(value) == 1 else value._data
        self._data[key] = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and np.array_equal(self._data, other._data)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {len(self)} at {self.ptr:#x}>"


class Descr(_Structs):
    """An array of ``CUfileDescr_t``."""

    __slots__ = ()
    _DTYPE = descr_dtype
    type = _Field()
    handle = _Field()
    fs_ops = _Field()


class IOParams(_Structs):
    """An array of ``CUfileIOParams_t``."""

    __slots__ = ()
    _DTYPE = io_params_dtype
    mode = _Field()
    u = _Field()
    fh = _Field()
    opcode = _Field()
    cookie = _Field()


class IOEvents(_Structs):
    """An array of ``CUfileIOEvents_t``. ``ret`` is unsigned, so an error wraps around."""

    __slots__ = ()
    _DTYPE = io_events_dtype
    cookie = _Field()
    status = _Field()
    ret = _Field()
