"""The ``nixl`` drop-in: NIXL's agents, on address spaces and files."""

from tensorferry.compat.nixl import _api, _bindings, _utils, logging  # noqa: F401
from tensorferry.compat.nixl._api import *  # noqa: F403
from tensorferry.compat.nixl._bindings import *  # noqa: F403
