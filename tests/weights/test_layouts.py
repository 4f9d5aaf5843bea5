"""Slices, views and casts, by the same rules from a share, a checkpoint and a message."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tensorferry as ferry
from tests.support import MiB, assert_same
from tests.weights.stamps import bytes_read

FLOATS = [
    torch.float64,
    torch.float32,
    torch.float16,
    torch.bfloat16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
]


@pytest.fixture(params=["leased", "staged", "direct", "load", "recv_tree"])
def fill(request, engine, new_site, tmp_path):
    """Moves a dict of tensors into ``into``."""
    other = new_site(transports=None if request.param == "leased" else ["tcp"]).engine

    def fetch(tree, into, **options):
        # Enough bytes for a lease.
        with engine.share({**tree, "padding": np.zeros(MiB, np.uint8)}) as share:
            whole = {**into, "padding": np.empty(MiB, np.uint8)}
            other.fetch(share.ticket, into=whole, atomic=request.param != "direct", **options)

    def load(tree, into, **options):
        ferry.save(tree, tmp_path / "model.safetensors")
        ferry.load(tmp_path / "model.safetensors", into=into, **options)

    def recv_tree(tree, into, cast=False):
        if cast:
            pytest.skip("a channel does not cast")
        with (
            engine.listen_blocking() as listener,
            engine.connect_blocking(listener.address) as sender,
            listener.accept() as receiver,
        ):
            sender.send_tree(tree)
            try:
                receiver.recv_tree(into=into)
            except ferry.InvalidArgumentError:
                assert list(receiver.recv_tree(timeout=5)) == list(tree), "the message is lost"
                raise

    return {"load": load, "recv_tree": recv_tree}.get(request.param, fetch)


@st.composite
def boxes(draw):
    shape = draw(st.lists(st.integers(1, 7), max_size=3))
    start = [draw(st.integers(0, size)) for size in shape]
    size = [draw(st.integers(0, size - low)) for size, low in zip(shape, start, strict=True)]
    return (
        shape,
        start,
        size,
        draw(st.permutations(range(len(shape)))),
        draw(st.sampled_from([1, 2, -1])),
    )


@settings(max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(boxes())
def test_any_box_lands_in_any_view(fill, box):
    shape, start, size, order, step = box
    tensor = np.arange(1, np.prod(shape, dtype=int) + 1, dtype=np.float32).reshape(shape)
    memory = np.zeros([size[axis] * abs(step) for axis in order], np.float32)
    view = memory[(*[slice(None, None, step)] * len(size), ...)].transpose(np.argsort(order))
    fill({"w": tensor}, {"w": ferry.Slice(view, start)})
    wanted = tensor[(*(slice(low, low + n) for low, n in zip(start, size, strict=True)), ...)]
    assert_same(view, wanted)
    assert np.count_nonzero(memory) == wanted.size


def test_a_fused_parameter_is_filled_through_its_views(fill):
    tree = {name: torch.randn(8, 6) for name in "qkv"}
    qkv = torch.zeros(12, 6)
    fill(tree, {name: ferry.Slice(qkv[4 * n : 4 * n + 4], (4, 0)) for n, name in enumerate(tree)})
    assert torch.equal(qkv, torch.cat([tensor[4:] for tensor in tree.values()]))


def test_a_tied_head_is_filled_by_its_embedding(fill):
    into = dict.fromkeys(["embed", "head"], np.zeros(4))
    fill({"embed": np.ones(4)}, into)
    assert into["head"].all()


def test_a_tied_source_fills_tensors_that_are_not_tied(fill):
    into = {"embed": np.zeros(4), "head": np.zeros(4)}
    fill(dict.fromkeys(into, np.ones(4)), into)
    assert into["embed"].all() and into["head"].all()


def test_equal_tensors_fill_a_tied_one(fill):
    into = dict.fromkeys(["embed", "head"], np.zeros(4))
    fill({"embed": np.ones(4), "head": np.ones(4)}, into)
    assert into["head"].all()


@pytest.mark.parametrize(
    ("misfit", "cause"),
    [
        (lambda memory: {"b": memory[:4]}, "tied in `into`, but differ"),
        (lambda memory: {"b": memory[2:6]}, "overlap in `into`"),
        (lambda memory: {"b": memory[4:8], "c": memory[8:]}, "has no 'c'"),
        (lambda memory: {"b": memory[4:8].view(np.int64)}, "int64"),
        (lambda memory: {"b": ferry.Slice(memory[4:8], [1])}, r"a box of \[4\] at \[1\]"),
        (lambda memory: {"b": ferry.Slice(memory[4:6], [0], [8])}, r"float64\[8\] in `into`"),
        (lambda memory: {"b": ferry.Slice(memory[4:6], [0, 0])}, "a box of"),
    ],
)
def test_a_misfit_is_refused_before_any_byte_changes(fill, misfit, cause):
    memory = np.zeros(12)
    with pytest.raises(ferry.InvalidArgumentError, match=cause):
        fill({"a": np.ones(4), "b": np.full(4, 2.0)}, {"a": memory[:4], **misfit(memory)})
    assert not memory.any()


def awkward_values(dtype):
    """Every value of a small type. For the others, random bits and the small types' ties."""
    if dtype.itemsize <= 2:
        bits = torch.arange(256**dtype.itemsize).to(
            {1: torch.uint8, 2: torch.int16}[dtype.itemsize]
        )
        return bits.view(dtype)
    generator = torch.Generator().manual_seed(1)
    parts = [torch.randint(256, (1 << 18,), generator=generator, dtype=torch.uint8).view(dtype)]
    for small in FLOATS[2:]:
        exact = awkward_values(small).to(dtype)
        ties = (exact[1:] + exact[:-1]) / 2
        parts += [exact, ties, *(torch.nextafter(ties, ties * k) for k in (0, 2))]
    return torch.cat(parts)


def assert_same_bits(actual, expected):
    """torch's own kernels disagree about the sign and payload of a NaN."""
    nan = expected.float().isnan()
    assert torch.equal(actual.float().isnan(), nan)
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[expected.itemsize]
    assert torch.equal(actual.view(integer)[~nan], expected.view(integer)[~nan])


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOATS, 2)), ids=str)
def test_casts_give_the_bits_that_torch_gives(engine, source, target):
    values = awkward_values(source)
    expected = values.to(target)
    assert_same_bits(engine.fetch(engine.share(values, dtype=target).ticket), expected)
    strided = torch.empty(len(values), 3, dtype=target)[:, 1]
    assert_same_bits(engine.fetch(engine.share(values).ticket, into=strided, cast=True), expected)


def test_a_cast_leaves_other_types_alone_and_must_be_asked_for(fill):
    tree = {"w": torch.randn(40, 30), "n": torch.arange(3)}
    columns = torch.zeros(40, 7, dtype=torch.bfloat16)
    into = {"w": ferry.Slice(columns, (0, 5)), "n": torch.zeros(3, dtype=torch.int64)}
    with pytest.raises(ferry.InvalidArgumentError, match="bfloat16"):
        fill(tree, into)
    fill(tree, into, cast=True)
    assert torch.equal(columns, tree["w"][:, 5:12].bfloat16())
    with pytest.raises(ferry.InvalidArgumentError, match="casts are among"):
        fill(tree, {**into, "n": torch.zeros(3)}, cast=True)


def test_a_direct_cast_of_more_than_its_bounce_buffer(engine, new_site):
    values = torch.randn(3, 5 * MiB)
    into = torch.zeros(values.shape, dtype=torch.float16)
    reader = new_site(transports=["tcp"]).engine
    reader.fetch(engine.share(values).ticket, into=into, cast=True, atomic=False)
    assert torch.equal(into, values.half())


@pytest.mark.parametrize("atomic", [True, False])
@pytest.mark.parametrize("size", [(128, 1024), (1024, 128)], ids=["rows", "columns"])
def test_only_the_bytes_of_a_slice_move(engine, reader, size, atomic):
    whole = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
    share, part = engine.share({"whole": whole, "top": whole[:8]}), np.empty(size, np.float32)
    into = {"whole": ferry.Slice(part, (0, 0))}
    reader.fetch(share.ticket, into=into, names=["whole"], atomic=atomic)
    assert_same(part, whole[: size[0], : size[1]])
    assert bytes_read(reader) == part.nbytes
    assert_same(reader.fetch(share.ticket, names=["top"])["top"], whole[:8])
    assert bytes_read(reader) == part.nbytes + whole[:8].nbytes


def test_a_part_that_no_shard_covers_is_an_error(engine, reader):
    share = engine.share({"w": ferry.Slice(np.ones((2, 4)), (2, 0), (6, 4))})
    into = np.zeros((3, 4))
    with pytest.raises(ferry.InvalidArgumentError, match="covers 4 elements of 'w'"):
        reader.fetch(share.ticket, into={"w": ferry.Slice(into, (2, 0))})
    assert not into.any()
    reader.fetch(share.ticket, into={"w": ferry.Slice(into[:2], (2, 0))})
    assert into[:2].all()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (((0,),), "lacks its tensor's shape"),
        (((3,), (4,)), "does not lie in"),
        (((-1,),), "negative"),
    ],
)
def test_a_slice_that_cannot_be_shared_is_refused(engine, arguments, cause):
    with pytest.raises(ferry.InvalidArgumentError, match=cause):
        engine.share({"w": ferry.Slice(np.ones(2), *arguments)})
