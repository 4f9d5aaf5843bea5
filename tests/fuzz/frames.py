"""The frames of docs/internals/protocol.md, packed by hand."""

import struct

OPEN, LOOK_UP, READ, WRITE, PULL, NOTIFY, CHECK, HOLD, RELEASE = range(9)
MAPPED, CMA = range(2)
PREAMBLE = b"TFRY" + struct.pack("<I", 2)
# From the owner: the preamble and the challenge, then the welcome.
CHALLENGE_BYTES, WELCOME_BYTES = 32, 88
CAPABILITIES = struct.pack("<I28x", 0b11111)
# No frame: it parts an input where the engine should be heard before more is sent.
TURN = b"<TURN>"


def words(*numbers):
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def counted(items):
    return words(len(items)) + items


def greeting(owner, purpose=0):
    """All that a client without a key says in a handshake."""
    hello = struct.pack("<16s16sQQIHH", owner, b"", 1, 1, purpose, 0, 0)
    return PREAMBLE + hello + struct.pack("<32s288s", b"", b"127.0.0.1:1") + CAPABILITIES


def welcome(owner):
    return struct.pack("<8x16s32s32x", owner, CAPABILITIES)


def request(op, key, argument=0, body=b"", flags=0):
    return struct.pack("<HHI24sQ", op, flags, len(body), key, argument) + body


def reply(body=b"", code=0):
    return struct.pack("<HHIQ", code, 0, len(body), 0) + body


def fragment(payload):
    """An empty one cuts its payload short."""
    return struct.pack("<I", len(payload)) + payload


def key_of(ticket):
    return words(ticket._region) + ticket._secret


def listing(nbytes, description, memory=b""):
    head = struct.pack("<QBIQ", nbytes, 1, 0, 0) + counted(description)
    return head + words(1, 8, 8) + counted(b"int8") + b"\0\1\0" + counted(b"why not") + memory


def memory(backend, descriptor, *spans):
    return bytes([backend]) + counted(descriptor) + counted(b"") + b"".join(spans)


def span(address, run, axes=()):
    head = struct.pack("<QQii", address, run, 1, 0)
    return head + words(len(axes), *(number for axis in axes for number in axis))
