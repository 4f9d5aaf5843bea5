"""Torch tensors. Most tests use two engines in this process, since torch is slow to import."""

import gc

import ml_dtypes
import numpy as np
import pytest

import tensorferry as ferry
from tests.support import MiB, assert_same, pattern

torch = pytest.importorskip("torch")

DTYPES = [
    *(torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.int64, torch.uint8, torch.uint16, torch.complex64),
]


@pytest.fixture
def other(new_site):
    return new_site().engine


def tensor(shape, dtype=torch.float32, seed=0):
    nbytes = torch.Size(shape).numel() * dtype.itemsize
    return torch.from_numpy(pattern(nbytes, seed)).clone().view(dtype).reshape(shape)


def assert_same_tensor(actual, expected):
    assert isinstance(actual, torch.Tensor)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = [torch.empty(t.shape, dtype=t.dtype).copy_(t.detach()) for t in (actual, expected)]
    assert_same(*(t.reshape(-1).view(torch.uint8).numpy() for t in bits))


def tiny_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Embedding(4096, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 4096)
    )
    model[2].weight = model[0].weight
    return model.to(torch.bfloat16)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_can_be_read_written_and_fetched(engine, other, dtype):
    served = tensor((6, 10), dtype)
    remote = engine.open(other.register(served, writable=True).ticket)
    assert_same_tensor(remote.read(), served)
    remote.write(tensor((10, 6), dtype, seed=1).T)
    assert_same_tensor(served, tensor((10, 6), dtype, seed=1).T)
    assert_same_tensor(engine.fetch(other.share({"w": served}).ticket)["w"], served)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.T,
        lambda t: t[2:, 1::3],
        lambda t: t[3, 4],
        lambda t: t[:0],
        lambda t: t[1].expand(5, 10),
    ],
    ids=["transposed", "stepped", "zero_d", "empty", "expanded"],
)
def test_views_arrive_with_their_values(engine, other, view):
    served = view(tensor((6, 10), torch.bfloat16))
    assert_same_tensor(engine.open(other.register(served).ticket).read(), served)
    assert_same_tensor(engine.fetch(other.share([served]).ticket)[0], served)


def test_a_strided_destination_keeps_its_gaps_and_an_expanded_one_is_refused(engine, other):
    remote = engine.open(other.register(tensor((6, 5))).ticket)
    whole, expected = torch.zeros(6, 10), torch.zeros(6, 10)
    with pytest.raises(ferry.InvalidArgumentError):
        remote.read(whole[0, :5].expand(6, 5))
    remote.read(whole[:, ::2])
    expected[:, ::2] = tensor((6, 5))
    assert_same_tensor(whole, expected)


def test_parameters_are_served_and_filled_in_place(engine, other):
    served, dst = (torch.nn.Parameter(tensor((4, 4), seed=seed)) for seed in (0, 1))
    assert engine.open(other.register(served).ticket).read(dst) is dst
    assert_same_tensor(dst, served)
    assert dst.requires_grad


@pytest.mark.parametrize("lazy", [torch.conj, lambda t: t.conj().imag], ids=["conj", "neg"])
def test_a_lazily_negated_tensor_is_right_or_refused(engine, other, lazy):
    src = lazy(torch.complex(torch.arange(1.0, 5), torch.arange(5.0, 9)))
    served = torch.zeros(4, dtype=src.dtype)
    remote = engine.open(other.register(served, writable=True).ticket)
    try:
        remote.write(src)
    except ferry.InvalidArgumentError:
        assert not served.any()
    else:
        assert torch.equal(served, src)


def test_tensors_without_plain_memory_are_refused(engine):
    for odd in (torch.zeros(3, device="meta"), torch.eye(3).to_sparse()):
        with pytest.raises((ferry.InvalidArgumentError, ferry.UnavailableError)):
            engine.register(odd)


@pytest.mark.parametrize("shape", [(), (0, 3), (512, 1024)], ids=str)
def test_empty_makes_a_tensor_that_peers_can_map(engine, other, shape):
    made = other.empty(shape, torch.bfloat16)
    made.copy_(torch.randn(shape))
    remote = engine.open(other.register(made).ticket)
    assert remote.transport == "mapped"
    assert_same_tensor(remote.read(), made)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("how", ["register", "share"])
def test_emptying_a_served_tensor_cannot_free_its_storage(engine, other, dtype, how):
    served = tensor((40 * MiB // dtype.itemsize,), dtype)
    expected = served.clone()
    ticket = getattr(other, how)([served]).ticket
    served.set_()
    del served
    gc.collect()
    if how == "share":
        assert_same_tensor(engine.fetch(ticket)[0], expected)
    else:
        assert_same_tensor(engine.open(ticket).read(torch.empty_like(expected)), expected)


def test_a_state_dict_arrives_with_its_ties_and_moves_them_once(engine, other):
    state = tiny_model(seed=0).state_dict()
    fetched = engine.fetch(other.share(state).ticket)
    assert list(fetched) == list(state)
    for name in state:
        assert_same_tensor(fetched[name], state[name])
    assert fetched["0.weight"].data_ptr() == fetched["2.weight"].data_ptr()
    moved = sum(counts["bytes_read"] for counts in engine.stats()["transports"].values())
    assert moved < 1.5 * state["0.weight"].nbytes


def test_a_name_with_dots_picks_an_entry_of_a_state_dict(engine, other):
    ticket = other.share({"model": tiny_model(seed=0).state_dict()}).ticket
    assert list(engine.fetch(ticket, names=["model.2.bias"])["model"]) == ["2.bias"]


def test_tied_weights_fill_a_destination_that_is_not_tied(engine, other):
    state = tiny_model(seed=0).state_dict()
    into = {name: torch.zeros_like(value) for name, value in state.items()}
    engine.fetch(other.share(state).ticket, into=into)
    for name in state:
        assert_same_tensor(into[name], state[name])


def test_weights_that_differ_cannot_fill_a_tied_destination(engine, other):
    weight = torch.zeros(4)
    ticket = other.share({"a": torch.ones(4), "b": torch.full((4,), 2.0)}).ticket
    with pytest.raises(ferry.InvalidArgumentError):
        engine.fetch(ticket, into={"a": weight, "b": weight})
    assert not weight.any()


def test_a_model_follows_a_trainer_in_another_process(engine, spawn):
    def share(site):
        site.model = tiny_model(seed=0)
        site.shared = site.engine.share(site.model.state_dict())
        return site.shared.ticket

    def step(site, seed):
        with site.shared.update():
            site.model.load_state_dict(tiny_model(seed).state_dict())

    trainer, model = spawn(fresh=True), tiny_model(seed=9)
    ticket = trainer.call(share)
    for version in (1, 2):
        trainer.call(step, version)
        engine.fetch(ticket, into=model.state_dict(), min_version=version)
        for name, expected in tiny_model(version).state_dict().items():
            assert_same_tensor(model.state_dict()[name], expected)
    assert model[2].weight is model[0].weight


def test_numpy_and_torch_exchange_bfloat16(engine, other):
    values = torch.randn(50).to(torch.bfloat16)
    into = [np.zeros(50, ml_dtypes.bfloat16)]
    engine.fetch(other.share([values]).ticket, into=into)
    assert_same(into[0].astype(np.float32), values.float().numpy())
