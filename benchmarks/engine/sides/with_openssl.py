"""A plain C loop over OpenSSL, with a thread for each of as many connections as tensorferry has."""

import ctypes
import os
import secrets
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from benchmarks.engine.sides.base import Side, ordinary_array, own_host
from benchmarks.engine.workloads import Workload
from benchmarks.harness.timing import Burst, repeating

_CONNECTIONS = min(max(len(os.sched_getaffinity(0)), 2), 4)


class OpenSslSide(Side):
    def __init__(self, nbytes: int) -> None:
        super().__init__(ordinary_array(nbytes))
        self._loop = _compile()

    def version(self) -> str:
        return str(self._loop.loop_version().decode())

    def expose(self) -> tuple[tuple[str, int], bytes]:
        listener, key = socket.create_server((own_host(), 0)), secrets.token_bytes(32)

        def serve() -> None:
            secured = self._secure(listener.accept()[0], key, accepts=True)
            self._loop.loop_serve(secured, self.buffer.ctypes.data)

        for _ in range(_CONNECTIONS):
            threading.Thread(target=serve, daemon=True).start()
        return listener.getsockname(), key

    def connect(self, invitation: tuple[tuple[str, int], bytes]) -> None:
        address, key = invitation
        self._threads = ThreadPoolExecutor(_CONNECTIONS)
        self._connections = [
            self._secure(socket.create_connection(address), key, accepts=False)
            for _ in range(_CONNECTIONS)
        ]

    def burst(self, workload: Workload) -> Burst:
        def read_part(index: int) -> None:
            start, end = (workload.nbytes * each // _CONNECTIONS for each in (index, index + 1))
            memory = self.buffer.ctypes.data
            if not self._loop.loop_read(self._connections[index], memory, start, end - start):
                raise RuntimeError("a TLS connection has ended")

        return repeating(lambda: list(self._threads.map(read_part, range(_CONNECTIONS))))

    def _secure(self, connection: socket.socket, key: bytes, *, accepts: bool) -> int:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if not (secured := self._loop.loop_secure(connection.detach(), accepts, key)):
            raise RuntimeError("the TLS handshake failed")
        return int(secured)


def _compile() -> ctypes.CDLL:
    source = Path(__file__).with_name("tls_loop.c")
    with tempfile.TemporaryDirectory() as folder:
        built = os.path.join(folder, "tls_loop.so")
        command = ["cc", "-O2", "-shared", "-fPIC", str(source), "-o", built, "-lssl", "-lcrypto"]
        if subprocess.run(command).returncode != 0:
            raise RuntimeError("compiling the loop failed: install libssl-dev")
        loop = ctypes.CDLL(built)
    loop.loop_version.restype = c_char_p
    loop.loop_secure.argtypes, loop.loop_secure.restype = [c_int, c_int, c_char_p], c_void_p
    loop.loop_serve.argtypes = [c_void_p, c_void_p]
    loop.loop_read.argtypes = [c_void_p, c_void_p, c_size_t, c_size_t]
    return loop
