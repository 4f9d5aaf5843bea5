"""Import hooks that bring the emulated NPU to torch and Ray, when and if those are imported.

Every child process loads this file at start-up, so it imports nothing of ours until then.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

VARIABLE = "TENSORFERRY_EMULATE_NPU"


def _count() -> int:
    return int(os.environ[VARIABLE])


def _add_device(torch: Any) -> None:
    importlib.import_module("tensorferry.integrations._emulated_npu")


def _let_ray_find_npus(module: Any) -> None:
    manager = module.NPUAcceleratorManager
    manager.get_current_node_num_accelerators = staticmethod(_count)
    manager.get_current_node_accelerator_type = staticmethod(lambda: "Emulated")


def _let_ray_find_cpus(module: Any) -> None:
    """An actor that holds an NPU holds a CPU too, and tasks need one beside those."""
    real = module.get_num_cpus
    module.get_num_cpus = lambda *args, **kwargs: max(real(*args, **kwargs), _count() + 1)


# Ray's detection is changed, since RAY_OVERRIDE_RESOURCES would overrule `ray.init`'s arguments.
_AFTER_IMPORT: dict[str, Callable[[Any], None]] = {
    "torch": _add_device,
    "ray._private.accelerators.npu": _let_ray_find_npus,
    "ray._private.utils": _let_ray_find_cpus,
}


class _Finder:
    emulates_tensorferry_npu = True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _AFTER_IMPORT and name != "torch_npu":
            return None
        if not importlib.util.find_spec("tensorferry"):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if name == "torch_npu":
            if spec is not None and spec.origin is not None:
                raise ImportError(refusal(spec.origin), name=name)
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if spec is not None and spec.loader is not None:
            spec.loader = _Then(spec.loader, _AFTER_IMPORT[name])  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        ours = importlib.import_module("tensorferry.compat.torch_npu")
        sys.modules.update({"torch_npu": ours, "torch_npu.npu": ours.npu})


class _Then:
    """A loader that calls a function on its module once that has run."""

    def __init__(self, loader: Any, function: Callable[[Any], None]) -> None:
        self._loader = loader
        self._function = function

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._function(module)


def refusal(origin: str) -> str:
    return (
        f"a real torch_npu is installed ({origin}), and the emulated NPU will not shadow it: "
        "leave out --emulate-npu, or use an environment without torch_npu"
    )


def bind() -> None:
    wanted = os.environ.get(VARIABLE, "").isdecimal() and _count() > 0
    if wanted and not any(hasattr(each, "emulates_tensorferry_npu") for each in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
