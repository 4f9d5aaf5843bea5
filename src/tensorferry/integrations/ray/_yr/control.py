"""Starting, finding and stopping the cluster's coordinator."""

import contextlib
import time
import warnings
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from tensorferry._errors import TransferTimeoutError, UnavailableError
from tensorferry.integrations.ray._yr.coordinator import NAMESPACE, Coordinator
from tensorferry.integrations.ray._yr.settings import Settings, logger

_NAME = "YRBackendCoordinator"
_HEAD = "node:__internal_head__"
# Ray can take over a minute to start an actor on a busy node.
_ANSWER_SECONDS = 180.0
_STOP_SECONDS = 10.0
# Every process that uses the transport has one call waiting in the coordinator.
_MAX_CALLS = 1_000_000


def answer_to(call: Any) -> Any:
    """Like ``ray.get``, which would start a new Ray if this one had been shut down meanwhile."""
    future = call.future()
    try:
        return future.result(_ANSWER_SECONDS)
    except RayTaskError as error:
        raise error.cause from None
    except TimeoutError:
        raise TransferTimeoutError(f"a YR actor gave no answer in {_ANSWER_SECONDS:g} s") from None


def find() -> Any | None:
    try:
        return ray.get_actor(_NAME, NAMESPACE)
    except ValueError:
        return None


def start() -> None:
    """Start the workers unless they run, and return once this node's serves."""
    settings = Settings.from_environment()
    logger.setLevel(settings.logging_level)
    coordinator = (
        ray.remote(Coordinator)
        .options(
            name=_NAME,
            namespace=NAMESPACE,
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            scheduling_strategy="DEFAULT",  # Outside the caller's placement group.
            resources={_HEAD: 0.001},  # The one node that a cluster never scales away.
            max_concurrency=_MAX_CALLS,
        )
        .remote(settings)
    )
    try:
        backend = answer_to(coordinator.start.remote())
    except UnavailableError:
        _stop(coordinator)  # So that the next call can try with other settings.
        raise
    if conflicts := settings.conflicts_with(backend.settings):
        message = (
            f"the cluster's YR workers already run with another {' and '.join(conflicts)}: "
            "unset it, or call cleanup_yr_resources() first"
        )
        # An actor has its node's environment, which the driver's rightly overrules.
        if ray.get_runtime_context().get_actor_id() is None:
            raise UnavailableError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    answer_to(coordinator.ensure_worker.remote(ray.util.get_node_ip_address()))


def stop() -> None:
    if ray.is_initialized() and (coordinator := find()):
        _stop(coordinator)


def _stop(coordinator: Any) -> None:
    with contextlib.suppress(RayError):
        ray.get(coordinator.stop.remote(), timeout=_STOP_SECONDS)
    ray.kill(coordinator)
    deadline = time.monotonic() + _STOP_SECONDS
    while find() == coordinator and time.monotonic() < deadline:
        time.sleep(0.01)
