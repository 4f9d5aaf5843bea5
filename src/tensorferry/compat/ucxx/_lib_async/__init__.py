"""The parts of ucxx's private asyncio package that its clients import."""

from tensorferry.compat.ucxx._context import Context as ApplicationContext
from tensorferry.compat.ucxx._endpoint import Endpoint
from tensorferry.compat.ucxx._listener import Listener

__all__ = ["ApplicationContext", "Endpoint", "Listener"]
