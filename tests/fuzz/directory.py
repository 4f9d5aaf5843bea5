"""The directory's requests and replies, from either end."""

import json
import socket
import threading

import tensorferry as ferry
from tensorferry._directory import EmbeddedDirectory, EtcdDirectory
from tensorferry._engine.address import Address
from tests.fuzz.owner import drain
from tests.fuzz.target import RefusedError, Target
from tests.support import PATIENCE


def message(start, body):
    return b"%s\r\nContent-Length: %d\r\n\r\n%s" % (start, len(body), body)


class Requests(Target):
    """LEASE stands in an input for a live lease. All get an answer."""

    textual = True
    seeds = (
        b'["kv/range", {"key": "YQ=="}]',
        b'["kv/put", {"key": "YQ==", "value": "Yg==", "lease": LEASE}]',
        b'["lease/grant", {"TTL": 0}]',
        b'["lease/keepalive", {"ID": LEASE}]',
        b'["lease/revoke", {"ID": "7"}]',
    )

    def __init__(self, folder):
        super().__init__(folder)
        self.client = self.enter_context(EmbeddedDirectory(Address("127.0.0.1", 0))).client
        self.lease = b"%d" % self.client.grant(1 << 20)
        self.engine = self.enter_context(ferry.Engine(timeout=PATIENCE))

    def feed(self, data):
        answer = bytearray(1 << 16)
        address, secret = str(self.client.address), self.client.secret
        with self.engine._connect_with_secret(address, secret) as channel:
            channel.send(data.replace(b"LEASE", self.lease))
            try:
                nbytes = channel.recv(answer)
            except ferry.FerryError as error:
                raise AssertionError("the directory gave no answer") from error
        if "error" in json.loads(answer[:nbytes]):
            raise RefusedError(answer[:nbytes])


class Replies(Target):
    """An input is the body of the reply to each of the client's calls."""

    textual = True
    seeds = (json.dumps({"kvs": [{"value": "Yg=="}], "ID": "7", "result": {"TTL": "1"}}).encode(),)

    def __init__(self, folder):
        super().__init__(folder)
        self.listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.directory = EtcdDirectory([Address(*self.listener.getsockname())], PATIENCE)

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
