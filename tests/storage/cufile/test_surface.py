"""Names, layouts and values, against a record of the real binding's."""

import inspect
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from tensorferry.compat import cufile
from tests.support.outside import ROOT, vendor_file

DTYPES = {
    "Descr": cufile.descr_dtype,
    "IOParams": cufile.io_params_dtype,
    "IOEvents": cufile.io_events_dtype,
}


@pytest.fixture(scope="module")
def real():
    return json.loads(vendor_file("facts/cufile-surface.json").read_text())


def leaves(dtype, prefix="", start=0):
    for name, (kind, offset) in dtype.fields.items():
        if kind.names:
            yield from leaves(kind, f"{prefix}{name}.", start + offset)
        else:
            yield prefix + name, [kind.str, start + offset]


def test_functions_have_the_real_parameters(real):
    assert len(real["functions"]) == 31
    for name, facts in real["functions"].items():
        names = [each.split()[-1] for each in facts["parameters"]]
        assert list(inspect.signature(getattr(cufile, name)).parameters) == names


def test_enums_have_the_real_values(real):
    for name, members in real["enums"].items():
        assert dict(getattr(cufile, name).__members__) == members


def test_structs_have_the_real_layouts(real):
    for name, facts in real["structs"].items():
        assert DTYPES[name].itemsize == facts["size"]
        assert dict(leaves(DTYPES[name])) == facts["fields"]
        assert set(facts["members"]) <= set(dir(getattr(cufile, name)))


def test_structs_are_arrays_with_views():
    params = cufile.IOParams(3)
    params[-1].u.batch.size_ = 7
    params[:2].cookie = [4, 5]
    assert (len(params), int(params), params[1].ptr) == (3, params.ptr, params.ptr + 64)
    assert params.cookie.tolist() == params["cookie"].tolist() == [4, 5, 0]
    assert type(params[1].cookie) is int and params[2].u.batch.size_ == 7
    params[0] = params[2]
    assert params.u.batch.size_.tolist() == [7, 0, 7]
    with pytest.raises(IndexError):
        params[3]


def test_structs_wrap_existing_memory():
    data = np.zeros(2, cufile.io_events_dtype)
    cufile.IOEvents.from_data(data)[0].ret = 1
    cufile.IOEvents.from_buffer(data.view(np.uint8))[1].ret = 2
    assert cufile.IOEvents.from_ptr(data.ctypes.data, 2).ret.tolist() == [1, 2]
    with pytest.raises(ValueError, match="read-only"):
        cufile.IOEvents.from_ptr(data.ctypes.data, readonly=True).ret = 3
    with pytest.raises(ValueError, match="dtype"):
        cufile.Descr.from_data(data)
    with pytest.raises(ValueError, match="null"):
        cufile.Descr.from_ptr(0)


def test_errors_carry_their_status_and_pickle():
    with pytest.raises(cufile.cuFileError) as caught:
        cufile.handle_register(0)
    for error in (caught.value, cufile.cuFileError(5022, 1)):
        copy = pickle.loads(pickle.dumps(error))
        assert str(copy) == str(error) and str(copy).startswith("INVALID_VALUE (5022): ")
        assert (copy.status, copy.cuda_error) == (5022, error.cuda_error)
    assert len({cufile.op_status_error(code) for code in [*cufile.OpError, 77]}) == 49 + 1


def test_the_manual_has_every_parameter():
    page = (ROOT / "docs/drop-ins/cufile.md").read_text()
    kinds = cufile.SizeTConfigParameter, cufile.BoolConfigParameter, cufile.StringConfigParameter
    assert [each.name for kind in kinds for each in kind if f"`{each.name}`" not in page] == []


def test_a_program_imports_it_by_the_vendors_name(tmp_path):
    (tmp_path / "program.py").write_text(
        "from cuda.bindings import cufile\n"
        "from cuda.bindings.cufile import get_version\n"
        "cufile.driver_open()\n"
        "print(get_version(), cufile.use_count())\n"
    )
    command = [sys.executable, "-m", "tensorferry", "run", tmp_path / "program.py"]
    assert subprocess.check_output(command, text=True) == "1140 1\n"
