"""tensorferry under Ray: "FERRY" as a tensor transport and as a collective backend."""

import operator
from typing import Any

from tensorferry._errors import InvalidArgumentError
from tensorferry.integrations.ray import _internals
from tensorferry.integrations.ray._slabs import LIMITS
from tensorferry.integrations.ray._versions import require_ray

__all__ = ["register", "stats"]


def register(*, pool_bytes: int | None = None, pool_seconds: float | None = None) -> None:
    """Make the transport and the backend "FERRY" known in this process. Repeats are harmless.

    Call it in the driver before defining the actor classes, and in each actor's ``__init__``.

    Args:
        pool_bytes: The most shared memory that this process keeps from released objects for new
            ones. At first it is 2 GiB.
        pool_seconds: How long that memory may go unused before it is given back. At first, 30.
    """
    require_ray('The transport "FERRY"', "2.56")
    # Imported here, because the node workers load this package and have no use for torch.
    from tensorferry.integrations.ray._collective import register_collective_backend
    from tensorferry.integrations.ray._transport import Transport

    nbytes = LIMITS.nbytes if pool_bytes is None else operator.index(pool_bytes)
    seconds = LIMITS.seconds if pool_seconds is None else pool_seconds
    if not (nbytes >= 0 and seconds >= 0):
        raise InvalidArgumentError(
            f"pool_bytes and pool_seconds must be 0 or more, not {nbytes} and {seconds}"
        )
    LIMITS.nbytes, LIMITS.seconds = nbytes, seconds
    Transport.register(["cpu", "cuda", "npu"])
    register_collective_backend("FERRY")


def stats(transport: str = "FERRY") -> dict[str, Any]:
    """What this process offers and keeps under a registered transport, and how it has received.

    The keys are "objects", "pool_bytes", "received" (a count for each route) and "why_not_shared".
    """
    from tensorferry.integrations.ray._transport import Transport

    manager = _internals.transport_manager(transport.upper())
    if not isinstance(manager, Transport):
        raise InvalidArgumentError(f"{transport} is not one of tensorferry's transports")
    return manager.state.current().stats()
