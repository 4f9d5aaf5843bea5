"""Our errors as those that users of ucxx catch."""

from tensorferry import _errors as ours
from tensorferry.compat.ucxx import exceptions as theirs


class PeerClosedError(theirs.UCXCanceledError, theirs.UCXConnectionResetError):
    """ucxx raises the first for a pending call and the second for a later one, which is a race."""


class ConnectTimeoutError(theirs.UCXTimedOutError, TimeoutError): ...


class InvalidParamError(theirs.UCXInvalidParamError, ValueError): ...


_Table = dict[type[ours.FerryError], type[theirs.UCXError]]

# The first that fits is taken.
_ALWAYS: _Table = {
    ours.PeerClosedError: PeerClosedError,
    ours.PeerLostError: theirs.UCXConnectionResetError,
    ours.TransferTimeoutError: theirs.UCXEndpointTimeoutError,
    ours.TransferCancelledError: theirs.UCXCanceledError,
    ours.StaleTicketError: theirs.UCXCanceledError,
    ours.ClosedError: theirs.UCXCloseError,
    ours.AccessDeniedError: theirs.UCXRejectedError,
    ours.OutOfRangeError: theirs.UCXMessageTruncatedError,
    ours.InvalidArgumentError: InvalidParamError,
    ours.OutOfMemoryError: theirs.UCXNoMemoryError,
    ours.UnavailableError: theirs.UCXUnsupportedError,
}
CONNECTING: _Table = {
    ours.PeerLostError: theirs.UCXNotConnectedError,
    ours.TransferTimeoutError: ConnectTimeoutError,
    ours.UnavailableError: theirs.UCXUnreachableError,
}
LISTENING: _Table = {ours.UnavailableError: theirs.UCXBusyError}
STARTING: _Table = {ours.FerryError: theirs.UCXConfigError}


def translated(error: ours.FerryError, first: _Table | None = None) -> theirs.UCXError:
    for kind, stand_in in [*(first or {}).items(), *_ALWAYS.items()]:
        if isinstance(error, kind):
            # Programs look for these words.
            truncated = stand_in is theirs.UCXMessageTruncatedError
            return stand_in(f"Message truncated: {error}" if truncated else str(error))
    return theirs.UCXError(str(error))
