"""Moves tensors between processes and hosts, fast, and without hangs or wrong bytes."""

from tensorferry._api import Engine
from tensorferry._buffers import Buffer, DeviceArray
from tensorferry._engine.address_space import AddressSpace
from tensorferry._engine.engine import Notification
from tensorferry._engine.region import Region
from tensorferry._engine.remote import Remote
from tensorferry._engine.stats import operation_stats
from tensorferry._engine.ticket import Ticket
from tensorferry._engine.transfer import Transfer
from tensorferry._errors import (
    AccessDeniedError,
    CheckpointError,
    ClosedError,
    FerryError,
    FileError,
    InvalidArgumentError,
    InvalidTicketError,
    OutOfRangeError,
    PeerClosedError,
    PeerLostError,
    StaleTicketError,
    TransferCancelledError,
    TransferTimeoutError,
    UnavailableError,
    VersionDroppedError,
)
from tensorferry._messaging.base import PendingMessage
from tensorferry._messaging.blocking import BlockingChannel
from tensorferry._messaging.channel import Channel
from tensorferry._messaging.listener import BlockingListener, Listener
from tensorferry._plan.slices import Slice
from tensorferry._storage.file import File
from tensorferry._storage.loading import load, load_each
from tensorferry._storage.saving import save
from tensorferry._weights.share import Share
from tensorferry._weights.subscription import Prefetch, Staged, Subscription

__version__ = "0.1.0"

__all__ = [
    "AccessDeniedError",
    "AddressSpace",
    "BlockingChannel",
    "BlockingListener",
    "Buffer",
    "Channel",
    "CheckpointError",
    "ClosedError",
    "DeviceArray",
    "Engine",
    "FerryError",
    "File",
    "FileError",
    "InvalidArgumentError",
    "InvalidTicketError",
    "Listener",
    "Notification",
    "OutOfRangeError",
    "PeerClosedError",
    "PeerLostError",
    "PendingMessage",
    "Prefetch",
    "Region",
    "Remote",
    "Share",
    "Slice",
    "Staged",
    "StaleTicketError",
    "Subscription",
    "Ticket",
    "Transfer",
    "TransferCancelledError",
    "TransferTimeoutError",
    "UnavailableError",
    "VersionDroppedError",
    "__version__",
    "load",
    "load_each",
    "operation_stats",
    "save",
]
