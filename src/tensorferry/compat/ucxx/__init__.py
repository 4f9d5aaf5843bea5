"""The ``ucxx`` drop-in: its asyncio API, on channels or on the original's protocol."""

from tensorferry.compat._interfaces import get_address
from tensorferry.compat.ucxx import exceptions, libucxx, testing, types, utils
from tensorferry.compat.ucxx.core import (
    continuous_ucx_progress,
    create_endpoint,
    create_endpoint_from_worker_address,
    create_listener,
    get_active_transports,
    get_config,
    get_ucp_context_info,
    get_ucp_worker,
    get_ucp_worker_info,
    get_ucx_address_from_buffer,
    get_ucx_version,
    get_ucxx_worker,
    get_worker_address,
    init,
    progress,
    recv,
    reset,
    stop_notifier_thread,
)
from tensorferry.compat.ucxx.utils import get_ucxpy_logger

# Those of the release that it stands in for.
__version__ = "0.52.00"
__git_commit__ = ""
__ucx_version__ = "1.21.0"

__all__ = [
    "continuous_ucx_progress",
    "create_endpoint",
    "create_endpoint_from_worker_address",
    "create_listener",
    "exceptions",
    "get_active_transports",
    "get_address",
    "get_config",
    "get_ucp_context_info",
    "get_ucp_worker",
    "get_ucp_worker_info",
    "get_ucx_address_from_buffer",
    "get_ucx_version",
    "get_ucxpy_logger",
    "get_ucxx_worker",
    "get_worker_address",
    "init",
    "libucxx",
    "progress",
    "recv",
    "reset",
    "stop_notifier_thread",
    "testing",
    "types",
    "utils",
]
