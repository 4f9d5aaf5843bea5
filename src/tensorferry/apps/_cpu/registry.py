"""The host functions that stand in for kernels' machine code."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

from tensorferry.apps._errors import AppFileError
from tensorferry.apps._formats.graph import Call

_Function = TypeVar("_Function", bound=Callable[..., object])


@dataclass(frozen=True)
class HostKernel:
    function: Callable[..., object]
    batched: bool
    read_only: frozenset[int]


_kernels: dict[str, HostKernel] = {}


def register_kernel(
    name: str, *, batched: bool = False, read_only: Collection[int] = ()
) -> Callable[[_Function], _Function]:
    """Make the decorated function the CPU device's version of the kernel ``name``.

    It gets the arguments of the graph's ``func.call``: an int for each scalar and a uint8 array
    for each memref. It writes its results into those arrays and returns nothing. Elements that
    the core consumes are read-only. Applications loaded earlier keep the function they had.

    A ``batched`` function gets arrays with one row for each of many calls, and must treat each
    row on its own. ``read_only`` lists the positions of arguments that it never writes. That lets
    the device batch calls that share a tile's memory, such as a table of weights.
    """
    if not isinstance(name, str):
        raise TypeError('register_kernel needs the kernel\'s name: @register_kernel("name")')

    def register(function: _Function) -> _Function:
        _kernels[name] = HostKernel(function, batched, frozenset(read_only))
        return function

    return register


def resolve(call: Call, path: str) -> HostKernel:
    """The host function for a call in the graph at ``path``."""
    kernel = _kernels.get(call.kernel)
    if kernel is None:
        raise AppFileError(
            f"{path}: unknown kernel {call.kernel}: the CPU device needs a host version of it, "
            f"from tensorferry.apps.register_kernel (it has: {', '.join(sorted(_kernels))})"
        )
    try:
        inspect.signature(kernel.function).bind(*call.arguments)
    except TypeError as error:
        raise AppFileError(
            f"{path}: the host version of {call.kernel} does not take the "
            f"{len(call.arguments)} arguments that the graph passes: {error}"
        ) from None
    except ValueError:
        pass  # Compiled functions may have no signature to check.
    return kernel
