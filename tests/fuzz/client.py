"""A client's side of the wire: the target plays an owner, for an engine in this process."""

import contextlib
import select
import socket
import struct
import threading

import numpy as np

import tensorferry as ferry
from tensorferry._buffers import Spec
from tensorferry._engine import description
from tensorferry._engine.address import Address
from tests.fuzz import frames
from tests.fuzz.frames import MAC, TURN, reply
from tests.fuzz.target import Target
from tests.support import PATIENCE, assert_marked, handshake, marked

OWNER = b"O" * 16
DESCRIPTION = description.encode(arrays=[Spec.of((4, 4), "uint8").to_json()], list=False)
MEMORY = frames.memory(frames.CMA, b"", frames.span(1 << 20, 2, [(2, 64), (4, 8)]))


def script(listing, *rest):
    opening = [handshake.challenge(), handshake.welcome(OWNER, MAC), reply(listing)]
    return TURN.join([*opening, reply() + frames.fragment(bytes(16)), *rest])


def secured(parts, hello):
    """With the welcome signed and the listing sealed, so that damage gets past those checks."""
    challenge, welcome, opened, *rest = *parts, b"", b""
    keys = handshake.Keys(hello + challenge[: handshake.CHALLENGE_BYTES])
    welcome = welcome.replace(MAC, keys.mac(b"owner", welcome.replace(MAC, bytes(32))))
    if opened == reply(opened[16:]):
        opened = reply(keys.seal(bytes(16), handshake.REPLY_BODY, opened[16:]))
    return [challenge, welcome, opened, *rest][: len(parts)]


class Replies(Target):
    """Whatever it is told, a client survives, ends its calls and writes only to its destination."""

    seeds = (
        script(frames.listing(16, DESCRIPTION), reply(), reply()),
        script(frames.listing(16, DESCRIPTION, MEMORY), reply(), reply(b"full", code=8)),
    )

    def __init__(self, folder):
        super().__init__(folder)
        self.engine = self.enter_context(ferry.Engine(transports=["tcp"], timeout=PATIENCE))
        self.listener = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.ticket = ferry.Ticket._make(Address(*self.listener.getsockname()), OWNER, 1, bytes(16))

    def feed(self, data):
        ended, ending = socket.socketpair()
        owner = threading.Thread(target=self.answer, args=(data.split(TURN), ended))
        owner.start()
        memory = marked(48)
        try:
            with self.engine.open(self.ticket) as remote:
                remote.read(memory[16:32])
                remote.write(np.zeros(4, np.uint8))
                with contextlib.suppress(ferry.UnavailableError):
                    remote.notify(b"done")
                assert isinstance(remote.shape, tuple)
        finally:
            ending.close()
            owner.join()
            ended.close()
            assert_marked(memory.reshape(3, 16)[::2])

    def answer(self, parts, ended):
        """The first connection gets the parts, and any later one is closed at once."""
        while ended not in select.select([self.listener, ended], [], [])[0]:
            with self.listener.accept()[0] as client, contextlib.suppress(ConnectionError):
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if parts:
                    parts = secured(parts, handshake.receive(client, handshake.HELLO_BYTES))
                    client.sendall(parts.pop(0))
                while parts:
                    if client in select.select([client, ended], [], [], self.patience)[0]:
                        client.recv(1 << 16)
                    client.sendall(parts.pop(0))
                select.select([client, ended], [], [], self.patience)
            parts = []
