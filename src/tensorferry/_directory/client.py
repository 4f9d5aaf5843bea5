"""The five calls of etcd that leased entries need."""

import base64
import contextlib
import http.client
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tensorferry._engine.address import Address
from tensorferry._engine.description import MALFORMED
from tensorferry._errors import FerryError, UnavailableError

T = TypeVar("T")

_MAX_REPLY_BYTES = 64 << 10


@dataclass(slots=True)
class Directory:
    """A client that holds no connection. Calls raise ``UnavailableError`` if no member answers."""

    members: list[Address]
    timeout: float = 3.0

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

    def _call(self, verb: str, read: Callable[[Any], T], **fields: object) -> T:
        causes = []
        for member in self.members:
            try:
                result = read(self._post(member, verb, fields))
            except (OSError, FerryError, http.client.HTTPException) as error:
                causes.append(f"{member}: {error}")
            except MALFORMED:
                causes.append(f"{member}: it does not speak etcd's v3 API")
            else:
                self.members = [member, *(other for other in self.members if other != member)]
                return result
        raise UnavailableError(f"the directory does not answer ({'; '.join(causes)})")

    def _post(self, member: Address, verb: str, fields: dict[str, object]) -> Any:
        connection = http.client.HTTPConnection(member.host, member.port, timeout=self.timeout)
        with contextlib.closing(connection):
            connection.request("POST", f"/v3/{verb}", json.dumps(fields))
            with connection.getresponse() as response:
                body = response.read(_MAX_REPLY_BYTES)
        if response.status != http.HTTPStatus.OK:
            raise UnavailableError(f"status {response.status}, {body[:200]!r}")
        return json.loads(body)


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
            with contextlib.suppress(UnavailableError):  # Then it runs out.
                self._directory.revoke(self._lease)


def _encode(data: bytes) -> str:
    return base64.b64encode(data).decode()
