"""The class behind ``backend="HCCL"``."""

from tensorferry.compat.ray_ascend.collective.hccl_collective_group import HCCLGroup

__all__ = ["HCCLGroup"]
