"""What ``import torch_npu`` gives under ``tensorferry run --emulate-npu N``."""

import torch

from tensorferry import UnavailableError
from tensorferry._buffers import emulated

if emulated.device_count() == 0:
    raise UnavailableError("no NPU is emulated: start with `tensorferry run --emulate-npu N`")

import tensorferry.integrations._emulated_npu  # noqa: F401

__version__ = f"{torch.__version__.partition('+')[0]}+emulated"

npu = torch.npu
