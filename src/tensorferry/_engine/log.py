"""The logger ``tensorferry``, which native code writes to as well."""

import atexit
import logging

from tensorferry import _native

logger = logging.getLogger("tensorferry")


def log_choice(subject: str, transport: str | None, passed_over: dict[str, str]) -> None:
    reasons = "".join(f"; not {name}: {why}" for name, why in passed_over.items())
    logger.info("%s use %s%s", subject, transport, reasons)


def log(level: int, message: str) -> None:
    # Without a handler, logging would print to stderr, which any stranger could then fill.
    if logger.hasHandlers():
        logger.log(level, "%s", message)


_native.start_log(lambda level, message: log(level, message.decode(errors="replace")))
atexit.register(_native.stop_log)
