"""Buffers whose bytes would move without an error, and mean something else on arrival."""

import array
import errno

import numpy as np
import pytest

import tensorferry as ferry
from tests.storage.faults import refuse
from tests.support import BIG, KiB, MiB, assert_same, eventually, in_threads, pattern
from tests.support.channels import connected

torch = pytest.importorskip("torch")


@pytest.fixture(params=[None, ["tcp"]], ids=["local", "tcp"])
def serve(request, engine, new_site):
    peer = new_site(transports=request.param).engine
    return lambda served: peer.open(engine.register(served, writable=True).ticket)


@pytest.mark.parametrize(
    "buffer",
    [
        np.ones(4, np.float64),
        np.ones(8, np.int32),
        np.ones(8, ">f4"),
        torch.ones(8, dtype=torch.bfloat16),
        array.array("i", [1] * 8),
        [np.ones(4, np.float32), np.ones(4, np.int32)],
    ],
    ids=["wider", "same size", "byte order", "torch", "array.array", "list"],
)
def test_another_dtype_is_refused_by_every_verb(serve, buffer):
    remote = serve(served := np.zeros(8, np.float32))
    for verb in (remote.read, remote.write, remote.start_read, remote.start_write):
        with pytest.raises(ferry.InvalidArgumentError, match="holds float32 and the buffer"):
            verb(buffer)
    for verb in (remote.read_blocks, remote.write_blocks):
        with pytest.raises(ferry.InvalidArgumentError, match="view it as uint8"):
            verb(buffer, [0, 12], [0, 12], [4, 4 + 4 * isinstance(buffer, list)])
    assert not served.any()


def test_bytes_go_with_any_type_and_frameworks_share_their_types(serve):
    values = np.arange(8, dtype=np.float32)
    typed, untyped = serve(values.copy()), serve(values.view(np.uint8).copy())
    for dst in (bytearray(32), np.empty(32, np.uint8), torch.empty(8), np.empty(1, "V32")):
        assert bytes(np.asarray(typed.read(dst))) == values.tobytes()
    assert_same(untyped.read(np.empty(4, np.int64)), values.view(np.int64))


def test_a_list_is_compared_where_its_parts_meet_the_buffer(serve):
    served = [np.arange(4, dtype=np.float32), bytearray(8), np.arange(2, dtype=np.int64)]
    remote = serve(served)
    assert_same(remote.read()[2], served[2])
    assert remote.read(np.empty(3, np.int64), offset=16).tolist() == [0, 0, 1]
    with pytest.raises(ferry.InvalidArgumentError, match="holds int64"):
        remote.read(np.empty(8, np.float32))


@pytest.mark.parametrize("count", [4, MiB])
def test_a_message_of_another_dtype_is_refused_and_stays(here, count):
    ours, theirs = connected(here, here)
    values = np.arange(count, dtype=np.float32)
    sending = theirs.start_send(values)
    with pytest.raises(ferry.InvalidArgumentError, match="holds float32 and the buffer int32"):
        ours.recv(np.empty(count, np.int32))
    ours.recv(received := np.empty(4 * count, np.uint8))
    assert_same(received.view(np.float32), values)
    sending.wait()


@pytest.mark.parametrize("count", [2, MiB])
def test_a_message_of_several_dtypes_is_compared_part_by_part(here, count):
    def arrays(*dtypes):
        return [np.ones(count, dtype) for dtype in dtypes]

    ours, theirs = connected(here, here)
    sending = theirs.start_send([*arrays("f4", "f4"), bytes(4 * count), *arrays("i4")])
    for wrong in (arrays("f4", "i4", "f4", "i4"), np.ones(4 * count, "f4")):
        with pytest.raises(ferry.InvalidArgumentError, match=r"message holds (float|int)32"):
            ours.recv(wrong)
    ours.recv([floats := np.empty(3 * count, "f4"), bytearray(4 * count)])
    assert floats[: 2 * count].all() and not floats[2 * count :].any()
    sending.wait()


@pytest.mark.parametrize("transports", [None, ["tcp"]], ids=["local", "tcp"])
def test_a_receive_into_what_a_send_still_needs_is_refused(new_site, transports):
    ours, theirs = connected(new_site(transports=transports), new_site())
    values = pattern(BIG)
    sending = ours.start_send(values[:-1000])
    for receive in (ours.start_recv, theirs.recv, lambda dst: ours.exchange(b"x", dst)):
        for dst in (values, values[1000:], [bytearray(8), values[5:6]]):
            with pytest.raises(ferry.InvalidArgumentError, match="overlaps that of a pending send"):
                receive(dst)
    ours.start_recv(values[-1000:]).cancel()
    theirs.recv(received := np.empty(BIG - 1000, np.uint8))
    sending.wait()
    assert_same(received, pattern(BIG)[:-1000])
    ours.start_recv(values).cancel()


@pytest.mark.parametrize("arrived", [False, True])
def test_a_send_from_a_receive_that_was_not_waited_for_is_refused(here, arrived):
    ours, theirs = connected(here, here)
    if arrived:
        theirs.send(pattern(KiB))
        eventually(ours.probe)
    receiving = ours.start_recv(values := pattern(KiB, seed=1))
    with pytest.raises(ferry.InvalidArgumentError, match="overlaps that of a pending receive"):
        ours.send(values)
    receiving.cancel()
    ours.send(values)


def test_a_send_and_a_receive_can_interleave_in_one_array(here):
    ours, theirs = connected(here, here)
    values = pattern(MiB).reshape(-1, 2, KiB)
    sending = ours.start_send(values[:, 0])
    theirs.recv(values[:, 1])
    sending.wait()
    assert_same(values[:, 1], pattern(MiB).reshape(-1, 2, KiB)[:, 0])


def check_mappings_of_one_file(site, path, old_kernel):
    pattern(BIG).tofile(path)
    mapped, other = np.memmap(path, mode="r+"), np.memmap(path, mode="r+", offset=8 * KiB)
    remote = site.engine.open(site.engine.register(np.memmap(path), writable=True).ticket)
    file = site.engine.open_file(path, "r+")
    if old_kernel:
        refuse("ioctl", errno.ENOTTY)  # As Linux answers PROCMAP_QUERY before 6.11.
    for place in (file, remote):
        for verb in (place.read, place.write, place.start_read, place.start_write):
            for shifted in (mapped[1:], other, torch.from_numpy(other)):
                with pytest.raises(ferry.InvalidArgumentError, match="overlap"):
                    verb(shifted)
        with pytest.raises(ferry.InvalidArgumentError, match="overlap"):
            place.write_blocks(mapped, [0, 8], [8, 0], 8)
        place.read(other, 8 * KiB)
        place.read(np.memmap(path, mode="c")[1:])
        place.read(torch.from_numpy(pattern(BIG)))
        assert_same(np.asarray(mapped), pattern(BIG))
    file.write(other[:KiB])
    assert_same(np.asarray(mapped[:KiB]), pattern(BIG)[8 * KiB : 9 * KiB])


@pytest.mark.parametrize("old_kernel", [False, True])
def test_a_file_cannot_be_moved_onto_its_own_mapping_with_a_shift(spawn, tmp_path, old_kernel):
    spawn(fresh=True).call(check_mappings_of_one_file, tmp_path / "file", old_kernel)


@pytest.mark.parametrize("nbytes", [KiB, BIG])
def test_a_region_cannot_be_moved_onto_itself_with_a_shift(serve, nbytes):
    remote = serve(served := pattern(nbytes))
    for verb in (remote.read, remote.write):
        with pytest.raises(ferry.InvalidArgumentError, match="overlap"):
            verb(served[1:])
        verb(served)
    assert_same(served, pattern(nbytes))


def test_blocks_can_move_within_one_region_where_they_do_not_meet(serve):
    remote = serve(served := np.arange(8, dtype=np.uint8))
    with pytest.raises(ferry.InvalidArgumentError, match="overlap"):
        remote.read_blocks(served, [0, 2], [2, 4], 2)
    remote.read_blocks(served, [0, 4], [2, 6], 2)
    assert served.tolist() == [2, 3, 2, 3, 6, 7, 6, 7]


@pytest.mark.parametrize("nbytes", [KiB, 128 * KiB, BIG])
@pytest.mark.parametrize("transports", [None, ["tcp"]], ids=["local", "tcp"])
def test_an_exchange_in_place_swaps_the_values(new_site, transports, nbytes):
    ends = connected(new_site(transports=transports), new_site())
    arrays = [pattern(nbytes, seed) for seed in (0, 1)]
    in_threads(2, lambda side: [ends[side].exchange(arrays[side], arrays[side]) for _ in range(5)])
    assert_same(arrays[0], pattern(nbytes, seed=1))
    assert_same(arrays[1], pattern(nbytes, seed=0))


class Quantised(torch.nn.Parameter):
    def __new__(cls, scale):
        self = torch.Tensor._make_subclass(cls, torch.ones(4, dtype=torch.int8), False)
        self.scale = scale
        return self


class Intercepted(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        raise AssertionError("no operation is needed to refuse it")


class WithUnit(np.ndarray):
    __slots__ = ("unit",)


def with_unit():
    values = np.ones(4, np.int8).view(WithUnit)
    values.unit = "km"
    return values


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.ma.array(np.ones(4, np.int8), mask=[0, 1, 0, 0]),
        with_unit,
        lambda: Quantised(0.5),
        lambda: Quantised(torch.tensor(0.5)),
        lambda: torch.Tensor._make_subclass(Intercepted, torch.ones(4, dtype=torch.int8)),
    ],
    ids=["masked", "unit", "scale", "tensor of scales", "dispatch"],
)
def test_an_object_that_is_more_than_its_bytes_is_refused(here, engine, tmp_path, make):
    plain = np.ones(4, np.int8)
    remote = engine.open(engine.register(plain, writable=True).ticket)
    ferry.save({"w": plain}, path := tmp_path / "model.safetensors")
    channel, _ = connected(here, here)
    for use in (
        engine.register,
        remote.read,
        remote.write,
        channel.send,
        channel.send_tree,
        lambda odd: channel.send_many([odd]),
        lambda odd: engine.share({"w": odd}),
        lambda odd: engine.fetch(engine.share({"w": plain}).ticket, into={"w": odd}),
        lambda odd: ferry.save({"w": odd}, path),
        lambda odd: ferry.load(path, into={"w": odd}),
    ):
        with pytest.raises(ferry.InvalidArgumentError, match=r"masked|state beside|of its own"):
            use(make())


def test_a_subclass_with_only_flags_and_hooks_is_a_plain_tensor(engine):
    weight = Quantised(None)
    weight.loaded, weight.loader = True, print
    assert engine.open(engine.register(weight).ticket).read().tolist() == [1, 1, 1, 1]
    assert engine.open(engine.register(np.ones(2).view(np.recarray)).ticket).read().sum() == 2


def test_subclasses_that_are_only_their_bytes_pass(engine, tmp_path):
    class Mapped(np.memmap):
        pass

    np.ones(4).tofile(tmp_path / "file")
    weight = torch.nn.Parameter(torch.ones(4, dtype=torch.float64))
    weight.shard_dim, weight.group = 0, "decay"
    for plain in (
        Mapped(tmp_path / "file", np.float64),
        np.ones((2, 2)).view(np.matrix),
        np.ones(4).view([("mask", "f8")]).view(np.recarray),
        weight,
    ):
        remote = engine.open(engine.register(plain).ticket)
        assert remote.read(bytearray(32)) == np.ones(4).tobytes()
