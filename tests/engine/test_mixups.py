"""Buffers whose bytes would move without an error, and mean something else on arrival."""

import array

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import BIG, KiB, MiB, assert_same, in_threads, pattern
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
