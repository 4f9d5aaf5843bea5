"""The part of ``doctor`` that tries each kind of accelerator."""

import contextlib
from collections.abc import Iterator

import numpy as np

import tensorferry as ferry
from tensorferry import _native
from tensorferry._buffers import copy, devices
from tensorferry.cli._child import in_child

_WORDS = 1 << 19
_RECORD = "this back end has run only against a test double, never on real hardware"


def report() -> Iterator[str]:
    for name in devices.KINDS:
        yield f"{name:<7} {_state(name)}"
        yield f"{'':7} {_RECORD}"


def _state(name: str) -> str:
    if not devices.is_real(name):
        return "emulated in host memory"
    try:
        count = _native.device_count(devices.KINDS[name])
        with in_child(_own, name) as ticket, ferry.Engine(timeout=10) as engine:
            remote = engine.open(ticket)
            if not np.array_equal(remote.read().to_numpy(), np.arange(_WORDS)):
                return "unavailable: it delivered wrong bytes"
            why = f" ({remote.passed_over['mapped']})" if remote.transport != "mapped" else ""
            return f"{count} devices; reads between processes work, by {remote.transport}{why}"
    except ferry.FerryError as error:
        return f"unavailable: {error}"


@contextlib.contextmanager
def _own(name: str) -> Iterator[ferry.Ticket]:
    with ferry.Engine() as engine:
        words = engine.empty(_WORDS, np.int64, device=name)
        copy(words, np.arange(_WORDS))
        yield engine.register(words).ticket
