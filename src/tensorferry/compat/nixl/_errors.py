"""NIXL's errors, which derive from ``Exception`` alone."""

import tensorferry as ferry


class nixlBackendError(Exception): ...


class nixlCancelledError(Exception): ...


class nixlInvalidParamError(Exception): ...


class nixlMismatchError(Exception): ...


class nixlNoTelemetryError(Exception): ...


class nixlNotAllowedError(Exception): ...


class nixlNotFoundError(Exception): ...


class nixlNotPostedError(Exception): ...


class nixlNotSupportedError(Exception): ...


class nixlRemoteDisconnectError(Exception): ...


class nixlRepostActiveError(Exception): ...


class nixlUnknownError(Exception): ...


def translated(error: ferry.FerryError) -> Exception:
    if isinstance(error, ferry.PeerLostError | ferry.TransferTimeoutError):
        return nixlRemoteDisconnectError(str(error))
    if isinstance(error, ferry.TransferCancelledError):
        return nixlCancelledError(str(error))
    if isinstance(error, ferry.StaleTicketError):
        return nixlNotFoundError(f"the agent has deregistered the memory: {error}")
    return nixlBackendError(str(error))
