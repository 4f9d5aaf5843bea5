"""Importing this registers the ``torch.distributed`` backend "ferry"."""

import torch.distributed as dist

from tensorferry.integrations.torch._process_group import BACKEND, DEVICES, ProcessGroup

__all__ = ["BACKEND"]

dist.Backend.register_backend(BACKEND, ProcessGroup, devices=DEVICES)
