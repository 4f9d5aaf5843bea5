"""The functions of the ``ucxx`` module."""

import asyncio
import gc
import operator
import os
import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from tensorferry._errors import FerryError
from tensorferry.compat.ucxx._backend import Connection
from tensorferry.compat.ucxx._context import Context
from tensorferry.compat.ucxx._endpoint import Endpoint, memory_of
from tensorferry.compat.ucxx._errors import CONNECTING, translated
from tensorferry.compat.ucxx._listener import Listener
from tensorferry.compat.ucxx.exceptions import UCXError
from tensorferry.compat.ucxx.libucxx import UCXAddress

_DEFAULT_CONFIG = dict.fromkeys(
    ("TLS", "NET_DEVICES", "SHM_DEVICES", "ACC_DEVICES", "SELF_DEVICES"), "all"
)

_ctx: Context | None = None
_starting = threading.Lock()


def _unlock_in_fork() -> None:
    """The thread that held the lock is not there to release it."""
    global _starting
    _starting = threading.Lock()


os.register_at_fork(after_in_child=_unlock_in_fork)


def _started() -> Context | None:
    """A forked child starts anew."""
    return _ctx if _ctx is not None and _ctx.pid == os.getpid() else None


def _get_ctx() -> Context:
    global _ctx
    if context := _started():
        return context
    with _starting:
        _ctx = _started() or Context()
        return _ctx


def init(
    options: Mapping[str, str] | None = None,
    env_takes_precedence: bool = False,
    progress_mode: str | None = None,
    enable_delayed_submission: bool | None = None,
    enable_python_future: bool | None = None,
    connect_timeout: float | None = None,
) -> None:
    """Start now rather than on first use. Progress needs no tuning, so its options do nothing."""
    global _ctx
    chosen = dict(options or {})
    if env_takes_precedence:
        chosen = {name: os.environ.get(f"UCX_{name}", value) for name, value in chosen.items()}
    with _starting:
        if _started():
            raise RuntimeError("UCX is already initiated: call reset() before init()")
        _ctx = Context(chosen, progress_mode, connect_timeout)


def reset() -> None:
    """Stop, so that the next call starts anew."""
    global _ctx
    context, _ctx = _started(), None
    if context is None:
        return
    if context.users:
        gc.collect()
    if users := list(context.users):
        raise UCXError(
            f"Trying to reset UCX but not all Endpoints and/or Listeners are closed(): {users}"
        )
    context.backend.close()


def create_listener(
    callback_func: Callable[[Endpoint], object],
    port: int | None = None,
    endpoint_error_handling: bool = True,
    connect_timeout: float = 5.0,
) -> Listener:
    """Call the function or coroutine function with an endpoint for each peer that connects."""
    return Listener(callback_func, operator.index(port or 0), connect_timeout, _get_ctx())


async def create_endpoint(
    ip_address: str, port: int, endpoint_error_handling: bool = True, connect_timeout: float = 5.0
) -> Endpoint:
    context = _get_ctx()
    connecting = context.backend.connect(ip_address, operator.index(port), connect_timeout)
    return await _endpoint(connecting, context)


async def create_endpoint_from_worker_address(
    address: UCXAddress, endpoint_error_handling: bool = True
) -> Endpoint:
    context = _get_ctx()
    target = bytes(memoryview(address))
    return await _endpoint(
        context.backend.connect_to_worker(target, context.connect_timeout), context
    )


async def _endpoint(connecting: Awaitable[Connection], context: Context) -> Endpoint:
    try:
        return Endpoint(await connecting, context)
    except FerryError as error:
        raise translated(error, CONNECTING) from error


def get_worker_address() -> UCXAddress:
    try:
        return UCXAddress(_get_ctx().backend.worker_address())
    except FerryError as error:
        raise translated(error) from error


def get_ucx_address_from_buffer(buffer: Any) -> UCXAddress:
    return UCXAddress.create_from_buffer(buffer)


async def recv(buffer: Any, tag: Any) -> None:
    """Receive what any peer has sent to this process with ``force_tag=True``."""
    try:
        await _get_ctx().backend.recv(memory_of(buffer), operator.index(tag))
    except FerryError as error:
        raise translated(error) from error


def progress() -> bool:
    """Native threads make all progress, so there is none to report."""
    _get_ctx()
    return False


def continuous_ucx_progress(event_loop: asyncio.AbstractEventLoop | None = None) -> None:
    """Every event loop is woken by itself, so this only starts the library."""
    _get_ctx()


def stop_notifier_thread() -> None:
    """There is no such thread."""


def get_config() -> dict[str, str]:
    """The ``UCX_`` variables, and over them the options given to ``init``."""
    variables = {
        name.removeprefix("UCX_"): value
        for name, value in os.environ.items()
        if name.startswith("UCX_")
    }
    context = _started()
    return _DEFAULT_CONFIG | variables | (context.options if context else {})


def get_ucx_version() -> tuple[int, int, int]:
    return _get_ctx().backend.ucx_version()


def get_active_transports() -> set[str]:
    return _get_ctx().backend.transports()


def get_ucp_context_info() -> str:
    return (
        f"# UCP context of tensorferry\n# transports: {' '.join(sorted(get_active_transports()))}\n"
    )


def get_ucp_worker_info() -> str:
    return f"# UCP worker of tensorferry\n# endpoints and listeners: {len(_get_ctx().users)}\n"


def get_ucp_worker() -> int:
    """A number that tells one start from another. It is no pointer."""
    return id(_get_ctx())


get_ucxx_worker = get_ucp_worker
