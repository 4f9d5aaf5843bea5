"""An owner's side of the wire: the targets play a client of an engine in this process."""

import contextlib
import fcntl
import mmap
import os
import select
import socket
import struct
import time

import numpy as np

import tensorferry as ferry
from tensorferry._engine import key_file
from tests.fuzz import frames
from tests.fuzz.frames import MAC, fragment, request, words
from tests.fuzz.target import RefusedError, Target
from tests.support import MARK, PATIENCE, KiB, handshake, pattern
from tests.support.relay import split_address

# Ids and secrets are random, so inputs hold these in their place.
OWNER, WRITABLE, STRIDED, READ_ONLY = b"O" * 16, b"W" * 24, b"S" * 24, b"R" * 24
REGION_ID, ENDS = b"I" * 8, b"E" * 20
SEALED = b"a notification".ljust(30, b".")  # Two bytes, sealed for the strided region.
SIZE = 40 * KiB

CONVERSATIONS = [
    request(frames.OPEN, STRIDED) + request(frames.LOOK_UP, b"", 5),
    request(frames.READ, READ_ONLY, 30, words(0, 10, 500, 20)),
    request(frames.READ, WRITABLE, SIZE, words(0, SIZE), flags=1)
    + request(frames.LIST_NOTES, WRITABLE),
    request(frames.WRITE, WRITABLE, 12, words(SIZE - 4, 4, 0, 8)) + fragment(b"twelve") * 2,
    request(frames.WRITE, STRIDED, 9, words(3, 9)) + fragment(b"some more"),
    request(frames.LIST_NOTES, STRIDED)
    + request(frames.WRITE, STRIDED, 9, words(3, 9))
    + fragment(b"some")
    + fragment(b""),
    request(frames.READ, STRIDED, 100, words(7, 100)) + request(frames.NOTIFY, STRIDED, 0, SEALED),
    request(frames.LEAVE_NOTE, STRIDED, 9, SEALED) + request(frames.LIST_NOTES, STRIDED),
    request(frames.LIST_NOTES, READ_ONLY)
    + request(frames.WATCH, READ_ONLY, 0, b"\xff" * 4)
    + request(frames.WATCH, STRIDED, 0, bytes(4)),
    request(frames.LIST_NOTES, READ_ONLY) + request(frames.FENCE, b"", 0),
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

    transports = None

    def __init__(self, folder):
        super().__init__(folder)
        self.engine = self.enter_context(ferry.Engine(transports=self.transports))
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
        self.tickets = {name: region.ticket for name, region in regions.items()}
        self.key = key_file.read()

    def feed(self, data):
        replies = self.send(data)
        self.engine.notifications()
        assert all(part.tobytes() == contents for part, contents in self.fixed)
        if replies[:2] != bytes(2):
            raise RefusedError

    def send(self, data):
        """Returns what the owner says after its handshake."""
        raise NotImplementedError

    def converse(self, client, keys, data):
        """Sends requests over tcp, with the tokens of this connection."""
        for name, ticket in self.tickets.items():
            data = data.replace(name, ticket._credential[:8] + keys.token(ticket._secret))
        sealed = keys.seal(self.tickets[STRIDED]._secret, handshake.REQUEST_BODY, b"hi")
        answer = drain(client, data.replace(SEALED, sealed))
        assert MARK in data or bytes([MARK] * 4) not in answer, "a guard's bytes were sent"
        return answer


class Handshakes(Owner):
    """The proof is signed where it holds `MAC`, so that damage gets past that check too."""

    seeds = tuple(
        handshake.hello(**fields, ends=ENDS) + handshake.proof(MAC) + conversation
        for conversation, fields in zip(
            CONVERSATIONS,
            [
                {"flags": handshake.HAS_KEY},
                {"owner": OWNER, "credential": handshake.TICKET, "id": REGION_ID},
                {"flags": handshake.HAS_KEY | handshake.DEMANDS_KEY, "security": handshake.NONE},
            ],
            strict=False,
        )
    )

    def send(self, data):
        hello, rest = data[: handshake.HELLO_BYTES], data[handshake.HELLO_BYTES :]
        ticket = self.tickets[READ_ONLY]
        secret = ticket._secret if REGION_ID in hello else bytes(16)
        with connected(split_address(self.engine.address)) as client:
            hello = hello.replace(OWNER, self.id).replace(REGION_ID, ticket._credential[:8])
            hello = hello.replace(ENDS, handshake.ends_of(client))
            challenge = b""
            if rest:
                with contextlib.suppress(ConnectionError):
                    client.sendall(hello)
                    challenge = handshake.receive(client, handshake.CHALLENGE_BYTES)
            if len(challenge) < handshake.CHALLENGE_BYTES:
                drain(client, hello)
                raise RefusedError
            keyed = handshake.terms_of(challenge) & handshake.KEYED
            keys = handshake.Keys(hello + challenge, secret, self.key if keyed else b"")
            if signed := rest.startswith(MAC):
                unsigned = bytes(32) + rest[32 : handshake.PROOF_BYTES]
                rest = keys.mac(b"client", unsigned) + rest[32:]
            answer = self.converse(client, keys, rest)
        welcomed = challenge[24:26] == answer[:2] == bytes(2)
        assert not welcomed or (signed and (keyed or any(secret))), "a stranger was let in"
        return answer[handshake.WELCOME_BYTES :] if welcomed else b""


class Requests(Owner):
    seeds = CONVERSATIONS

    def send(self, data):
        with connected(split_address(self.engine.address)) as client:
            return self.converse(client, handshake.greet(client, key=self.key), data)


RING, RING_HEADER = 512 * KiB, 4 * KiB
# Places in the rings' header.
OWNER_WROTE, CLIENT_WROTE, OWNER_READ, OWNER_SLEEPS, WANTED_PULL = 0, 192, 256, 320, 1088


def talk_on_rings(owner, data, segment=None):
    """Sends `data` as a local client that wants pull number 1, and returns the answer."""
    with socket.socket(socket.AF_UNIX) as client:
        client.connect("\0tensorferry-" + owner.hex())
        _, (memfd,), _, _ = socket.recv_fds(client, 1, 1)
        with open(memfd, "r+b") as file, mmap.mmap(file.fileno(), 0) as rings:
            if segment is not None:
                socket.send_fds(client, [b"."], [segment])
            rings[RING_HEADER + RING : RING_HEADER + RING + len(data)] = data
            struct.pack_into("<Q", rings, WANTED_PULL, 1)
            struct.pack_into("<Q", rings, CLIENT_WROTE, len(data))
            wait_for_the_owner(client, rings, len(data))
            (wrote,) = struct.unpack_from("<Q", rings, OWNER_WROTE)
            return rings[RING_HEADER : RING_HEADER + min(wrote, RING)]


def wait_for_the_owner(client, rings, sent):
    """Until it hangs up, has filled its ring, or has read all and then gone to sleep."""
    begin_close = select.poll()
    begin_close.register(client, select.POLLRDHUP)
    deadline = time.monotonic() + PATIENCE

    def wake_until(condition):
        rings[OWNER_SLEEPS] = 0
        with contextlib.suppress(ConnectionError):
            client.send(b".")
        while not (condition() or begin_close.poll(0) or position(OWNER_WROTE) == RING):
            assert time.monotonic() < deadline, "the owner hangs"
            time.sleep(0.0001)

    def position(at):
        return struct.unpack_from("<Q", rings, at)[0]

    wake_until(lambda: position(OWNER_READ) == sent)
    wake_until(lambda: rings[OWNER_SLEEPS])


def mapped(*runs):
    """Runs of segment 7, which its process has at address 0."""
    return frames.memory(frames.MAPPED, words(7, 0), *(frames.span(*run) for run in runs))


class LocalRequests(Owner):
    """A trusted client, on the rings. It has passed one segment, and wants pull number 1."""

    # After the handshake and the reply to the look-up.
    FIRST_REPLY_AT = handshake.CHALLENGE_BYTES + handshake.WELCOME_BYTES + 16 + 40

    seeds = (
        *CONVERSATIONS,
        request(frames.PULL, WRITABLE, 1, words(2, 0, 10, 90, 20) + mapped((100, 25), (0, 5))),
        request(frames.PULL, STRIDED, 1, words(1, 5, 500) + mapped((1, 500)), flags=1),
        request(frames.LIST_NOTES, WRITABLE)
        + request(
            frames.PULL,
            STRIDED,
            1,
            words(1, 0, 8) + frames.memory(frames.CMA, b"", frames.span(8, 8)),
        ),
        request(frames.OPEN, WRITABLE, 0b11, flags=2),
        request(frames.LEASE, READ_ONLY, 1) + request(frames.LEASE, READ_ONLY, 0),
    )

    def __init__(self, folder):
        super().__init__(folder)
        self.segment = os.memfd_create("fuzz", os.MFD_ALLOW_SEALING)
        self.callback(os.close, self.segment)
        os.write(self.segment, bytes(4 * KiB) + words(7))
        fcntl.fcntl(self.segment, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)

    def send(self, data):
        for name, ticket in self.tickets.items():
            data = data.replace(name, ticket._credential)
        greeting = handshake.hello(self.id, flags=handshake.SAME_USER) + handshake.proof()
        data = greeting + request(frames.LOOK_UP, b"", flags=4) + data
        return talk_on_rings(self.id, data, self.segment)[self.FIRST_REPLY_AT :]
