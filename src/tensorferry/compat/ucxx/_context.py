"""The state that ``init`` makes and ``reset`` ends."""

import asyncio
import os
import warnings
import weakref
from typing import Any

from tensorferry._engine.settings import choose_key, choose_security
from tensorferry._errors import FerryError, InvalidArgumentError
from tensorferry._messaging.manager import MAX_MESSAGE_BYTES
from tensorferry._ucxx_wire import Node
from tensorferry.compat.ucxx._backend import Backend
from tensorferry.compat.ucxx._channels import ChannelBackend
from tensorferry.compat.ucxx._errors import STARTING, translated

_PROGRESS_MODES = ("thread", "thread-polling", "polling", "blocking")
_CONNECT_TIMEOUT = 5.0


def _make_backend(options: dict[str, str]) -> Backend:
    limit = os.environ.get("TENSORFERRY_UCXX_MAX_MESSAGE_BYTES") or str(MAX_MESSAGE_BYTES)
    if not limit.isdecimal() or len(limit) > 18:
        raise InvalidArgumentError(
            f"TENSORFERRY_UCXX_MAX_MESSAGE_BYTES is a number of bytes of up to 18 digits, "
            f"not {limit!r}"
        )
    wire = os.environ.get("TENSORFERRY_UCXX_WIRE") or "0"
    if wire not in ("0", "1"):
        raise InvalidArgumentError(f"TENSORFERRY_UCXX_WIRE is 1 or 0, not {wire!r}")
    if wire == "0":
        return ChannelBackend(int(limit))
    if choose_key(None) is not None:
        raise InvalidArgumentError(
            "ucxx's own protocol has no key, so TENSORFERRY_KEY would guard nothing: "
            "unset it or TENSORFERRY_UCXX_WIRE"
        )
    if os.environ.get("TENSORFERRY_SECURITY") and choose_security(None).name != "none":
        raise InvalidArgumentError(
            "ucxx's own protocol cannot give what TENSORFERRY_SECURITY asks for: "
            "set it to none, or unset TENSORFERRY_UCXX_WIRE"
        )
    return Node(options, int(limit))


class Context:
    def __init__(
        self,
        options: dict[str, str] | None = None,
        progress_mode: str | None = None,
        connect_timeout: float | None = None,
    ) -> None:
        self.progress_mode = progress_mode or os.environ.get("UCXPY_PROGRESS_MODE", "thread")
        if self.progress_mode not in _PROGRESS_MODES:
            raise ValueError(
                f"Unknown progress mode {self.progress_mode!r}: "
                f"the modes are {', '.join(_PROGRESS_MODES)}"
            )
        self.options = options or {}
        self.connect_timeout = _CONNECT_TIMEOUT if connect_timeout is None else connect_timeout
        self.pid = os.getpid()
        # The endpoints and listeners that their user has yet to close.
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        try:
            self.backend = _make_backend(self.options)
        except FerryError as error:
            raise translated(error, STARTING) from error

    # Dask starts and stops the original's progress through these. Native threads make all of ours,
    # and wake each event loop by themselves.
    def start_notifier_thread(self) -> None: ...

    def stop_notifier_thread(self) -> None: ...

    def continuous_ucx_progress(self, event_loop: object = None) -> None: ...

    def clear_progress_tasks(self) -> None: ...


def current_loop() -> asyncio.AbstractEventLoop:
    """The running loop, or else the one that this thread is set to run."""
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return asyncio.get_event_loop()
    except RuntimeError:
        loop = asyncio.new_event_loop()
        asyncio.set_event_loop(loop)
        return loop
