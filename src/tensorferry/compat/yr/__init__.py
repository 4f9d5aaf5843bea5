"""The ``TransferEngine`` of openYuanrong's ``yr.datasystem``, on the tensorferry engine."""

from tensorferry.compat.yr._result import ErrorCode, Result
from tensorferry.compat.yr._transfer_engine import TransferEngine

__all__ = ["ErrorCode", "Result", "TransferEngine"]
