"""A channel's frames: the target plays the peer of a listener in this process."""

import contextlib
import select
import struct

import numpy as np

import tensorferry as ferry
from tensorferry._messaging import contents
from tests.fuzz.frames import TURN, fragment, words
from tests.fuzz.owner import connected, drain
from tests.fuzz.target import Target
from tests.support import MARK, PATIENCE, KiB, handshake, marked, pattern
from tests.support.relay import split_address

OPEN, GOODBYE, PING, _, EAGER, OFFER, WITHDRAW, CHUNK, CREDIT, FETCH, _, PAUSE, DONE = range(13)
PLAIN, MANY, TREE = range(3)


def frame(kind, id=0, tag=0, nbytes=0, body=b"", form=0, flags=0):
    return struct.pack("<4BI3Q", kind, flags, 0, form, len(body), id, tag, nbytes) + body


def eager(tag, payload, note=b""):
    return frame(EAGER, 0, tag, len(payload), note, form=tag) + payload


KEY = b"key"
# The opening and the offer.
OPENED_BYTES = 32 + 40
GREETED = eager(PLAIN, b"hello")
OFFERED = frame(OFFER, 5, PLAIN, 12, words(0)) + TURN
CUT_SHORT = frame(CHUNK, 5, 2, 12) + fragment(b"four") + fragment(b"")


class Frames(Target):
    """The channel has a receive pending on tag 0, and has offered message 1."""

    seeds = (
        GREETED + frame(PING) + frame(CREDIT) + frame(GOODBYE, body=b"why"),
        GREETED + eager(MANY, b"abcde", contents.pack_many([b"abc", b"de"]).note),
        GREETED + eager(TREE, bytes(16), contents.pack_tree({"a": [np.zeros(2), 1]}).note),
        OFFERED + frame(CHUNK, 5, 2, 12) + fragment(b"twelve bytes"),
        OFFERED + frame(CHUNK, 5, 2, 4) + fragment(b"four") + frame(WITHDRAW, 5) + GREETED,
        OFFERED
        + CUT_SHORT
        + frame(WITHDRAW, 5, flags=1)
        + frame(CHUNK, 5, 3, 8)
        + fragment(bytes(8)),
        GREETED + frame(FETCH, 1, 1) + frame(PAUSE, 1) + frame(FETCH, 1, 2),
        GREETED + frame(FETCH, 1, 1) + frame(DONE, 1),
    )

    def __init__(self, folder):
        super().__init__(folder)
        self.engine = self.enter_context(ferry.Engine(key=KEY, timeout=PATIENCE))
        self.listener = self.engine.listen_blocking()
        self.source = marked(65 * KiB + 32)
        self.source[16:-16] = pattern(65 * KiB)

    def feed(self, data):
        memory = marked(48)
        with connected(split_address(self.listener.address)) as peer:
            handshake.greet(peer, key=KEY, purpose=1)
            peer.sendall(frame(OPEN))
            channel = self.listener.accept(PATIENCE)
            calls = [channel.start_recv(memory[16:32]), channel.start_send(self.source[16:-16])]
            with peer.makefile("rb") as opened:
                opened.read(OPENED_BYTES)
            *turns, last = data.split(TURN)
            with contextlib.suppress(ConnectionError):
                for turn in turns:
                    peer.sendall(turn)
                    if select.select([peer], [], [], self.patience)[0]:
                        peer.recv(1 << 16)
            answer = drain(peer, last)
        try:
            for receive, tag in ((channel.recv_many, MANY), (channel.recv_tree, TREE)):
                with contextlib.suppress(ferry.FerryError):
                    receive(tag)
            with contextlib.suppress(ferry.FerryError):
                calls[1].wait()
            calls[0].wait()
        finally:
            channel.abort()
            assert (memory.reshape(3, 16)[::2] == MARK).all()
            assert MARK in data or bytes([MARK] * 4) not in answer, "a guard's bytes were sent"
