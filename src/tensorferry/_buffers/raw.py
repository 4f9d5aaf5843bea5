"""Memory known only by its address."""

import operator
import re

from tensorferry._errors import InvalidArgumentError

_DEVICE = re.compile(r"cpu|(cuda|npu)(:\d+)?")


class Buffer:
    """``nbytes`` bytes at a raw address. It goes wherever an array does.

    The bytes are copied by the kernel, so an unmapped address raises ``OutOfRangeError`` where it
    would otherwise crash. ``owner`` is kept alive for as long as the buffer is in use.
    """

    __slots__ = ("_address", "_device", "_nbytes", "_owner")

    def __init__(
        self, address: int, nbytes: int, device: str = "cpu", owner: object = None
    ) -> None:
        self._address = operator.index(address)
        self._nbytes = operator.index(nbytes)
        self._device = str(device)
        self._owner = owner
        if self._address < 0 or self._nbytes < 0 or self._address + self._nbytes >= 1 << 64:
            raise InvalidArgumentError(f"{self!r} does not lie in the address space")
        if not _DEVICE.fullmatch(self._device):
            raise InvalidArgumentError(f"a device is 'cpu', 'cuda:N' or 'npu:N', not {device!r}")

    @property
    def address(self) -> int:
        return self._address

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def device(self) -> str:
        return self._device

    @property
    def owner(self) -> object:
        return self._owner

    def __repr__(self) -> str:
        return f"Buffer({self._address:#x}, {self._nbytes}, device={self._device!r})"
