"""What ``get_worker_address`` gives when the drop-in runs on channels."""

import contextlib
import re
from typing import NamedTuple, Self

from tensorferry._engine.address import Address
from tensorferry._errors import InvalidArgumentError
from tensorferry.compat.ucxx.exceptions import UCXInvalidAddrError

_FORM = re.compile(rb"tensorferry://([!-~]+)/([0-9a-f]{32})")


class WorkerAddress(NamedTuple):
    address: Address
    listener: bytes  # Its random id, since another process may come to have its port.

    @classmethod
    def parse(cls, packed: bytes) -> Self:
        if match := _FORM.fullmatch(packed):
            with contextlib.suppress(InvalidArgumentError):
                return cls(Address.parse(match[1].decode()), bytes.fromhex(match[2].decode()))
        raise UCXInvalidAddrError("this is not an address from the drop-in's get_worker_address")

    def __bytes__(self) -> bytes:
        return f"tensorferry://{self.address}/{self.listener.hex()}".encode()
