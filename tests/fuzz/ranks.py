"""The messages of collectives: the target plays rank 1 of a group whose rank 0 is here."""

import contextlib

import numpy as np

import tensorferry as ferry
from tensorferry._collectives import Group, Slices
from tensorferry._collectives.mesh import DATA, FAREWELL, GREETING, OPENING
from tensorferry._collectives.rounds import header_for
from tensorferry._engine import description
from tests.collectives.ranks import Folder
from tests.fuzz.frames import TURN, words
from tests.fuzz.target import Target
from tests.support import PATIENCE, assert_marked, marked

TAGS = {b"G": GREETING, b"O": OPENING, b"D": DATA, b"F": FAREWELL, b"P": 0}
SCRIPT = [
    b"G" + description.encode(rank=1, size=2),
    b"O" + header_for("allreduce", "uint8", (16,), "sum") + bytes(16),
    b"O" + header_for("alltoall", "uint8") + words(8, 8, 8, 8),
    b"D" + bytes(8),
    b"P" + bytes(16),
    b"Fwhy",
]


class Messages(Target):
    """Each part of an input is a letter for a tag, and a message."""

    seeds = (TURN.join(SCRIPT),)

    def __init__(self, folder):
        super().__init__(folder)
        self.engine = self.enter_context(ferry.Engine(timeout=PATIENCE))

    def feed(self, data):
        memory, directory = marked(48), Folder(self.folder)
        with contextlib.closing(Group(0, 2, directory, "127.0.0.1", PATIENCE)) as group:
            address, secret = directory.lookup(0).split()
            with self.engine._connect_with_secret(address, bytes.fromhex(secret)) as channel:
                for part in data.split(TURN):
                    channel.send(part[1:], TAGS.get(part[:1], 1))
                # A rank that was turned away gets no greeting.
                channel.recv(bytearray(1024), GREETING, timeout=max(self.patience, 0.05))
                try:
                    group._mesh.timeout = self.patience
                    group.allreduce(memory[16:32])
                    group.alltoall(Slices(memory[16:32]), Slices(np.zeros(16, np.uint8)))
                    group.recv(memory[16:32], 1)
                finally:
                    assert_marked(memory.reshape(3, 16)[::2])
