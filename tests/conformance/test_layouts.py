"""Strided, reversed, broadcast, empty and 0-d arrays, at either end.

Each layout is a view of a flat buffer. The same view of a NumPy copy is the model, and whole
buffers are compared, so a byte that lands in a gap shows.
"""

import math

import numpy as np
import pytest

from tests.support import assert_same, pattern

SHAPES = {"small": (6, 10, 14), "large": (34, 130, 516)}

WRITABLE = {
    "transposed": lambda cube: cube.T,
    "swapped": lambda cube: cube.transpose(1, 0, 2),
    "stepped": lambda cube: cube[:, :, ::2],
    "stepped_planes": lambda cube: cube[::2],
    "window": lambda cube: cube[1:-1, 2:-3, 1:-2],
    "reversed": lambda cube: cube[::-1, ::-1, ::-1],
    "reversed_rows": lambda cube: cube[:, ::-1],
    "column": lambda cube: cube[:, 3, None, 5],
    "empty": lambda cube: cube[:, :0],
    "zero_d": lambda cube: cube[2, 3, 4, ...],
}
READ_ONLY = {
    "broadcast": lambda cube: np.broadcast_to(cube[1], cube.shape),
    "broadcast_inner": lambda cube: np.broadcast_to(cube[:, :, :1], cube.shape),
    "sliding": lambda cube: np.lib.stride_tricks.sliding_window_view(cube[:, :, 0], 3, axis=1),
}
LAYOUTS = WRITABLE | READ_ONLY


@pytest.fixture(params=SHAPES)
def shape(request, case):
    if request.param == "large" and not case.on_host:
        return (
            34,
            66,
            260,
        )  # A device may take a call for each element. This still spans two chunks.
    return SHAPES[request.param]


def cube_of(shape, seed=0):
    return pattern(4 * math.prod(shape), seed).view(np.uint32).reshape(shape)


def bytes_of(view):
    return np.ascontiguousarray(view).reshape(-1).view(np.uint8)


def serve_view(site, layout, shape, writable=True):
    site.served = site.array(cube_of(shape))
    return site.engine.register(layout(site.served), writable=writable).ticket


@pytest.mark.parametrize("name", WRITABLE)
def test_a_destination_is_filled_in_c_order_and_its_gaps_are_kept(here, owner, name, shape):
    layout, model = LAYOUTS[name], cube_of(shape, seed=1)
    cube, view = here.array(model), layout(model)
    here.engine.open(owner.serve(view.nbytes + 3)).read(layout(cube), 3)
    view[...] = pattern(view.nbytes + 3)[3:].view(np.uint32).reshape(view.shape)
    assert_same(cube, model)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_source_is_sent_in_c_order(here, owner, name, shape):
    view = LAYOUTS[name](here.array(cube_of(shape, seed=1)))
    here.engine.open(owner.serve(view.nbytes + 6)).write(view, 3)
    expected = pattern(view.nbytes + 6)
    expected[3:-3] = bytes_of(view)
    assert_same(owner.contents(), expected)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_registered_view_is_read_in_c_order(here, owner, name, shape):
    view = LAYOUTS[name](cube_of(shape))
    remote = here.engine.open(owner.call(serve_view, LAYOUTS[name], shape, writable=False))
    assert_same(remote.read(), view)

    # This range starts and ends inside an element.
    start = min(view.nbytes, view.nbytes // 12 * 4 + 1)
    expected = bytes_of(view)[start:-1]
    assert_same(remote.read(here.blank(len(expected)), start), expected)


@pytest.mark.parametrize("name", WRITABLE)
def test_a_registered_view_is_written_in_c_order_and_its_gaps_are_kept(here, owner, name, shape):
    model = cube_of(shape)
    view = LAYOUTS[name](model)
    remote = here.engine.open(owner.call(serve_view, LAYOUTS[name], shape))
    start = min(view.nbytes, 1)
    flat = bytes_of(view).copy()
    flat[start:-1] = pattern(len(flat[start:-1]), seed=1)
    remote.write(here.array(flat[start:-1]), start)
    view[...] = flat.view(np.uint32).reshape(view.shape)
    assert_same(owner.contents(), model)


@pytest.mark.parametrize(
    ("ours", "theirs"), [("transposed", "reversed"), ("swapped", "reversed_rows")]
)
def test_both_ends_may_be_strided(here, owner, ours, theirs, shape):
    ours, theirs = LAYOUTS[ours], LAYOUTS[theirs]
    remote = here.engine.open(owner.call(serve_view, theirs, shape))
    dst = remote.read(ours(here.array(cube_of(shape, seed=1))))
    assert_same(bytes_of(dst), bytes_of(theirs(cube_of(shape))))

    src = ours(here.array(cube_of(shape, seed=2)))
    remote.write(src)
    assert_same(bytes_of(theirs(owner.contents())), bytes_of(src))


@pytest.mark.parametrize("dtype", ["u1", "u2", "S3", "u8", "c16", "S100"])
def test_elements_of_any_width_may_be_strided(case, here, owner, dtype):
    if dtype[0] == "S" and case.name.startswith("npu"):
        pytest.skip("DLPack has no strings")
    nbytes = 37 * 41 * np.dtype(dtype).itemsize

    def matrix(flat):
        return flat.view(dtype).reshape(37, 41)

    ticket = owner.call(lambda site: site.engine.register(matrix(site.filled(nbytes)).T).ticket)
    dst = matrix(here.blank(nbytes)).T[::-1]
    assert_same(here.engine.open(ticket).read(dst), matrix(pattern(nbytes)).T)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2)], ids=str)
def test_whole_empty_and_zero_d_arrays_keep_their_shape(here, owner, shape):
    values = np.full(shape, 2.5)
    ticket = owner.call(lambda site: site.engine.register(site.array(values), writable=True).ticket)
    remote = here.engine.open(ticket)
    assert_same(remote.read(), values)
    remote.write(here.array(np.full(shape, 7.0)))
    assert_same(remote.read(), np.full(shape, 7.0))
