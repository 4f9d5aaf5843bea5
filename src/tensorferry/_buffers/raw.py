"""Memory known only by its address."""

import operator

from tensorferry._buffers import devices
from tensorferry._errors import InvalidArgumentError


class Buffer:
    """``nbytes`` bytes at a raw address. It goes wherever an array does.

    Host bytes are copied by the kernel and a device's are checked with its driver, so a bad address
    raises ``OutOfRangeError`` and does not crash. ``owner`` is kept alive for as long as the buffer
    is in use.
    """

    __slots__ = ("_address", "_device", "_nbytes", "_owner")

    def __init__(
        self, address: int, nbytes: int, device: str = "cpu", owner: object = None
    ) -> None:
        self._address = operator.index(address)
        self._nbytes = operator.index(nbytes)
        self._device = devices.checked_name(device)
        self._owner = owner
        if self._address < 0 or self._nbytes < 0 or self._address + self._nbytes >= 1 << 64:
            raise InvalidArgumentError(f"{self!r} does not lie in the address space")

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


def at_address(address: int, nbytes: int) -> Buffer:
    """For APIs whose addresses do not say which device they are on."""
    buffer = Buffer(address, nbytes)
    buffer._device = devices.holding(buffer.address)
    return buffer
