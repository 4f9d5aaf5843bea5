"""The errors. Each also derives from the built-in that a caller would think of."""

from tensorferry import _native


class FerryError(Exception):
    """The base of every error that tensorferry raises, except for ``TypeError``."""


class PeerLostError(FerryError, ConnectionError):
    """The peer has exited, cannot be reached, or broke the protocol."""


class PeerClosedError(PeerLostError):
    """The peer has closed its end of the channel in good order."""


class TransferTimeoutError(FerryError, TimeoutError):
    """There was no progress for as long as the timeout allows."""


class TransferCancelledError(FerryError, RuntimeError):
    """The transfer was cancelled, or its remote or engine was closed under it."""


class StaleTicketError(FerryError, LookupError):
    """The ticket's region or engine has been closed."""


class VersionDroppedError(StaleTicketError):
    """A share no longer holds the version, or dropped several in a row before they had arrived."""


class AccessDeniedError(FerryError, PermissionError):
    """The key or the ticket's secret is wrong, or the region is read-only."""


class OutOfRangeError(FerryError, IndexError, ValueError):
    """A range lies outside its buffer or region, or a raw address is not mapped."""


class UnavailableError(FerryError, RuntimeError):
    """A transport, device, port or other resource cannot be had here."""


class CheckpointError(FerryError, ValueError):
    """A checkpoint is damaged or in another format."""


class FileError(FerryError, OSError):
    """A system call on a file failed, as on a full disk. ``errno`` says how."""


class InvalidArgumentError(FerryError, ValueError):
    """An argument has the right type and an impossible value."""


class InvalidTicketError(InvalidArgumentError):
    """The text is not a ticket, or was damaged on its way."""


class ClosedError(FerryError, ValueError):
    """The object has been closed, or was inherited through fork."""


class OwnerGoneError(PeerLostError, StaleTicketError):
    """The owner is gone for good, so it is lost and its tickets are stale."""


class OutOfMemoryError(FerryError, MemoryError):
    """The system refused memory."""


class LinkDownError(PeerLostError):
    """Nothing was started, because the connection had ended. Connect again and retry."""


# In the order of `Code` in native/base/status.hpp.
ERROR_TYPES = (
    FerryError,
    PeerLostError,
    OwnerGoneError,
    TransferTimeoutError,
    TransferCancelledError,
    StaleTicketError,
    AccessDeniedError,
    OutOfRangeError,
    UnavailableError,
    InvalidArgumentError,
    ClosedError,
    OutOfMemoryError,
    UnavailableError,
    LinkDownError,
    PeerClosedError,
    FileError,
)
_native.set_error_types(ERROR_TYPES)
