"""Loads an application, and calls it with NumPy arrays."""

import inspect
import keyword
import math
import operator
import os
import weakref
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from tensorferry._errors import InvalidArgumentError
from tensorferry.apps import _drawing, _notebook, pyxrt
from tensorferry.apps._buffer import Allocation, PynqBuffer
from tensorferry.apps._errors import AppFileError, AppRunError, MissingAppFileError
from tensorferry.apps._formats.files import StrPath, sibling
from tensorferry.apps._formats.handoff import read_handoff
from tensorferry.apps._formats.mlir import read_graph
from tensorferry.apps._formats.operations import RTPOp
from tensorferry.apps._formats.sequence import Sequence
from tensorferry.apps._formats.xclbin import read_xclbin
from tensorferry.apps._parameters import KernelInstance, bind_parameters
from tensorferry.apps._session import Session


class AppRunner:
    """An application, loaded on the NPU or on the CPU device.

    ``fw_sequence`` and ``handoff`` default to the .seq and .json files beside the xclbin. The
    handoff is optional. It names the run-time parameters, as ``app.<kernel>.<name>.value`` and
    in ``rtps``. Closing or deleting the runner frees the buffers that it allocated.
    """

    def __init__(
        self,
        xclbin_name: StrPath,
        fw_sequence: StrPath | None = None,
        handoff: StrPath | None = None,
    ) -> None:
        binary = read_xclbin(xclbin_name)
        if not handoff and os.path.lexists(sibling(xclbin_name, ".json")):
            handoff = sibling(xclbin_name, ".json")
        self.xclbin_name = os.fspath(xclbin_name)
        self.fw_sequence = os.fspath(fw_sequence or sibling(xclbin_name, ".seq"))
        self.handoff = os.fspath(handoff) if handoff else None

        self._graph_path = sibling(xclbin_name, ".mlir").absolute()
        self._handoff = read_handoff(handoff) if handoff else None
        try:
            self._entry = binary.kernel(self._handoff.application if self._handoff else None)
        except AppFileError as error:
            suffix = f", so {self.handoff} is not its handoff" if handoff else ""
            raise AppFileError(f"{error}{suffix}") from None
        self.kernel_name = self._entry.name
        self.sequence = Sequence(self.fw_sequence)
        self.rtps, self._instances = bind_parameters(self._handoff, self.sequence)

        self._session: Session | None = Session(self.xclbin_name, self._entry)
        self._allocations: weakref.WeakSet[Allocation] = weakref.WeakSet()
        self._controls: list[Any] = []

    def __getattr__(self, name: str) -> KernelInstance:
        instances: dict[str, KernelInstance] = vars(self).get("_instances", {})
        if name not in instances:
            known = ", ".join(instances) or "none"
            raise AttributeError(f"AppRunner has no attribute or kernel {name!r} (it has: {known})")
        return instances[name]

    def __dir__(self) -> Iterable[str]:
        return [*super().__dir__(), *self._instances]

    def __repr__(self) -> str:
        state = f"on {self._session.device!r}" if self._session else "closed"
        return f"<AppRunner {self.kernel_name} {state}>"

    def _open_session(self) -> Session:
        if self._session is None:
            raise AppRunError(f"{self.xclbin_name}: this AppRunner is closed")
        return self._session

    @property
    def device(self) -> "pyxrt.device":
        return self._open_session().device

    @property
    def kernel(self) -> "pyxrt.kernel":
        return self._open_session().kernel

    @property
    def Signature(self) -> inspect.Signature:
        """The arguments of the application's kernel, annotated with their C types."""
        parameters: dict[str, inspect.Parameter] = {}
        for argument in self._entry.arguments:
            name = argument.name if argument.name.isidentifier() else f"arg{len(parameters)}"
            while keyword.iskeyword(name) or name in parameters:
                name += "_"
            kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
            parameters[name] = inspect.Parameter(name, kind, annotation=argument.c_type)
        return inspect.Signature(list(parameters.values()))

    @property
    def metadata(self) -> dict[str, Any]:
        """The contents of the handoff. Without one, it names the application and no kernels."""
        bare = {"application": self.kernel_name, "kernels": {}}
        return _notebook.Metadata(self._handoff.document if self._handoff else bare)

    def allocate(
        self,
        shape: int | Iterable[int],
        dtype: DTypeLike = "u1",
        cacheable: bool = False,
        param: object = None,
        **kwargs: object,
    ) -> PynqBuffer:
        """A new buffer. ``param`` and further keywords are accepted and ignored."""
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
        item = np.dtype(dtype)
        if item.hasobject or not item.itemsize or any(size <= 0 for size in sizes):
            raise InvalidArgumentError(
                f"a buffer cannot have the shape {sizes} and the dtype {item}"
            )
        bo = self._open_session().allocate(math.prod(sizes) * item.itemsize, cacheable)
        buffer = PynqBuffer(sizes, item, buffer=bo.map(), bo=bo, cacheable=cacheable)
        self._allocations.add(buffer._live_allocation())
        return buffer

    def call(self, *buffers: "PynqBuffer | pyxrt.bo | int", timeout: float = 5.0) -> None:
        """Run the application once, with the parameters' present values.

        The run sees what was last synced to the device, and its results stay there until they
        are synced back. If it fails, or takes over ``timeout`` seconds, this raises AppRunError
        and the contents of the output are undefined.
        """
        for position, buffer in enumerate(buffers):
            if not isinstance(buffer, PynqBuffer | pyxrt.bo | int | np.integer):
                raise TypeError(
                    f"argument {position} is a {type(buffer).__name__}, "
                    "not a buffer from AppRunner.allocate()"
                )
        room = len(self._entry.arguments) - 2
        if len(buffers) > room:
            raise TypeError(f"{self.kernel_name} takes {room} buffers at most, not {len(buffers)}")
        session = self._open_session()
        arguments = [b._as_argument() if isinstance(b, PynqBuffer) else b for b in buffers]
        session.run(self.sequence, arguments, timeout)

    def _refresh_sequence(self) -> None:
        """Riallto's programs call this to upload changed parameters, which every call does here."""
        self._open_session()

    def _svg(self) -> str:
        try:
            diagram = _drawing.diagram_of_graph(self.kernel_name, read_graph(self._graph_path))
        except MissingAppFileError:
            if self._handoff is None:
                raise
            diagram = _drawing.diagram_of_handoff(self._handoff)
        return _drawing.render_svg(diagram)

    def display(self) -> None:
        """Show the application's graph in a notebook."""
        _notebook.show_svg(self._svg())

    def save(self, filename: StrPath | None = None) -> None:
        """Write the application's graph as an animated SVG, by default ``<application>.svg``."""
        default = os.path.basename(f"{self.kernel_name}.svg")
        Path(filename or default).write_text(self._svg(), encoding="utf-8")

    def rtpsliders(self, filters: Collection[str] = (), radios: object = None) -> None:
        """Show a slider for each parameter not named in ``filters``. ``radios`` is ignored."""
        self._controls += _notebook.show_sliders(self.rtps, filters)

    def rtpwidgets(self, widgetmeta: Mapping[str, Mapping[str, Any]] | None = None) -> None:
        """Show a control for each parameter that ``widgetmeta`` describes."""
        self._controls += _notebook.show_widgets(self.rtps, widgetmeta or {})

    def rtpupdate(self, rtpseq: RTPOp, val: int) -> None:
        """Set a parameter."""
        rtpseq.value = val

    def dropdownrtpupdate(self, rtpseq: RTPOp, options: list[Any], val: object) -> None:
        """Set a parameter to the index of ``val`` in ``options``."""
        rtpseq.value = options.index(val)

    def close(self) -> None:
        """Unload the application, free its buffers and disconnect its controls."""
        self._session = None
        for allocation in list(self._allocations):
            allocation.free()
        while self._controls:
            self._controls.pop().unobserve_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if "_controls" in vars(self):
            self.close()
