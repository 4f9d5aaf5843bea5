"""The drop-in for ``ray_ascend``: Ray's "YR" and "HCCL" tensor transports, and HCCL collectives."""

from collections.abc import Iterable

from tensorferry._buffers.dtypes import optional_module
from tensorferry._errors import UnavailableError
from tensorferry.integrations.ray._versions import require_ray

__all__ = [
    "register_hccl_collective_backend",
    "register_hccl_tensor_transport",
    "register_yr_tensor_transport",
]

# The release whose API this is.
__version__ = "0.1.1"

_DEVICES = ("npu", "cpu")


def register_yr_tensor_transport(devices: Iterable[str] | None = _DEVICES) -> None:
    """Register "YR" in this process, and start the cluster's node workers unless they run.

    Call it in the driver, whose ``YR_DS_*`` variables count, and in each actor's ``__init__``.

    Raises:
        ValueError: ``devices`` is not a list of "npu", "cpu" or both.
        ImportError: Ray or torch is missing or too old.
        RuntimeError: A variable has to change, which the message names.
    """
    kinds = [] if devices is None else [str(kind).lower() for kind in devices]
    if not kinds or not set(kinds) <= set(_DEVICES):
        raise ValueError(
            f'devices is {devices!r}. Specify a list of device types, e.g., ["npu", "cpu"]'
        )
    try:
        require_ray("YR tensor transport", "2.55")
        from tensorferry.integrations.ray._yr import control, transport
    except UnavailableError as error:
        raise ImportError(str(error)) from None
    except ImportError as error:
        raise ImportError(
            "YR tensor transport requires the [yr] extra dependency. "
            f'Install with: pip install "tensorferry[yr]" ({error})'
        ) from error
    if "npu" in kinds:
        optional_module("torch_npu")  # Programs use the device without importing this.
    control.start()
    transport.YrTransport.register(kinds)


def register_hccl_collective_backend() -> None:
    """Make ``backend="HCCL"`` known to ``ray.util.collective`` in this process.

    Raises:
        RuntimeError: Ray is older than 2.56.
    """
    try:
        require_ray("HCCL", "2.56")
    except UnavailableError as error:
        raise RuntimeError(str(error)) from None
    from tensorferry.integrations.ray._collective import register_collective_backend

    register_collective_backend("HCCL")


def register_hccl_tensor_transport() -> None:
    """Register the HCCL backend, and ``tensor_transport="HCCL"``, which needs no group.

    Raises:
        RuntimeError: Ray is older than 2.56.
    """
    register_hccl_collective_backend()
    from tensorferry.integrations.ray._transport import HcclTransport

    HcclTransport.register(_DEVICES)
