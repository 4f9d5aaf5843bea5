"""cuFile's error, and ours turned into it."""

import operator
from typing import Any

from tensorferry._errors import (
    ClosedError,
    FerryError,
    InvalidArgumentError,
    OutOfMemoryError,
    OutOfRangeError,
    TransferCancelledError,
)
from tensorferry.compat.cufile._enums import OpError

# The others read well enough as their names in lower case.
_TEXTS = {
    OpError.SUCCESS: "cufile success",
    OpError.DRIVER_CLOSING: "the driver is closed or closing",
    OpError.IO_NOT_SUPPORTED: "this kind of file handle is not supported",
    OpError.INVALID_MAPPING_RANGE: "access beyond the registered buffer",
    OpError.DIO_NOT_SET: "the file was not opened with O_DIRECT",
    OpError.INVALID_VALUE: "invalid arguments",
    OpError.GETNEWFD_FAILED: "no new file descriptor could be had",
    OpError.NOMEM_ERROR: "out of memory",
    OpError.IO_ERROR: "I/O error",
    OpError.INVALID_CONTEXT_ERROR: "no such batch or context",
}
_STATUSES = (
    (OutOfRangeError | InvalidArgumentError, OpError.INVALID_VALUE),
    (ClosedError | TransferCancelledError, OpError.HANDLE_NOT_REGISTERED),
    (OutOfMemoryError, OpError.NOMEM_ERROR),
)


def op_status_error(status: int) -> str:
    """Describe a status."""
    try:
        known = OpError(operator.index(status))
    except ValueError:
        return "unknown cufile error"
    return _TEXTS.get(known) or known.name.lower().replace("_", " ")


class cuFileError(Exception):
    """``status`` is a value of ``OpError``."""

    def __init__(self, status: int, cu_err: int | None = None) -> None:
        self.status = status
        self.cuda_error = cu_err
        cuda = "" if cu_err is None else f"; CUDA status: {int(cu_err)}"
        super().__init__(f"{OpError(status).name} ({int(status)}): {op_status_error(status)}{cuda}")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.status, self.cuda_error), {**vars(self), "args": self.args}


def failure(status: OpError, cause: object) -> cuFileError:
    error = cuFileError(int(status))
    error.args = (f"{error}: {cause}",)
    return error


def invalid(cause: str) -> cuFileError:
    return failure(OpError.INVALID_VALUE, cause)


def translated(error: FerryError, otherwise: OpError = OpError.IO_ERROR) -> cuFileError:
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), otherwise)
    return failure(status, error)
