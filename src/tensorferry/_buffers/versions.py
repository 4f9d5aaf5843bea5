"""The oldest releases of other libraries that work."""

import re

from tensorferry._errors import UnavailableError

OLDEST_TORCH = "2.8"


def require_version(user: str, package: str, found: str, oldest: str) -> None:
    """``user`` names the part of tensorferry that needs the package."""
    if _numbers(found) < _numbers(oldest):
        raise UnavailableError(
            f"{user} requires {package} >= {oldest}, and this is {found}. "
            f"Upgrade with: pip install '{package.lower()}>={oldest}'"
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]
