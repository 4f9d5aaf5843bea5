"""Notifications as NIXL and Mooncake have them: named, of any size, and queued without limit."""

import contextlib
import math
import secrets
import struct
import threading
import time

import tensorferry as ferry
from tensorferry._engine.address_space import MAX_NOTIFICATION_BYTES

# The id of a notification, the number of this piece, the count of pieces and the name's length.
_HEADER = struct.Struct("<8sIIH")
_MAX_NAME_BYTES = 4096
_COLLECT_SECONDS = 0.02


def messages_for(name: str, payload: bytes) -> list[bytes]:
    """Cut it into notifications of the engine, which may be sent in any order."""
    label = name.encode()
    if len(label) > _MAX_NAME_BYTES:
        raise ferry.InvalidArgumentError(f"a name has at most {_MAX_NAME_BYTES} bytes")
    step = MAX_NOTIFICATION_BYTES - _HEADER.size - len(label)
    starts = range(0, len(payload) or 1, step)
    identity = secrets.token_bytes(8) if len(starts) > 1 else b""
    return [
        _HEADER.pack(identity, index, len(starts), len(label)) + label + payload[at : at + step]
        for index, at in enumerate(starts)
    ]


class Inbox:
    """A thread empties the engine's bounded queue, so that no sender fails for want of a reader."""

    def __init__(self, engine: ferry.Engine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._whole: list[tuple[str, bytes]] = []
        self._pieces: dict[bytes, dict[int, bytes]] = {}
        threading.Thread(target=self._serve, name="ferry-inbox", daemon=True).start()

    def take(self) -> list[tuple[str, bytes]]:
        """The name and payload of each that has arrived, oldest first."""
        self._engine._require_open()  # First, since a fork may leave the lock held.
        with self._lock:
            self._collect()
            taken, self._whole = self._whole, []
        return taken

    def _serve(self) -> None:
        with contextlib.suppress(ferry.FerryError):
            while True:
                self._engine._native.arrival().ends_within(math.inf)
                # Most programs take their own, and should not share the GIL with this thread.
                time.sleep(_COLLECT_SECONDS)
                with self._lock:
                    self._collect()

    def _collect(self) -> None:
        for notification in self._engine.notifications():
            message = notification.payload
            if len(message) < _HEADER.size:
                continue  # It is not from a drop-in.
            identity, index, count, length = _HEADER.unpack_from(message)
            name, payload = message[_HEADER.size :][:length], message[_HEADER.size + length :]
            if count > 1:
                pieces = self._pieces.setdefault(identity, {})
                pieces[index] = payload
                if len(pieces) < count:
                    continue
                payload = b"".join(piece for _, piece in sorted(self._pieces.pop(identity).items()))
            self._whole.append((name.decode(errors="replace"), payload))
