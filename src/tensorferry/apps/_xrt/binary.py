"""pyxrt's view of an xclbin."""

import os
from collections.abc import Iterable
from typing import ClassVar, SupportsIndex, TypeVar
from uuid import UUID

from tensorferry._errors import InvalidArgumentError
from tensorferry.apps._formats.files import StrPath
from tensorferry.apps._formats.xclbin import KernelEntry, Memory, read_xclbin

_T = TypeVar("_T")


class uuid:
    """Identifies an xclbin."""

    def __init__(self, text: str) -> None:
        try:
            self._value = UUID(text)
        except ValueError:
            raise InvalidArgumentError(f"{text!r} is not a UUID") from None

    def to_string(self) -> str:
        return str(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, uuid) and self._value == other._value

    def __hash__(self) -> int:
        return hash(self._value)

    def __repr__(self) -> str:
        return f"uuid({self.to_string()!r})"


class xclbin:
    """An xclbin file."""

    class xclbinip:
        """An instance of a kernel."""

        def __init__(self, name: str = "") -> None:
            self._name = name

        def get_name(self) -> str:
            return self._name

    class xclbinkernel:
        """A kernel."""

        def __init__(self, entry: KernelEntry | None = None) -> None:
            self._entry = entry or KernelEntry("", [], is_application=False)

        def get_name(self) -> str:
            return self._entry.name

        def get_num_args(self) -> int:
            return len(self._entry.arguments)

    class xclbinmem:
        """A memory bank."""

        def __init__(self, memory: Memory | None = None) -> None:
            self._memory = memory or Memory(-1, "", used=False, size_kb=0, base_address=0)

        def get_base_address(self) -> int:
            return self._memory.base_address

        def get_index(self) -> int:
            return self._memory.index

        def get_size_kb(self) -> int:
            return self._memory.size_kb

        def get_tag(self) -> str:
            return self._memory.tag

        def get_used(self) -> bool:
            return self._memory.used

    def __init__(self, path: StrPath) -> None:
        self._file = read_xclbin(path)
        # The graph is read later, perhaps from another working directory.
        self._path = os.path.abspath(path)

    def get_axlf(self) -> bytes:
        """The whole container."""
        return self._file.data

    def get_kernels(self) -> "xclbinkernel_vector":
        return xclbinkernel_vector(map(self.xclbinkernel, self._file.kernels))

    def get_mems(self) -> "xclbinmem_vector":
        return xclbinmem_vector(map(self.xclbinmem, self._file.memories))

    def get_uuid(self) -> uuid:
        return uuid(str(self._file.uuid))

    def get_xsa_name(self) -> str:
        return self._file.platform


class _Vector(list[_T]):
    """A list of one type of item."""

    _item_type: ClassVar[type]

    def __init__(self, items: Iterable[_T] = ()) -> None:
        self.extend(items)

    def _checked(self, item: _T) -> _T:
        if not isinstance(item, self._item_type):
            raise TypeError(f"{type(self).__name__} cannot hold a {type(item).__name__}")
        return item

    def append(self, x: _T) -> None:
        super().append(self._checked(x))

    def extend(self, L: Iterable[_T]) -> None:
        super().extend([self._checked(item) for item in L])

    def insert(self, i: SupportsIndex, x: _T) -> None:
        super().insert(i, self._checked(x))

    def pop(self, i: SupportsIndex = -1) -> _T:
        return super().pop(i)


class xclbinip_vector(_Vector[xclbin.xclbinip]):
    """A list of kernel instances."""

    _item_type = xclbin.xclbinip


class xclbinkernel_vector(_Vector[xclbin.xclbinkernel]):
    """A list of kernels."""

    _item_type = xclbin.xclbinkernel


class xclbinmem_vector(_Vector[xclbin.xclbinmem]):
    """A list of memory banks."""

    _item_type = xclbin.xclbinmem
