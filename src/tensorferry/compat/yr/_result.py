"""What the calls return in place of raising."""

import enum
from typing import Self

import tensorferry as ferry


class ErrorCode(enum.Enum):
    """As in the original, a code converts to an int but equals none, and ``kOk`` is true."""

    kOk = 0
    kInvalid = 2
    kNotFound = 3
    kRuntimeError = 5
    kNotReady = 8
    kNotAuthorized = 9
    kNotSupported = 36

    def __index__(self) -> int:
        return self.value


# The first that fits counts: an owner that is gone is both lost and stale.
_CODES = [
    (ferry.PeerLostError, ErrorCode.kRuntimeError),
    (ferry.AccessDeniedError, ErrorCode.kNotAuthorized),
    (ferry.StaleTicketError, ErrorCode.kNotAuthorized),
    (ferry.InvalidArgumentError, ErrorCode.kInvalid),
    (ferry.ClosedError, ErrorCode.kNotReady),
]


class Result:
    """Every result is true, so ask ``is_ok()``."""

    _code = ErrorCode.kOk
    _message = ""

    @classmethod
    def _failure(cls, code: ErrorCode, message: str) -> Self:
        result = cls()
        result._code, result._message = code, message
        return result

    @classmethod
    def _from_error(cls, error: ferry.FerryError) -> Self:
        codes = (code for kind, code in _CODES if isinstance(error, kind))
        return cls._failure(next(codes, ErrorCode.kRuntimeError), str(error))

    def is_ok(self) -> bool:
        return self._code is ErrorCode.kOk

    def is_error(self) -> bool:
        return not self.is_ok()

    def get_code(self) -> ErrorCode:
        return self._code

    def get_msg(self) -> str:
        return self._message

    def to_string(self) -> str:
        return f"code={self._code.value}, msg={self._message}"

    def __repr__(self) -> str:
        return f"Result({self.to_string()})"
