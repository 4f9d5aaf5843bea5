"""Binds the drop-ins in every Python process that has this folder on its ``PYTHONPATH``."""

import os
import sys

# Other interpreters inherit the variable too, and tensorferry may not run on them.
if sys.version_info >= (3, 11):  # noqa: UP036
    import importlib.machinery
    import importlib.util

    _here = os.path.dirname(os.path.abspath(__file__))
    for _name in ("_vendor_names", "_npu_hooks"):
        _hooks = importlib.util.spec_from_file_location(
            f"_tensorferry{_name}", os.path.join(os.path.dirname(_here), f"{_name}.py")
        )
        assert _hooks is not None and _hooks.loader is not None
        _module = importlib.util.module_from_spec(_hooks)
        _hooks.loader.exec_module(_module)
        _module.bind()

    # This file hides the sitecustomize that the environment may have, so run that too.
    _paths = [os.path.abspath(entry) for entry in sys.path]
    _after = sys.path[_paths.index(_here) + 1 :] if _here in _paths else []
    _hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", _after)
    if _hidden is not None and _hidden.loader is not None:
        sys.modules["sitecustomize"] = importlib.util.module_from_spec(_hidden)
        _hidden.loader.exec_module(sys.modules["sitecustomize"])
