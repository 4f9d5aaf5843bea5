"""The logger ``tensorferry``, which native code writes to as well."""

import atexit
import logging

from tensorferry import _native

logger = logging.getLogger("tensorferry")


def log_choice(subject: str, transport: str | None, passed_over: dict[str, str]) -> None:
    reasons = "".join(f"; not {name}: {why}" for name, why in passed_over.items())
    logger.info("%s use %s%s", subject, transport, reasons)


def _log_native(level: int, message: bytes) -> None:
    # Without a handler, logging would print to stderr, which any stranger could then fill.
    if logger.hasHandlers():
        logger.log(level, "%s", message.decode(errors="replace"))


_native.start_log(_log_native)
atexit.register(_native.stop_log)
