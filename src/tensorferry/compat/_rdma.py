"""RDMA for the drop-ins whose originals would use it."""

import os

from tensorferry._engine import settings


def transports_with_rdma() -> tuple[str, ...] | None:
    """The default transports and "rdma". None where the user has chosen the transports."""
    if os.environ.get("TENSORFERRY_TRANSPORTS", "").strip():
        return None
    return (*settings.choose_transports(None), "rdma")
