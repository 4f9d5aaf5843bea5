"""Holding the memory of torch's storages in place, and making storages on memory of ours."""

import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorferry import _native
from tensorferry._buffers import aliases
from tensorferry._buffers.versions import OLDEST_TORCH, require_version
from tensorferry._errors import InvalidArgumentError, UnavailableError


def hold(torch: Any, tensor: Any) -> _native.StorageHold:
    """Until the result is dropped, the memory that the storage has now stays valid."""
    _require_known_layout(torch)
    try:
        storage = tensor.untyped_storage()
        storage.data_ptr()  # This call raises for a wrapper, and gives a lazy clone its own memory.
    except RuntimeError:
        raise InvalidArgumentError(
            f"a {type(tensor).__name__} has no memory of its own: pass the tensor that it wraps"
        ) from None
    held = _native.StorageHold(storage, tensor.is_cpu and not _stays_in_place(storage))
    if not held.anonymous and (lender := aliases.lender_of(torch, held)) is not None:
        held.follow(hold_around(torch, lender, held.address, held.address + held.nbytes))
    return held


def hold_around(torch: Any, tensor: Any, low: int, high: int) -> _native.StorageHold:
    """Hold the storage that an alias of ``tensor`` with these addresses should lie in."""
    held = hold(torch, tensor)
    if low < high and not held.address <= low < high <= held.address + held.nbytes:
        raise InvalidArgumentError(
            "the array's memory has been freed: torch has moved the tensor that it came from"
        )
    return held


def tensor_over(torch: Any, memory: NDArray[np.uint8]) -> Any:
    """Like ``torch.from_numpy``, but ``resize_`` works on its storage. Not for a mapped file."""
    _require_known_layout(torch)
    storage = torch.UntypedStorage(0, device="cpu")
    _native.adopt_memory(storage, torch.from_numpy(memory).untyped_storage())
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def _stays_in_place(storage: Any) -> bool:
    """Whether it is already in the kind of shared memory that torch would move it to."""
    if not storage.is_shared():
        return False
    strategy = sys.modules["torch.multiprocessing"].get_sharing_strategy()
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return bool(strategy == "file_system")
    return bool(strategy == "file_descriptor")


@functools.cache
def _require_known_layout(torch: Any) -> None:
    require_version("tensorferry", "torch", torch.__version__, OLDEST_TORCH)
    # The caller may be inside a mode, such as that of fake tensors, that changes what is made.
    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        known = _native.check_torch_abi(torch.empty(24, dtype=torch.uint8, device="cpu"))
    if not known:
        raise UnavailableError(
            f"torch {torch.__version__} lays out its tensors in a way that this tensorferry does "
            "not know, so their memory cannot be held safely: upgrade tensorferry"
        )
