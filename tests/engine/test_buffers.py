"""The kinds of Python object that can be moved, and memory from `engine.empty`."""

import array
import ctypes
import gc
import json
import mmap

import ml_dtypes
import numpy as np
import pytest

import tensorferry as ferry
from tests.support import BIG, SMALL, MiB, assert_same, eventually, pattern, usage


class DLPackOnly:
    def __init__(self, values):
        self._values = values

    def __dlpack__(self, **options):
        return self._values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._values.__dlpack_device__()

    def __bytes__(self):
        return self._values.tobytes()


WRITABLE_OBJECTS = {
    "bytearray": lambda: bytearray(96),
    "memoryview": lambda: memoryview(bytearray(96)).cast("f", (4, 6)),
    "stepped_memoryview": lambda: memoryview(bytearray(192))[::-2],
    "array": lambda: array.array("d", [0] * 12),
    "ctypes": lambda: (ctypes.c_int32 * 24)(),
    "mmap": lambda: mmap.mmap(-1, 96),
    "dlpack": lambda: DLPackOnly(np.zeros((3, 8), np.float32)),
    "strided_dlpack": lambda: DLPackOnly(np.zeros((8, 6), np.float32)[:, ::2].T),
}


@pytest.mark.parametrize("name", WRITABLE_OBJECTS)
def test_buffer_protocol_and_dlpack_objects_work_in_every_role(engine, owner, name):
    thing = WRITABLE_OBJECTS[name]()
    remote = engine.open(owner.serve(100))
    assert remote.read(thing, 4) is thing
    assert bytes(thing) == pattern(100)[4:].tobytes()
    remote.write(thing)
    assert_same(owner.contents()[:96], pattern(100)[4:])

    ticket = engine.register(thing, writable=True).ticket
    assert owner.call(lambda site: site.engine.open(ticket).read().tobytes()) == bytes(thing)
    owner.call(lambda site: site.engine.open(ticket).write(pattern(96, seed=1)))
    assert bytes(thing) == pattern(96, seed=1).tobytes()


def locked(values):
    values.flags.writeable = False
    return values


@pytest.mark.parametrize(
    "wrap",
    [
        bytes,
        lambda values: memoryview(values).toreadonly(),
        locked,
        lambda v: DLPackOnly(locked(v)),
    ],
    ids=["bytes", "memoryview", "numpy", "dlpack"],
)
def test_read_only_objects_can_be_sent_and_served_but_never_filled(engine, owner, wrap):
    thing = wrap(pattern(SMALL, seed=1))
    remote = engine.open(owner.serve())
    with pytest.raises(ferry.InvalidArgumentError):
        remote.read(thing)
    with pytest.raises(ferry.InvalidArgumentError):
        engine.register(thing, writable=True)
    remote.write(thing)
    owner.expect_pattern(seed=1)
    assert_same(engine.open(engine.register(thing).ticket).read(), pattern(SMALL, seed=1))


def test_memory_that_overlaps_itself_cannot_be_registered_as_writable(engine):
    row = np.zeros(8)
    for thing in (np.lib.stride_tricks.as_strided(row, (3, 8), (0, 8)), [row, row[4:]]):
        with pytest.raises(ferry.InvalidArgumentError):
            engine.register(thing, writable=True)
    assert engine.stats()["regions"] == 0


def test_a_list_with_one_bad_entry_registers_nothing(engine):
    data = bytearray(8)
    with pytest.raises(TypeError):
        engine.register([data, "text"])
    assert engine.stats()["regions"] == 0
    gc.collect()
    data.clear()


def test_a_resizable_object_is_pinned_while_it_is_in_use(engine, owner):
    data = bytearray(BIG)
    with engine.register(data), pytest.raises(BufferError):
        data.clear()
    remote = engine.open(owner.serve(BIG))
    with owner.frozen():
        transfer = remote.start_write(data)
        with pytest.raises(BufferError):
            data.clear()
    transfer.wait()
    data.clear()


DTYPES = [
    *("?", "i1", "u2", "i8", "f2", "f4", ">f8", "c8", "g", "M8[ms]", "m8[s]", "S5", "U3"),
    np.dtype([("id", "u1"), ("position", "f4", (3,))], align=True),
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
    ml_dtypes.int4,
]


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_every_dtype_arrives_as_itself(engine, owner, dtype):
    def make():
        return pattern(24 * np.dtype(dtype).itemsize).view(dtype).reshape(4, 6)

    remote = engine.open(owner.call(lambda site: site.engine.register(make()).ticket))
    assert remote.dtype == np.dtype(dtype)
    assert_same(remote.read(), make())
    assert_same(remote.read(engine.empty((4, 6), dtype)), make())
    assert_same(
        engine.fetch(owner.call(lambda site: site.engine.share([make()]).ticket))[0], make()
    )


@pytest.mark.parametrize(
    "name",
    [
        *(",loat32", "01", "M8[s/0]", "m8[s/4294967296]", "m8[0as]", "m8[536870912s/125]"),
        [["a", "f4,("]],
        [["a", [["b", "M8[s/0]"]]]],
        [["a", "i8", ["M8[s/0]", 1]]],
    ],
    ids=str,
)
def test_a_type_name_that_would_break_numpy_is_refused(engine, name):
    described = json.dumps({"arrays": [[[3], name, 8, False, "cpu"]], "list": False})
    remote = engine.open(engine._register(bytes(24), False, described.encode()).ticket)
    with pytest.raises(ferry.UnavailableError, match="no dtype"):
        remote.read()


@pytest.mark.parametrize("dtype", ["i4,f8", "M8[s/2]", [("m/0", "f4", (2, 3))]], ids=str)
def test_a_type_may_have_commas_and_slashes(engine, dtype):
    remote = engine.open(engine.register(engine.empty(3, dtype)).ticket)
    assert remote.read().dtype == np.dtype(dtype)


def test_arrays_of_pointers_are_refused(engine):
    for dtype in (object, [("name", object)]):
        with pytest.raises(ferry.InvalidArgumentError):
            engine.register(np.zeros(3, dtype))
        with pytest.raises(ferry.InvalidArgumentError):
            engine.empty(3, dtype)


@pytest.mark.parametrize(("address", "nbytes"), [(-1, 8), (4096, -1), (2**64 - 4, 8)])
def test_an_impossible_raw_range_is_refused(engine, address, nbytes):
    with pytest.raises((ferry.InvalidArgumentError, ferry.OutOfRangeError)):
        engine.register(ferry.Buffer(address, nbytes))


@pytest.mark.parametrize("shape", [5, (), (0,), (2, 0), [3, 4], (3, MiB)], ids=str)
def test_empty_makes_an_ordinary_aligned_array(engine, shape):
    made = engine.empty(shape, "float32")
    assert type(made) is np.ndarray
    assert (made.shape, made.dtype) == (np.empty(shape).shape, np.float32)
    assert made.flags.c_contiguous
    assert made.flags.writeable
    assert made.size == 0 or made.ctypes.data % 64 == 0


@pytest.mark.parametrize("shape", [-1, (3, -1), (-2, -2)], ids=str)
def test_empty_refuses_a_negative_size(engine, shape):
    with pytest.raises(ferry.InvalidArgumentError):
        engine.empty(shape, np.uint8)


def test_empty_raises_for_more_memory_than_can_exist(engine):
    for shape in (2**60, (2**40, 2**40)):
        with pytest.raises((MemoryError, ferry.FerryError)):
            engine.empty(shape, np.uint8)


def test_arrays_from_empty_are_distinct_and_outlive_their_engine(engine):
    sizes = [1, 100, 5000, 3 * MiB, 64, 70_000] * 5
    arrays = [engine.empty(nbytes, np.uint8) for nbytes in sizes]
    for seed, made in enumerate(arrays):
        made[:] = pattern(len(made), seed)
    views = [made[1:] for made in arrays]
    engine.close()
    del arrays, made
    gc.collect()
    for seed, view in enumerate(views):
        assert_same(view, pattern(len(view) + 1, seed)[1:])


def test_thousands_of_small_arrays_do_not_use_a_descriptor_each(engine):
    before = usage()
    arrays = [engine.empty(100, np.uint8) for _ in range(3000)]
    assert usage().descriptors - before.descriptors < len(arrays) / 20


@pytest.mark.parametrize("nbytes", [MiB, BIG])
def test_freed_arrays_are_given_back_at_both_ends(spawn, nbytes):
    def serve(site):
        site.region = site.engine.register(site.engine.empty(nbytes, np.uint8), writable=True)
        return site.region.ticket

    def copy_back(site, ticket):
        with site.engine.open(ticket) as remote:
            remote.write(remote.read(site.engine.empty(nbytes, np.uint8)))

    def held(site):
        now = usage()
        return now.descriptors + now.shared_mappings

    def rounds(count):
        for _ in range(count):
            reader.call(copy_back, owner.call(serve))
            owner.call(lambda site: site.region.close())

    owner, reader = spawn(), spawn()
    rounds(1)
    before = {child: child.call(held) for child in (owner, reader)}
    rounds(20)
    # A peer unmaps what has been freed a moment later, without being used again.
    eventually(lambda: all(child.call(held) <= count for child, count in before.items()))
