"""Procedures of several native steps, written once for threads and for event loops."""

from collections.abc import Generator
from typing import Final, TypeAlias, TypeVar

from tensorferry import _native

T = TypeVar("T")

Steps: TypeAlias = Generator[_native.Pending, None, T]
"""Yields what to wait for. If that fails or the wait is cancelled, the yield raises."""

# How a native verb returns: with a `PendingMessageOp`; with the size, after waiting; or with the
# size if it could end at once, and otherwise with a `PendingMessageOp`.
START: Final = 0
BLOCK: Final = 1
AWAIT: Final = 2

# What a receive does with a message that does not fit: leave it; consume it if it is too long,
# whatever its type; or consume it unless it has the buffer's size and type.
FILL: Final = 0
FILL_OR_DROP: Final = 1
EXACT_OR_DROP: Final = 2


def run_blocking(steps: Steps[T]) -> T:
    try:
        pending = next(steps)
        while True:
            try:
                pending.wait(None)
            except BaseException as error:
                pending = steps.throw(error)
            else:
                pending = next(steps)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


async def run_async(steps: Steps[T]) -> T:
    try:
        pending = next(steps)
        while True:
            try:
                await outcome_of(pending)
            except BaseException as error:
                pending = steps.throw(error)
            else:
                pending = next(steps)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]


async def outcome_of(pending: _native.Pending) -> None:
    """Raise if it fails. Other tasks get a turn even if it is done already."""
    # Importing asyncio takes a while, and a caller of this has done so.
    if pending.done():
        import asyncio

        await asyncio.sleep(0)
    else:
        from tensorferry._engine.awaiting import ended

        await ended(pending)
    pending.wait(None)
