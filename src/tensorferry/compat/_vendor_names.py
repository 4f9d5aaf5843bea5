"""The import hooks behind ``install``.

Every child process loads this file at start-up, so it imports nothing of ours.
"""

import importlib
import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

# A vendor's module, with all of its submodules, and what stands in for it.
DROP_INS = {
    "npu.runtime": "tensorferry.compat.npu.runtime",
    "cuda.bindings.cufile": "tensorferry.compat.cufile",
    "mooncake.engine": "tensorferry.compat.mooncake.engine",
    "nixl": "tensorferry.compat.nixl",
    "ray_ascend": "tensorferry.compat.ray_ascend",
    "ucxx": "tensorferry.compat.ucxx",
    "yr.datasystem": "tensorferry.compat.yr",
}


# Programs that come inside a vendor's package. They stay the vendor's, and run on the drop-in.
_VENDOR_PROGRAMS = ("ucxx.benchmarks",)


def _stand_in_for(name: str) -> str | None:
    if f"{name}.".startswith(tuple(f"{package}." for package in _VENDOR_PROGRAMS)):
        return None
    for vendor, ours in DROP_INS.items():
        if name == vendor or name.startswith(f"{vendor}."):
            return ours + name.removeprefix(vendor)
    return None


class _DropInFinder:
    """Comes first, so that it wins over an installed original."""

    binds_tensorferry_drop_ins = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name in _VENDOR_PROGRAMS:
            original = PathFinder.find_spec(name.partition(".")[0])
            return original and PathFinder.find_spec(name, original.submodule_search_locations)
        ours = _stand_in_for(name)
        if ours is None or not importlib.util.find_spec("tensorferry"):
            return None
        if ours not in sys.modules and not importlib.util.find_spec(ours):
            return None
        return ModuleSpec(name, self, loader_state=ours)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        # One module under both names, so that its classes and its state exist once.
        assert placeholder.__spec__ is not None
        ours = importlib.import_module(placeholder.__spec__.loader_state)
        sys.modules[placeholder.__name__] = ours


class _ParentFinder:
    """Comes last, and makes up the packages above a drop-in where no vendor has installed them."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if any(vendor.startswith(f"{name}.") for vendor in DROP_INS):
            return ModuleSpec(name, None, is_package=True)
        return None


def bind() -> None:
    if any(hasattr(finder, "binds_tensorferry_drop_ins") for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _DropInFinder())
    sys.meta_path.append(_ParentFinder())
    for name in [name for name in sys.modules if _stand_in_for(name)]:
        del sys.modules[name]
        parent, _, child = name.rpartition(".")
        if parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)
        if name in DROP_INS:
            message = f"{name} was imported before install(), and its importers keep the original"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
