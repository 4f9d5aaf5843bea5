"""``nixl.logging``, which NIXL's examples import."""

import logging
import os


def get_logger(name: str = "nixl") -> logging.Logger:
    """A logger below "nixl", which prints from the level that ``NIXL_LOG_LEVEL`` names."""
    root = logging.getLogger("nixl")
    if not root.handlers:
        root.addHandler(logging.StreamHandler())
        level = os.environ.get("NIXL_LOG_LEVEL", "INFO").upper()
        root.setLevel(logging.getLevelNamesMapping().get(level, logging.DEBUG))
        root.propagate = False
    return root if name == "nixl" else root.getChild(name)
