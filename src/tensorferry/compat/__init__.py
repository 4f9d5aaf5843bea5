"""Drop-ins for vendor APIs, and the switch that puts them under the vendors' import names."""

import os
from pathlib import Path

from tensorferry.compat import _vendor_names

__all__ = ["install"]


def install(*, children: bool = True) -> None:
    """Make the vendors' import names, such as ``yr.datasystem``, give our drop-ins.

    Call it before those are imported. Other modules of an installed vendor package stay its own.
    With ``children``, Python processes started from here do the same, through ``PYTHONPATH``.
    """
    _vendor_names.bind()
    if children:
        site = str(Path(__file__).with_name("_site"))
        others = os.environ.get("PYTHONPATH", "")
        if site not in others.split(os.pathsep):
            os.environ["PYTHONPATH"] = site + os.pathsep + others if others else site
