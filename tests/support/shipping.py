"""Pickles the tests' functions by value, so that a child can run a lambda or a closure."""

import builtins
import dis
import importlib
import io
import marshal
import pickle
import types


def dumps(value):
    stream = io.BytesIO()
    _Pickler(stream, pickle.HIGHEST_PROTOCOL).dump(value)
    return stream.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value):
        if isinstance(value, types.ModuleType):
            return importlib.import_module, (value.__name__,)
        if isinstance(value, types.FunctionType) and _travels_by_value(value):
            code, scope = value.__code__, value.__globals__
            used = {
                name: scope[name] for name in ("__name__", *_globals_used(code)) if name in scope
            }
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return _function, (marshal.dumps(code), used, value.__defaults__, cells)
        return NotImplemented


def _travels_by_value(function):
    # Importing a test module would import pytest, and perhaps torch, in every child.
    module = function.__module__.rpartition(".")[2]
    return "<" in function.__qualname__ or module.startswith("test_")


def _globals_used(code):
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals_used(constant)


def _function(code, scope, defaults, cells):
    scope = {**scope, "__builtins__": builtins}
    closure = tuple(types.CellType(value) for value in cells)
    return types.FunctionType(marshal.loads(code), scope, None, defaults, closure)
