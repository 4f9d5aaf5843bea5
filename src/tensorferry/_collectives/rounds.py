"""The headers by which ranks compare their calls, and what a rank does when its call fails.

The rounds of messages themselves are in native/collectives/rounds.hpp.
"""

import contextlib
import functools
import hashlib
from typing import NoReturn

from tensorferry._buffers.spec import private_bytes
from tensorferry._collectives.mesh import OPENING, Mesh
from tensorferry._engine.stats import code_of
from tensorferry._errors import FerryError
from tensorferry._native import COLLECTIVE_HEADER_BYTES as _HEADER_BYTES

NOTHING = memoryview(b"")


@functools.lru_cache(maxsize=1024)
def header_for(verb: str, *details: object) -> bytes:
    """What must be equal on all ranks, as text for the error if it is not."""
    text = f"{verb}({', '.join(map(str, details))})".encode(errors="replace")
    if len(text) > _HEADER_BYTES:
        text = text[: _HEADER_BYTES - 36] + b"... " + hashlib.sha256(text).hexdigest()[:32].encode()
    return text.ljust(_HEADER_BYTES)


def fail(mesh: Mesh, verb: str, error: BaseException) -> NoReturn:
    """Count a call that has failed, see to it that no other rank waits for it, and raise."""
    rounds, culprit = mesh.rounds, mesh.rounds.culprit
    if culprit is not None and isinstance(error, FerryError):
        error = mesh.blame(culprit, verb, error)
        error.__suppress_context__ = True
    rounds.count(mesh.series_of(verb), code_of(error))
    if not rounds.opened:
        _refuse(mesh, header_for(verb, f"which raised {type(error).__name__}: {error}"))
    elif not rounds.in_step:
        mesh.give_up(error)
    try:
        raise error
    finally:
        del error  # A cycle through this frame would keep the call's tensors held.


def _refuse(mesh: Mesh, header: bytes) -> None:
    """Take part in the opening without waiting: the others raise, and all stay in step."""
    for channel in mesh.channels.values():
        with contextlib.suppress(FerryError):
            channel.start_send(header, OPENING)
            channel.start_recv(private_bytes(_HEADER_BYTES + mesh.rounds.inline_bytes), OPENING)
