"""The records and descriptors of an RDMA connection, sent to an owner on the double of verbs."""

import contextlib
import struct

from tests.fuzz import frames
from tests.fuzz.frames import counted, request, words
from tests.fuzz.owner import WRITABLE, Owner, connected
from tests.support import KiB, handshake
from tests.support.relay import split_address

GREETING, RAILS, BYTES, STAGED, CREDIT, RESEND = range(6)
RDMA_BIT, SESSION = 5, b"C" * 16


def record(kind, body=b"", position=0, count=0):
    return struct.pack("<IIQQ", kind, len(body), position, count) + body


def rails(generation, number=0):
    return record(RAILS, struct.pack("<IIIHH", generation, number, 7, 1, 0) * 2)


def pull(offset, extent, *windows):
    keys = struct.pack("<I", 5) * len(windows)
    descriptor = SESSION + b"\1\0" + words(len(windows), *sum(windows, ())) + keys
    return request(frames.PULL, WRITABLE, offset, words(1, *extent) + descriptor)


# Its one port is on a subnet that leads nowhere, and is paired with both of the owner's.
PORT = struct.pack("<16sHBBBB", b"\xfd\0\0\x09", 0, 5, 1, 1, 16)
OPENING = record(GREETING, SESSION + words(1 << 30, 128 * KiB, 1) + PORT + b"key!")


class Records(Owner):
    transports = ("rdma", "tcp")
    seeds = (
        OPENING + rails(1, 9) + record(BYTES, pull(3, (0, 90), (4096, 50), (8192, 43))),
        OPENING + record(BYTES, pull(0, (5, 5), (0, 5))) + record(CREDIT),
        OPENING + record(BYTES, request(frames.OPEN, WRITABLE)) + rails(2),
        OPENING + record(STAGED, count=20 * KiB) + record(BYTES, counted(b""), 20 * KiB),
    )

    def send(self, data):
        with connected(split_address(self.engine.address)) as client:
            keys = handshake.greet(client, key=self.key, upgrade=RDMA_BIT + 1)
            ticket = self.tickets[WRITABLE]
            data = data.replace(WRITABLE, ticket._credential[:8] + keys.token(ticket._secret))
            client.settimeout(self.patience)
            # An owner that has taken all before it repeats a newer generation of its rails.
            with contextlib.suppress(OSError):
                client.sendall(data)
                for generation in (0xFFFFFFF0, 0xFFFFFFF8):
                    client.sendall(rails(generation))
                    heard = b""
                    while struct.pack("<I", generation) not in heard:
                        if not (more := client.recv(1 << 16)):
                            return b""
                        heard += more
                return bytes(2)
        return b""
