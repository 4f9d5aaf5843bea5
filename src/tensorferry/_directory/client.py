"""The five calls that leased entries need, in the JSON form of etcd's v3 API."""

import base64
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from tensorferry._errors import FerryError

T = TypeVar("T")

MAX_REPLY_BYTES = 64 << 10


class Directory(ABC):
    """A client that holds no connection, and can be pickled.

    Calls raise ``UnavailableError`` if the directory does not answer, and ``AccessDeniedError`` if
    it refuses this client.
    """

    def get(self, key: str) -> bytes | None:
        def value(reply: Any) -> bytes | None:
            return base64.b64decode(reply["kvs"][0].get("value", "")) if "kvs" in reply else None

        return self._call("kv/range", value, key=_encode(key.encode()))

    def put(self, key: str, value: bytes, lease: int) -> None:
        self._call("kv/put", dict, key=_encode(key.encode()), value=_encode(value), lease=lease)

    def grant(self, seconds: int) -> int:
        return self._call("lease/grant", lambda reply: int(reply["ID"]), TTL=seconds)

    def renew(self, lease: int) -> bool:
        """False if the lease has run out."""
        return self._call("lease/keepalive", lambda reply: "TTL" in reply["result"], ID=lease)

    def revoke(self, lease: int) -> None:
        self._call("lease/revoke", dict, ID=lease)

    @abstractmethod
    def _call(self, verb: str, read: Callable[[Any], T], **fields: object) -> T:
        """Send the fields, and return what ``read`` makes of the reply."""


class Entry:
    """A key that vanishes `seconds` after the last `keep`."""

    def __init__(self, directory: Directory, key: str, value: bytes, seconds: int) -> None:
        self._directory = directory
        self._key = key
        self._value = value
        self._seconds = seconds
        self._lease: int | None = None

    def keep(self) -> None:
        """Renew it, or make it anew if it has run out or the directory has lost it."""
        if self._lease is None or not self._directory.renew(self._lease):
            lease = self._directory.grant(self._seconds)
            self._directory.put(self._key, self._value, lease)
            self._lease = lease

    def remove(self) -> None:
        if self._lease is not None:
            with contextlib.suppress(FerryError):  # Then it runs out.
                self._directory.revoke(self._lease)


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()
