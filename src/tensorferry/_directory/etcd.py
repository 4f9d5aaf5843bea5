"""A directory in etcd, reached through its JSON gateway."""

import contextlib
import http.client
import json
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

from tensorferry._directory.client import MAX_REPLY_BYTES, Directory
from tensorferry._engine.address import Address
from tensorferry._engine.description import MALFORMED
from tensorferry._errors import AccessDeniedError, FerryError, UnavailableError

T = TypeVar("T")

_REFUSALS = ("authentication failed", "user name is empty", "permission denied", "auth token")


class Tls(NamedTuple):
    """The paths of PEM files. Without ``ca``, the system's authorities are trusted."""

    ca: str | None = None
    certificate: str | None = None
    key: str | None = None


@dataclass(frozen=True, slots=True)
class Login:
    user: str
    password: str = field(repr=False)


@dataclass(slots=True)
class EtcdDirectory(Directory):
    """Tries the members in turn, and the one that last answered first."""

    members: list[Address]
    timeout: float = 3.0
    tls: Tls | None = None
    login: Login | None = None
    _token: str | None = field(default=None, init=False, repr=False)

    def _call(self, verb: str, read: Callable[[Any], T], **fields: object) -> T:
        causes = []
        for member in self.members:
            try:
                result = read(self._post_logged_in(member, verb, fields))
            except AccessDeniedError:
                raise
            except (OSError, FerryError, http.client.HTTPException) as error:
                causes.append(f"{member}: {error}")
            except MALFORMED:
                causes.append(f"{member}: it does not speak etcd's v3 API")
            else:
                self.members = [member, *(other for other in self.members if other != member)]
                return result
        raise UnavailableError(f"the directory does not answer ({'; '.join(causes)})")

    def _post_logged_in(self, member: Address, verb: str, fields: dict[str, object]) -> Any:
        if self._token:
            with contextlib.suppress(AccessDeniedError):  # The token may have expired.
                return self._post(member, verb, fields, self._token)
        if self.login:
            login: dict[str, object] = {"name": self.login.user, "password": self.login.password}
            self._token = str(self._post(member, "auth/authenticate", login, None)["token"])
        return self._post(member, verb, fields, self._token)

    def _post(
        self, member: Address, verb: str, fields: dict[str, object], token: str | None
    ) -> Any:
        headers = {"Authorization": token} if token else {}
        with contextlib.closing(self._connection_to(member)) as connection:
            connection.request("POST", f"/v3/{verb}", json.dumps(fields), headers)
            with connection.getresponse() as response:
                body = response.read(MAX_REPLY_BYTES)
        if response.status == HTTPStatus.OK:
            return json.loads(body)
        said = body[:200].decode(errors="replace").strip()
        if any(refusal in said for refusal in _REFUSALS):
            who = f"the user {self.login.user!r}" if self.login else "a client with no login"
            raise AccessDeniedError(f"etcd at {member} refused {who}: {said}")
        if response.status == HTTPStatus.NOT_FOUND and said == "404 page not found":
            raise UnavailableError(
                "its JSON gateway is switched off: start etcd with --enable-grpc-gateway, or put "
                "`enable-grpc-gateway: true` in its configuration file"
            )
        raise UnavailableError(f"status {response.status}, {said!r}")

    def _connection_to(self, member: Address) -> http.client.HTTPConnection:
        if self.tls is None:
            return http.client.HTTPConnection(*member, timeout=self.timeout)
        try:
            context = ssl.create_default_context(cafile=self.tls.ca)
            if self.tls.certificate:
                # With no password, OpenSSL would ask the terminal for that of an encrypted key.
                context.load_cert_chain(self.tls.certificate, self.tls.key, password="")
        except OSError as error:
            files = ", ".join(filter(None, self.tls))
            raise UnavailableError(f"loading {files} failed: {error}") from None
        return http.client.HTTPSConnection(*member, timeout=self.timeout, context=context)
