"""Where the original keeps ``HCCLGroup``."""

from tensorferry.integrations.ray._collective import HCCLGroup

__all__ = ["HCCLGroup"]
