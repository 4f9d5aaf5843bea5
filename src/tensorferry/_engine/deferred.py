"""A call of a remote's verb that another thread makes later."""

from typing import Any

from tensorferry import _native
from tensorferry._buffers import mark_stream


def operation_of(verb: str, arguments: tuple[Any, ...]) -> str:
    return verb if verb == "notify" else "write" if arguments[0] else "read"


class DeferredCall:
    """It has its own copy of what the caller may change, and follows the caller's streams.

    ``arguments`` are those of a verb of ``_native.Remote``, up to the notification.
    """

    def __init__(self, verb: str, arguments: tuple[Any, ...], timeout: float) -> None:
        self.operation, self.timeout = operation_of(verb, arguments), timeout
        self.notifies = arguments[-1] is not None
        self.nbytes = 0
        self._verb = verb
        self._marks: list[_native.Pending] = []
        payload = bytes(arguments[-1]) if self.notifies else None
        if verb == "notify":
            self._arguments: tuple[Any, ...] = (payload,)
            return
        writes, buffers, *places, _ = arguments
        if not isinstance(buffers, _native.HeldBoxes):
            listed = buffers if isinstance(buffers, list | tuple) else [buffers]
            buffers = [mark_stream(each, self._marks, timeout) for each in listed]
            self.nbytes = sum(view.spec.nbytes for view in buffers)
        if verb == "move_blocks":
            offsets, _, lengths = places = [column.copy() for column in places]
            self.nbytes = int(lengths.sum()) * (len(offsets) if len(lengths) == 1 else 1)
        self._arguments = (writes, buffers, *places, payload)

    def wait_for_streams(self) -> None:
        for mark in self._marks:
            mark.wait(None)

    def start(self, remote: _native.Remote, keeper: object) -> _native.Pending:
        pending: _native.Pending = getattr(remote, self._verb)(
            *self._arguments, self.timeout, keeper
        )
        return pending
