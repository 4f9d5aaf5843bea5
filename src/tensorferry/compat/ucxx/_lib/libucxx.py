"""``ucxx.libucxx``, under the name by which clients import it."""

from tensorferry.compat.ucxx.libucxx import *  # noqa: F403
from tensorferry.compat.ucxx.libucxx import __getattr__  # noqa: F401
