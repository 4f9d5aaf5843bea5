"""Import hooks that bring the emulated NPU to torch and Ray, when and if those are imported.

Every child process loads this file at start-up, so it imports nothing of ours until then.
"""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any

VARIABLE = "TENSORFERRY_EMULATE_NPU"


def _count() -> int:
    return int(os.environ[VARIABLE])


def _add_device(torch: Any) -> None:
    importlib.import_module("tensorferry.integrations._emulated_npu")


@functools.cache
def _ray_patches() -> dict[str, Callable[[Any], None]]:
    """The adapter is loaded by its path, which spares Ray's daemons the import of tensorferry."""
    package = os.path.dirname(os.path.dirname(__file__))
    path = os.path.join(package, "integrations", "ray", "_internals.py")
    adapter: Any = ModuleType("_tensorferry_ray_internals")
    SourceFileLoader(adapter.__name__, path).exec_module(adapter)
    return dict(adapter.npu_patches(_count))


def _after_import(name: str) -> Callable[[Any], None] | None:
    if name == "torch":
        return _add_device
    return _ray_patches().get(name) if name.startswith("ray.") else None


class _Finder:
    emulates_tensorferry_npu = True

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        then = _after_import(name)
        if then is None and name != "torch_npu":
            return None
        if not importlib.util.find_spec("tensorferry"):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if then is None:  # The module is torch_npu.
            if spec is not None and spec.origin is not None:
                raise ImportError(refusal(spec.origin), name=name)
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        if spec is not None and spec.loader is not None:
            spec.loader = _Then(spec.loader, then)  # type: ignore[assignment]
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
