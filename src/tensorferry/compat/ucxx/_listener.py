"""``ucxx``'s listener."""

import logging
from collections.abc import Callable

from tensorferry._errors import FerryError
from tensorferry._messaging.listener import Handlers
from tensorferry.compat.ucxx._backend import Acceptor
from tensorferry.compat.ucxx._context import Context, current_loop
from tensorferry.compat.ucxx._endpoint import Endpoint
from tensorferry.compat.ucxx._errors import LISTENING, translated

_logger = logging.getLogger("ucx")


def _report(error: Exception) -> None:
    _logger.error("Uncaught listener callback error", exc_info=error)


class Listener:
    """Listens on every interface, until it is closed or dropped."""

    _acceptor: Acceptor | None = None

    def __init__(
        self, callback: Callable[[Endpoint], object], port: int, timeout: float, context: Context
    ) -> None:
        loop = current_loop()
        self._context = context
        handlers = self._handlers = Handlers(callback, loop, _report)
        try:
            self._acceptor = context.backend.listen(
                port,
                lambda connection: handlers.start(Endpoint(connection, context)),
                loop,
                timeout,
            )
        except FerryError as error:
            raise translated(error, LISTENING) from error
        self.ip = self._acceptor.ip
        self.port = self._acceptor.port
        self._waiting = self._acceptor.waiting
        context.users.add(self)

    @property
    def closed(self) -> bool:
        return self._acceptor is None

    @property
    def active_clients(self) -> int:
        """How many clients have connected whose callback has yet to start, or to return."""
        return self._waiting() + len(self._handlers)

    def close(self) -> None:
        acceptor, self._acceptor = self._acceptor, None
        if acceptor is not None:
            acceptor.close()
            self._context.users.discard(self)

    def __del__(self) -> None:
        if not self.closed and self._handlers:
            _logger.warning(
                "Listener object is being destroyed while %d of its callbacks still run",
                len(self._handlers),
            )
        self.close()
