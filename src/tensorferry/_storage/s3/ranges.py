"""Reading ranges of objects straight into memory, which botocore's own requests cannot do."""

import contextlib
import errno
import functools
import http.client
import queue
import random
import re
import socket
import ssl
import threading
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from typing import NamedTuple, TypeVar
from xml.etree import ElementTree

from tensorferry._errors import FerryError, FileError, TransferCancelledError
from tensorferry._storage.s3 import client
from tensorferry._storage.s3.client import Client, Location
from tensorferry._storage.store import MissingCheckpointError, failure

T = TypeVar("T")

# The first request for an object brings this much, which holds most headers.
_START_BYTES = 256 << 10
_REQUEST_BYTES = (1 << 20, 16 << 20)  # The least worth a connection, and the most in one request.
_GAP_BYTES = 256 << 10  # Reading this much in vain costs less than another request.
_FIRST_PAUSE_SECONDS = 0.1
_RETRIED = (408, 429, 500, 502, 503, 504)
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


@dataclass(frozen=True, eq=False)
class Object:
    path: str
    size: int
    etag: str
    start: bytes
    ranges: "Ranges"

    def read(self, nbytes: int, offset: int) -> bytes:
        if offset + nbytes <= len(self.start):
            return self.start[offset : offset + nbytes]
        contents = bytearray(nbytes)
        self.ranges.read([Piece(self, offset, memoryview(contents))])
        return bytes(contents)


class Piece(NamedTuple):
    source: Object
    offset: int
    memory: memoryview

    @property
    def end(self) -> int:
        return self.offset + len(self.memory)


class _TransientError(Exception):
    pass


class _Call:
    """The requests of one call. A pool loses track of a thread if Ctrl-C comes as it starts it."""

    def __init__(self) -> None:
        self.stopping = threading.Event()
        self._changed = threading.Condition()
        self._busy: set[http.client.HTTPConnection] = set()

    def check(self) -> None:
        if self.stopping.is_set():
            raise TransferCancelledError("the load was cancelled")

    @contextlib.contextmanager
    def using(self, connection: http.client.HTTPConnection) -> Iterator[None]:
        with self._changed:
            self.check()
            self._busy.add(connection)
        try:
            yield
        finally:
            with self._changed:
                self._busy.discard(connection)
                self._changed.notify()

    def stop(self) -> None:
        with self._changed:
            self.stopping.set()
            for connection in self._busy:
                # It may have no socket yet. TLS's own `shutdown` is not safe from here.
                with contextlib.suppress(OSError, TypeError):
                    socket.socket.shutdown(connection.sock, socket.SHUT_RDWR)
            self._changed.wait_for(lambda: not self._busy)


class Ranges:
    def __init__(self, s3: Client) -> None:
        self._client = s3
        self._idle: queue.SimpleQueue[http.client.HTTPConnection] = queue.SimpleQueue()

    def open(self, url: str) -> Object:
        def take(response: http.client.HTTPResponse) -> Object:
            etag = response.headers.get("ETag", "")
            if response.status == 416 or response.length == 0:
                return Object(url, 0, etag, b"", self)
            first, end, size = _range_of(url, response)
            if (first, end) != (0, min(size, _START_BYTES)) or not etag:
                raise _bad_server(url, "gives no ETag, or another range than was asked for")
            return Object(url, size, etag, response.read(), self)

        return self._get(url, {"Range": f"bytes=0-{_START_BYTES - 1}"}, take, _Call())

    def read(self, pieces: list[Piece]) -> None:
        """Once this returns or raises, nothing touches their memory."""
        call = _Call()
        with ThreadPoolExecutor(client.PARALLEL_REQUESTS, "ferry-s3") as pool:
            try:
                for done in as_completed(
                    [pool.submit(self._read, each, call) for each in _requests(pieces)]
                ):
                    done.result()
            except BaseException:
                call.stop()
                pool.shutdown(cancel_futures=True)
                raise

    def close(self) -> None:
        while not self._idle.empty():
            self._idle.get().close()

    def _read(self, pieces: list[Piece], call: _Call) -> None:
        source, first, end = pieces[0].source, pieces[0].offset, pieces[-1].end

        def take(response: http.client.HTTPResponse) -> None:
            # Some servers ignore the condition, so the answer's own ETag is compared too.
            if response.status == 416 or response.headers.get("ETag") != source.etag:
                raise _replaced(source.path)
            if _range_of(source.path, response) != (first, end, source.size):
                raise _bad_server(source.path, "gives another range than was asked for")
            position = first
            for piece in pieces:
                gap = piece.offset - position
                if len(response.read(gap)) < gap or response.readinto(piece.memory) < len(
                    piece.memory
                ):
                    raise _TransientError("the connection was cut")
                position = piece.end

        try:
            self._get(
                source.path,
                {"Range": f"bytes={first}-{end - 1}", "If-Match": source.etag},
                take,
                call,
            )
        except MissingCheckpointError:
            raise _replaced(source.path) from None

    def _get(
        self,
        url: str,
        headers: dict[str, str],
        take: Callable[[http.client.HTTPResponse], T],
        call: _Call,
    ) -> T:
        for attempt in range(client.ATTEMPTS):
            pause = _FIRST_PAUSE_SECONDS * 2**attempt * random.uniform(0.5, 1) if attempt else 0
            call.stopping.wait(pause)
            call.check()
            try:
                with self._response(url, headers, call) as response:
                    return take(response)
            except FerryError:
                raise
            except ssl.SSLCertVerificationError as error:
                cause = f"{error}; set AWS_CA_BUNDLE to the certificate of its authority"
                raise FileError(errno.EIO, f"loading {url} failed: {cause}") from None
            except (_TransientError, OSError, http.client.HTTPException) as error:
                cause = str(error) or type(error).__name__
        endpoint = self._client.calls.meta.endpoint_url
        raise FileError(
            errno.EIO, f"loading {url} from {endpoint} failed {client.ATTEMPTS} times: {cause}"
        )

    @contextlib.contextmanager
    def _response(
        self, url: str, headers: dict[str, str], call: _Call
    ) -> Iterator[http.client.HTTPResponse]:
        with client.explaining("loading", url):
            signed = self._client.calls.generate_presigned_url(
                "get_object", Location.of(url).arguments
            )
        target = urllib.parse.urlsplit(signed)
        try:
            connection = self._idle.get_nowait()
        except queue.Empty:
            connection = self._connection_to(target)
        try:
            with call.using(connection):
                connection.request("GET", f"{target.path}?{target.query}", headers=headers)
                call.check()  # It may have connected since the others were shut down.
                response = connection.getresponse()
                if response.status not in (200, 206, 416):
                    raise _error_in(url, response)
                yield response
            if not response.isclosed():
                connection.close()
        except BaseException:
            connection.close()  # It connects again on its next use.
            raise
        finally:
            self._idle.put(connection)

    def _connection_to(self, target: urllib.parse.SplitResult) -> http.client.HTTPConnection:
        timeout = client.TIMEOUT_SECONDS
        if target.scheme == "http":
            return http.client.HTTPConnection(target.netloc, timeout=timeout)
        proxy = urllib.request.getproxies().get("https")
        if not proxy or urllib.request.proxy_bypass(target.netloc):
            return http.client.HTTPSConnection(target.netloc, timeout=timeout, context=self._tls)
        via = urllib.parse.urlsplit(proxy if "//" in proxy else f"//{proxy}")
        connection = http.client.HTTPSConnection(
            via.hostname or "", via.port, timeout=timeout, context=self._tls
        )
        connection.set_tunnel(target.netloc)
        return connection

    @functools.cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self._client.ca_bundle)


def _requests(pieces: list[Piece]) -> Iterator[list[Piece]]:
    """Join neighbours, and cut large pieces, so that all connections have work."""
    share = sum(len(piece.memory) for piece in pieces) // client.PARALLEL_REQUESTS
    limit = min(max(share, _REQUEST_BYTES[0]), _REQUEST_BYTES[1])
    request: list[Piece] = []
    for source, offset, memory in sorted(pieces, key=lambda each: (each.source.path, each.offset)):
        for start in range(0, len(memory), limit):
            piece = Piece(source, offset + start, memory[start : start + limit])
            if request and not (
                request[0].source is source
                and 0 <= piece.offset - request[-1].end <= _GAP_BYTES
                and piece.end - request[0].offset <= limit
            ):
                yield request
                request = []
            request.append(piece)
    if request:
        yield request


def _range_of(url: str, response: http.client.HTTPResponse) -> tuple[int, int, int]:
    """The start and the end of the answer's bytes, and the size of the object."""
    if found := _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", "")):
        return int(found[1]), int(found[2]) + 1, int(found[3])
    if response.status != 200 or response.length is None:
        raise _bad_server(url, "does not say which range it gives")
    return 0, response.length, response.length


def _error_in(url: str, response: http.client.HTTPResponse) -> Exception:
    fields = {}
    with contextlib.suppress(ElementTree.ParseError):
        fields = {
            each.tag: each.text or "" for each in ElementTree.fromstring(response.read(1 << 16))
        }
    if response.status == 412:
        return _replaced(url)
    if response.status in _RETRIED or fields.get("Code") in ("SlowDown", "RequestTimeout"):
        return _TransientError(f"the server said {response.status} {fields.get('Code', '')}")
    headers = {name.lower(): value for name, value in response.headers.items()}
    return client.refusal("loading", url, response.status, fields, headers)


def _replaced(url: str) -> Exception:
    return failure(url, "the object was replaced or removed while it was read")


def _bad_server(url: str, fault: str) -> Exception:
    return FileError(errno.EIO, f"loading {url} failed: the server {fault}")
