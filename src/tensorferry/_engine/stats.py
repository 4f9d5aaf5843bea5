"""The native counters, as plain data."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tensorferry import _errors, _native
from tensorferry._engine.transports import TRANSPORTS

_BOUNDS = [4**i / 1e6 for i in range(_native.LATENCY_BUCKETS - 1)] + [math.inf]
# The first that an error is an instance of names its kind.
_KINDS = {
    _errors.PeerClosedError: "peer_closed",
    _errors.PeerLostError: "peer_lost",
    _errors.TransferTimeoutError: "timeout",
    _errors.TransferCancelledError: "cancelled",
    _errors.StaleTicketError: "stale",
    _errors.AccessDeniedError: "denied",
    _errors.OutOfRangeError: "out_of_range",
    _errors.UnavailableError: "unavailable",
    _errors.InvalidArgumentError: "invalid",
    _errors.ClosedError: "closed",
    _errors.OutOfMemoryError: "out_of_memory",
    _errors.FileError: "file",
    _errors.FerryError: "other",
}
_KIND_BY_CODE = [
    next(kind for base, kind in _KINDS.items() if issubclass(each, base))
    for each in _errors.ERROR_TYPES
]


def operation_stats(*, by_peer: bool = True) -> list[dict[str, Any]]:
    """The ``operations`` of ``Engine.stats()``, summed over all that this process has done.

    It includes closed engines, groups of ranks, ``load`` and ``save``.
    Without ``by_peer``, the rows of all peers are summed.
    """
    rows: dict[tuple[str, ...], list[int]] = {}
    for (operation, transport, peer), values in _native.all_metric_rows():
        labels = operation, transport, peer if by_peer else ""
        earlier = rows.get(labels, [0] * len(values))
        rows[labels] = [one + other for one, other in zip(earlier, values, strict=True)]
    return _operations(rows.items())


def engine_stats(engine: _native.Engine) -> dict[str, Any]:
    stats = engine.stats()
    operations = _operations(engine.metrics.rows())
    totals = {
        name: dict.fromkeys(["reads", "writes", "bytes_read", "bytes_written"], 0)
        for name in TRANSPORTS
    }
    failed = 0
    for row in operations:
        if row["transport"] not in totals:
            continue
        if keys := {"read": ("reads", "bytes_read"), "write": ("writes", "bytes_written")}.get(
            row["operation"]
        ):
            totals[row["transport"]][keys[0]] += row["count"]
            totals[row["transport"]][keys[1]] += row["bytes"]
        if keys or row["operation"] == "notify":
            failed += sum(row["errors"].values())
    return stats | {"failed_transfers": failed, "transports": totals, "operations": operations}


def code_of(error: BaseException) -> int:
    """The native code under which an exception is counted. Any foreign one counts as cancelled."""
    known = _errors.ERROR_TYPES[1:]
    kind = next(
        (each for each in type(error).__mro__ if each in known), _errors.TransferCancelledError
    )
    return _errors.ERROR_TYPES.index(kind)


def _operations(rows: Iterable[tuple[Sequence[str], Sequence[int]]]) -> list[dict[str, Any]]:
    operations = []
    for (operation, transport, peer), (count, nbytes, nanoseconds, *rest) in rows:
        errors: Counter[str] = Counter()
        for kind, failures in zip(_KIND_BY_CODE, rest[len(_BOUNDS) :], strict=True):
            errors[kind] += failures
        buckets = dict(zip(_BOUNDS, itertools.accumulate(rest), strict=False))
        operations.append(
            {
                "operation": operation,
                "transport": transport,
                "peer": peer,
                "count": count,
                "bytes": nbytes,
                "errors": dict(+errors),
                "latency": {
                    "count": buckets[math.inf],
                    "sum": nanoseconds / 1e9,
                    "buckets": buckets,
                },
            }
        )
    return operations
