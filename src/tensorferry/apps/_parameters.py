"""Gives the parameter writes of a sequence the names and defaults of the handoff."""

from typing import Any, TypedDict

from tensorferry.apps._errors import AppFileError
from tensorferry.apps._formats.handoff import Handoff
from tensorferry.apps._formats.operations import RTPOp, to_word
from tensorferry.apps._formats.sequence import Sequence


class NamedParameter(TypedDict):
    seq_ref: RTPOp
    dtype: str
    init_val: int


ParametersByKernel = dict[str, dict[str, NamedParameter]]


class KernelInstance:
    """A kernel of a loaded application. Its attributes are its run-time parameters."""

    def __init__(self) -> None:
        self._portlist: Any = []
        self._tloc = (0, 0)

    def __setattr__(self, name: str, value: Any) -> None:
        present = vars(self).get(name)
        # Forgetting ".value" would otherwise replace the attribute and change nothing.
        if isinstance(present, RTPOp) and not isinstance(value, RTPOp):
            present.value = value
        else:
            super().__setattr__(name, value)

    def __getattr__(self, name: str) -> RTPOp:
        known = ", ".join(key for key in vars(self) if not key.startswith("_")) or "none"
        raise AttributeError(f"the kernel has no parameter {name!r} (it has: {known})")


def bind_parameters(
    handoff: Handoff | None, sequence: Sequence
) -> tuple[ParametersByKernel, dict[str, KernelInstance]]:
    """Replace the sequence's placeholders by their defaults, and list them by name."""
    parameters: ParametersByKernel = {}
    instances: dict[str, KernelInstance] = {}
    if handoff is None:
        return parameters, instances
    for kernel in handoff.kernels:
        if not kernel.computes:
            continue
        instance = instances[kernel.name] = KernelInstance()
        instance._portlist, instance._tloc = kernel.ports, (kernel.tile.col, kernel.tile.row)
        named = parameters[kernel.name] = {}
        writes = sequence.mlir_rtps.get(kernel.tile, {})
        for parameter in kernel.parameters:
            write = writes.get(parameter.position)
            if write is None:
                continue
            try:
                to_word(parameter.default, f"the value of {kernel.name}.{parameter.name}")
            except (TypeError, ValueError) as error:
                raise AppFileError(f"{handoff.path}: {error}") from None
            write.value = parameter.default
            vars(instance)[parameter.name] = write
            named[parameter.name] = NamedParameter(
                seq_ref=write, dtype=parameter.c_type, init_val=parameter.default
            )
    return parameters, instances
