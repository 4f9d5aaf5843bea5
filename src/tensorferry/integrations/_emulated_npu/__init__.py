"""Importing this gives torch the devices ``npu:N``, over host memory.

Their tensors are plain ``torch.Tensor`` objects, and ``data_ptr()`` is an address of this process.
"""

import torch

from tensorferry._errors import UnavailableError
from tensorferry.integrations._emulated_npu import device, operators, patches


def _install() -> None:
    set_up = getattr(
        torch.utils.backend_registration, "_setup_privateuseone_for_python_backend", None
    )
    if set_up is None:
        raise UnavailableError(
            f"torch {torch.__version__} cannot have a device written in Python: "
            "the emulated NPU needs torch 2.13"
        )
    if (taken := torch._C._get_privateuse1_backend_name()) != "privateuseone":
        raise UnavailableError(f"torch has room for one outside device, and {taken!r} has it")
    set_up("npu", backend_module=device)
    operators.register()
    patches.apply()


_install()
