"""A directory in this process's memory, for clusters that have no etcd."""

import contextlib
import json
import secrets
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from tensorferry._engine.address import Address
from tensorferry._engine.closing import Closing
from tensorferry._engine.description import MALFORMED
from tensorferry._errors import UnavailableError

_MAX_ENTRIES = 1 << 14
_MAX_REQUEST_BYTES = 4 << 10


class _Table:
    """Takes etcd's requests and gives its replies. Keys and values stay in their encoded form."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._leases: dict[int, tuple[int, float]] = {}  # A lease's seconds and expiry time.
        self._entries: dict[str, tuple[str, int]] = {}  # A key's value and lease.
        self._verbs: dict[str, Callable[[Any], dict[str, Any]]] = {
            "/v3/kv/range": self._get,
            "/v3/kv/put": self._put,
            "/v3/lease/grant": self._grant,
            "/v3/lease/keepalive": self._renew,
            "/v3/lease/revoke": self._revoke,
        }

    def answer(self, verb: str, request: Any) -> dict[str, Any]:
        with self._lock:
            return self._verbs[verb](request)

    def _is_live(self, lease: int) -> bool:
        return lease in self._leases and time.monotonic() < self._leases[lease][1]

    def _make_room_in(self, table: dict[Any, Any], lease_of: Callable[[Any], int]) -> None:
        """Drop expired entries only when the table is full, so that a request costs no search."""
        if len(table) >= _MAX_ENTRIES:
            for key in [key for key in table if not self._is_live(lease_of(key))]:
                del table[key]
        if len(table) >= _MAX_ENTRIES:
            raise ValueError(f"the directory is full at {_MAX_ENTRIES} entries")

    def _get(self, request: Any) -> dict[str, Any]:
        value, lease = self._entries.get(request["key"], ("", 0))
        return {"kvs": [{"key": request["key"], "value": value}]} if self._is_live(lease) else {}

    def _put(self, request: Any) -> dict[str, Any]:
        if not self._is_live(lease := int(request["lease"])):
            raise ValueError("requested lease not found")
        if (key := str(request["key"])) not in self._entries:
            self._make_room_in(self._entries, lambda key: self._entries[key][1])
        self._entries[key] = str(request["value"]), lease
        return {}

    def _grant(self, request: Any) -> dict[str, Any]:
        self._make_room_in(self._leases, lambda lease: lease)
        lease, seconds = 1 + secrets.randbits(62), int(request["TTL"])
        self._leases[lease] = seconds, time.monotonic() + seconds
        return {"ID": str(lease), "TTL": str(seconds)}

    def _renew(self, request: Any) -> dict[str, Any]:
        if not self._is_live(lease := int(request["ID"])):
            return {"result": {}}
        seconds = self._leases[lease][0]
        self._leases[lease] = seconds, time.monotonic() + seconds
        return {"result": {"TTL": str(seconds)}}

    def _revoke(self, request: Any) -> dict[str, Any]:
        self._leases.pop(int(request["ID"]), None)
        return {}


class _Handler(BaseHTTPRequestHandler):
    server: "_Server"
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # A client that has left is no news.
            super().handle()

    def do_POST(self) -> None:
        try:
            length = int(self.headers["Content-Length"])
            if not 0 <= length <= _MAX_REQUEST_BYTES:
                raise ValueError(f"a request has at most {_MAX_REQUEST_BYTES} bytes")
            request = json.loads(self.rfile.read(length))
            status, reply = HTTPStatus.OK, self.server.table.answer(self.path, request)
        except MALFORMED as error:
            status, reply = HTTPStatus.BAD_REQUEST, {"error": repr(error)}
        body = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


# Not http.server's own server, which looks up the host's name when it binds.
class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN

    def __init__(self, address: Address) -> None:
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        self.table = _Table()
        super().__init__(address, _Handler)


class EmbeddedDirectory(Closing):
    """Serves what `Directory` asks of etcd. Like a plain etcd, it lets anyone in."""

    def __init__(self, address: Address) -> None:
        try:
            self._server = _Server(address)
        except OSError as error:
            raise UnavailableError(f"listening on {address} failed: {error.strerror}") from None
        self.address = Address(address.host, self._server.server_address[1])
        threading.Thread(
            target=self._server.serve_forever, args=(0.1,), name="ferry-directory", daemon=True
        ).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
