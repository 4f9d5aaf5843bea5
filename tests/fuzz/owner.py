"""An owner's side of the wire: the targets play a client of an engine in this process."""

import contextlib
import fcntl
import hmac
import mmap
import os
import select
import socket
import struct
import time

import numpy as np

import tensorferry as ferry
from tests.fuzz import frames
from tests.fuzz.frames import fragment, request, words
from tests.fuzz.target import RefusedError, Target
from tests.support import MARK, PATIENCE, KiB, pattern
from tests.support.relay import split_address

# Ids and secrets are random, so inputs hold these in their place.
OWNER, WRITABLE, STRIDED, READ_ONLY = b"O" * 16, b"W" * 24, b"S" * 24, b"R" * 24
SIZE = 40 * KiB

CONVERSATIONS = [
    request(frames.OPEN, STRIDED) + request(frames.LOOK_UP, b"", 5),
    request(frames.READ, READ_ONLY, 30, words(0, 10, 500, 20)),
    request(frames.READ, WRITABLE, SIZE, words(0, SIZE), flags=1) + request(frames.CHECK, WRITABLE),
    request(frames.WRITE, WRITABLE, 12, words(SIZE - 4, 4, 0, 8)) + fragment(b"twelve") * 2,
    request(frames.WRITE, STRIDED, 9, words(3, 9)) + fragment(b"some more"),
    request(frames.CHECK, STRIDED)
    + request(frames.WRITE, STRIDED, 9, words(3, 9))
    + fragment(b"some")
    + fragment(b""),
    request(frames.READ, STRIDED, 100, words(7, 100)) + request(frames.NOTIFY, STRIDED, 0, b"hi"),
    request(frames.HOLD, READ_ONLY, 9) + request(frames.RELEASE, READ_ONLY, 9),
]


def connected(address):
    client = socket.create_connection(address, PATIENCE)
    # A reset on closing, or the connections that wait would use up the ports.
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return client


def drain(client, data):
    """Send `data`, and return what comes back until the other end closes."""
    answer = bytearray()
    with contextlib.suppress(ConnectionError):
        client.sendall(data)
        with contextlib.suppress(OSError):
            client.shutdown(socket.SHUT_WR)
        while chunk := client.recv(1 << 16):
            answer += chunk
    return bytes(answer)


class Owner(Target):
    """Whatever it is sent, an owner survives, and shows or changes only what it has opened."""

    FIRST_REPLY_AT = frames.CHALLENGE_BYTES + frames.WELCOME_BYTES

    def __init__(self, folder):
        super().__init__(folder)
        self.engine = self.enter_context(ferry.Engine())
        memory = self.engine.empty(SIZE + 5 * KiB, np.uint8)
        memory[:] = MARK
        before, writable, after = np.split(memory, [KiB, KiB + SIZE])
        rows = after.reshape(4, KiB)
        strided, read_only = rows[1, ::-2], rows[2]
        for array in (writable, strided, read_only):
            array[:] = pattern(array.size)
        fixed = [before, rows[0], rows[1, ::2], rows[2:]]
        self.fixed = [(part, part.tobytes()) for part in fixed]
        regions = {
            WRITABLE: self.engine.register(writable, writable=True),
            STRIDED: self.engine.register(strided, writable=True),
            READ_ONLY: self.engine.register(read_only),
        }
        self.engine._publish(regions[READ_ONLY], 0)
        self.id = regions[READ_ONLY].ticket._owner
        self.secrets = {name: frames.key_of(region.ticket) for name, region in regions.items()}

    def feed(self, data):
        for name, secret in {**self.secrets, OWNER: self.id}.items():
            data = data.replace(name, secret)
        answer = self.send(data)
        self.engine.notifications()
        assert all(part.tobytes() == contents for part, contents in self.fixed)
        first_reply = answer[self.FIRST_REPLY_AT :]
        if first_reply[:2] != bytes(2):
            raise RefusedError

    def send(self, data):
        with connected(split_address(self.engine.address)) as client:
            answer = drain(client, data)
        assert MARK in data or bytes([MARK] * 4) not in answer, "a guard's bytes were sent"
        return answer


class Handshakes(Owner):
    seeds = (frames.greeting(OWNER) + CONVERSATIONS[0], frames.greeting(b"") + CONVERSATIONS[1])


class Requests(Owner):
    seeds = CONVERSATIONS

    def send(self, data):
        return super().send(frames.greeting(self.id) + data)


def mapped(*runs):
    """Runs of segment 7, which its process has at address 0."""
    return frames.memory(frames.MAPPED, words(7, 0), *(frames.span(*run) for run in runs))


class LocalRequests(Owner):
    """A trusted client, on the rings. It has passed one segment, and wants pull number 1."""

    FIRST_REPLY_AT = Owner.FIRST_REPLY_AT + 16 + 40  # After that to the look-up.
    RING, HEADER = 512 * KiB, 4 * KiB
    # Places in the rings' header.
    OWNER_WROTE, CLIENT_WROTE, OWNER_READ, OWNER_SLEEPS, WANTED_PULL = 0, 192, 256, 320, 1088

    seeds = (
        *CONVERSATIONS,
        request(frames.PULL, WRITABLE, 1, words(2, 0, 10, 90, 20) + mapped((100, 25), (0, 5))),
        request(frames.PULL, STRIDED, 1, words(1, 5, 500) + mapped((1, 500)), flags=1),
        request(frames.CHECK, WRITABLE)
        + request(
            frames.PULL,
            STRIDED,
            1,
            words(1, 0, 8) + frames.memory(frames.CMA, b"", frames.span(8, 8)),
        ),
        request(frames.OPEN, WRITABLE, 0b11, flags=2),
    )

    def __init__(self, folder):
        super().__init__(folder)
        self.segment = os.memfd_create("fuzz", os.MFD_ALLOW_SEALING)
        self.callback(os.close, self.segment)
        os.write(self.segment, bytes(4 * KiB) + words(7))
        fcntl.fcntl(self.segment, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.name = "\0tensorferry-" + hmac.digest(self.id, b"socket", "sha256")[:16].hex()

    def send(self, data):
        data = frames.greeting(self.id) + request(frames.LOOK_UP, b"", flags=4) + data
        with socket.socket(socket.AF_UNIX) as client:
            client.connect(self.name)
            _, (memfd,), _, _ = socket.recv_fds(client, 1, 1)
            with open(memfd, "r+b") as file, mmap.mmap(file.fileno(), 0) as rings:
                socket.send_fds(client, [b"."], [self.segment])
                rings[self.HEADER + self.RING : self.HEADER + self.RING + len(data)] = data
                struct.pack_into("<Q", rings, self.WANTED_PULL, 1)
                struct.pack_into("<Q", rings, self.CLIENT_WROTE, len(data))
                self.wait_for_the_owner(client, rings, len(data))
                (wrote,) = struct.unpack_from("<Q", rings, self.OWNER_WROTE)
                return rings[self.HEADER : self.HEADER + min(wrote, self.RING)]

    def wait_for_the_owner(self, client, rings, sent):
        """Until it hangs up, has filled its ring, or has read all and then gone to sleep."""
        begin_close = select.poll()
        begin_close.register(client, select.POLLRDHUP)
        deadline = time.monotonic() + PATIENCE

        def wake_until(condition):
            rings[self.OWNER_SLEEPS] = 0
            with contextlib.suppress(ConnectionError):
                client.send(b".")
            while not (
                condition() or begin_close.poll(0) or position(self.OWNER_WROTE) == self.RING
            ):
                assert time.monotonic() < deadline, "the owner hangs"
                time.sleep(0.0001)

        def position(at):
            return struct.unpack_from("<Q", rings, at)[0]

        wake_until(lambda: position(self.OWNER_READ) == sent)
        wake_until(lambda: rings[self.OWNER_SLEEPS])
