"""Collective operations among ranks, over channels."""

from tensorferry._collectives.any_source import QueuedReceive
from tensorferry._collectives.group import Group
from tensorferry._collectives.hccl_group import HcclGroup
from tensorferry._collectives.mesh import Directory
from tensorferry._collectives.operands import Slices
from tensorferry._collectives.pairs import Delivery

__all__ = ["Delivery", "Directory", "Group", "HcclGroup", "QueuedReceive", "Slices"]
