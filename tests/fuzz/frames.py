"""The frames of docs/internals/protocol.md, packed by hand."""

import struct

OPEN, LOOK_UP, READ, WRITE, PULL, NOTIFY, WATCH, LEAVE_NOTE, LIST_NOTES, LEASE, FENCE = range(11)
MAPPED, CMA = range(2)
# No frame: it parts an input where the engine should be heard before more is sent.
TURN = b"<TURN>"
# Stands in an input for the right MAC.
MAC = b"M" * 32
NEVER = 2**64 - 1


def words(*numbers):
    return struct.pack(f"<{len(numbers)}Q", *numbers)


def counted(items):
    return words(len(items)) + items


def request(op, key, argument=0, body=b"", flags=0, expires=NEVER):
    return struct.pack("<HHI24sQQ", op, flags, len(body), key, argument, expires) + body


def reply(body=b"", code=0):
    return struct.pack("<HHIQ", code, 0, len(body), 0) + body


def fragment(payload):
    """An empty one cuts its payload short."""
    return struct.pack("<I", len(payload)) + payload


def listing(nbytes, description, memory=b""):
    head = struct.pack("<QBIQ", nbytes, 1, 0, 0) + counted(description)
    return head + words(1, 8, 8) + counted(b"int8") + b"\0\1\0" + counted(b"why not") + memory


def memory(backend, descriptor, *spans):
    return bytes([backend]) + counted(descriptor) + counted(b"") + b"".join(spans)


def span(address, run, axes=()):
    head = struct.pack("<QQii", address, run, 1, 0)
    return head + words(len(axes), *(number for axis in axes for number in axis))
