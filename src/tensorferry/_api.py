"""The public engine, which joins the layers."""

from tensorferry._engine.engine import CoreEngine


class Engine(CoreEngine):
    """Serves this process's regions and opens those of others. Any thread may use it.

    Args:
        address: Where to listen, as ``host:port``. Port 0 takes a free one.
        transports: The only ones to use and to serve. Defaults to ``TENSORFERRY_TRANSPORTS``, or
            else all but "ucx".
        key: If set, only engines with the same key can connect. Defaults to ``TENSORFERRY_KEY``.
        timeout: How many seconds a transfer may go without progress.
        advertise: The ``host`` or ``host:port`` that tickets name, where peers cannot reach
            ``address`` itself. For a wildcard address it defaults to this host's name.
    """
