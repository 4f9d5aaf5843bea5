"""The directory's HTTP, from either end."""

import json
import socket
import threading

from tensorferry._directory import Directory, EmbeddedDirectory
from tensorferry._engine.address import Address
from tests.fuzz.owner import connected, drain
from tests.fuzz.target import RefusedError, Target
from tests.support import PATIENCE


def message(start, body):
    return b"%s\r\nContent-Length: %d\r\n\r\n%s" % (start, len(body), body)


class Requests(Target):
    """An input is a path and a body, in which LEASE stands for a live lease. All get an answer."""

    textual = True
    seeds = (
        b'/v3/kv/range {"key": "YQ=="}',
        b'/v3/kv/put {"key": "YQ==", "value": "Yg==", "lease": LEASE}',
        b'/v3/lease/grant {"TTL": 0}',
        b'/v3/lease/keepalive {"ID": LEASE}',
        b'/v3/lease/revoke {"ID": "7"}',
    )

    def __init__(self, folder):
        super().__init__(folder)
        self.server = self.enter_context(EmbeddedDirectory(Address("127.0.0.1", 0)))
        self.lease = b"%d" % Directory([self.server.address], PATIENCE).grant(1 << 20)
        self.crashes = []
        self.server._server.handle_error = lambda *request: self.crashes.append(request)

    def feed(self, data):
        path, _, body = data.replace(b"LEASE", self.lease).partition(b" ")
        with connected(self.server.address) as client:
            answer = drain(client, message(b"POST %s HTTP/1.1" % path, body))
        assert not self.crashes
        if not answer.startswith(b"HTTP/1.0 200"):
            raise RefusedError(answer)


class Replies(Target):
    """An input is the body of the reply to each of the client's calls."""

    textual = True
    seeds = (json.dumps({"kvs": [{"value": "Yg=="}], "ID": "7", "result": {"TTL": "1"}}).encode(),)

    def __init__(self, folder):
        super().__init__(folder)
        self.listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.directory = Directory([Address(*self.listener.getsockname())], PATIENCE)

    def feed(self, data):
        assert isinstance(self.ask(data, self.directory.get, "key"), bytes | None)
        assert isinstance(self.ask(data, self.directory.grant, 1), int)
        assert isinstance(self.ask(data, self.directory.renew, 7), bool)

    def ask(self, body, call, argument):
        def answer():
            with self.listener.accept()[0] as client:
                drain(client, message(b"HTTP/1.1 200 OK", body))

        (server := threading.Thread(target=answer)).start()
        try:
            return call(argument)
        finally:
            server.join()
