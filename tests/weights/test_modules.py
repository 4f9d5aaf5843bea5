"""Modules, optimizers and state dicts, as sources and as destinations."""

import copy
import sys
import threading

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import tensorferry as ferry


def network():
    model = nn.Sequential(nn.Embedding(10, 4), nn.BatchNorm1d(4), nn.Linear(4, 10))
    model[2].weight = model[0].weight
    return model


def assert_same_state(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def assign_data(model):
    for parameter in model.parameters():
        parameter.data = parameter.data - 0.5


def change_type(model):
    model.to(torch.bfloat16).to(torch.float32)


def load_assigning(model):
    model.load_state_dict({k: v + 1 for k, v in model.state_dict().items()}, assign=True)
    model[2].weight = model[0].weight


def from_vector(model):
    vector_to_parameters(parameters_to_vector(model.parameters()).detach() - 1, model.parameters())


REBINDINGS = pytest.mark.parametrize(
    "rebind", [assign_data, change_type, load_assigning, from_vector]
)


@REBINDINGS
def test_modules_on_both_sides_may_rebind_their_parameters(engine, reader, rebind):
    model, replica = network(), network()
    share = engine.share(model)
    subscription = reader.subscribe(share.ticket, into=replica)
    subscription.sync()
    with share.update():
        rebind(model)
    rebind(replica), assign_data(replica)
    assert subscription.sync() == 1
    assert_same_state(replica, model)
    assert replica[2].weight is replica[0].weight


@REBINDINGS
def test_a_state_dict_that_its_model_has_left_behind_is_refused(engine, rebind):
    model, replica = network(), network()
    share = engine.share(model.state_dict())
    subscription = engine.subscribe(share.ticket, into=replica.state_dict())
    subscription.sync()
    with pytest.raises(ferry.InvalidArgumentError, match="pass the module"), share.update():
        rebind(model)
    rebind(replica)
    with pytest.raises(ferry.InvalidArgumentError, match="pass the module"):
        subscription.sync()


@pytest.mark.parametrize(
    "take",
    [
        lambda model: {f"x.{k}": v for k, v in model.state_dict().items() if "2" in k},
        lambda model: {"rows": ferry.Slice(model[2].weight.data[3:], (3, 0), (10, 4))},
    ],
    ids=["renamed", "view"],
)
def test_any_tensor_that_its_model_has_left_behind_is_refused(engine, take):
    model = network()
    share = engine.share(tree := take(model))
    model.share_memory()
    share.publish()
    model.double()
    with pytest.raises(ferry.InvalidArgumentError, match="pass the module"):
        share.publish()
    tree.update(take(model))
    assert share.publish() == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_wrappers_add_nothing_to_the_names(engine):
    model, replica = network(), network()
    wrapped = nn.Sequential(model[0], torch.compile(model[1]), model[2])
    share = engine.share(nn.DataParallel(torch.compile(wrapped)))
    with share.update():
        model[1].bias = nn.Parameter(torch.ones(4))
    engine.fetch(share.ticket, into=torch.compile(replica))
    assert_same_state(replica, model)


def test_a_cast_spares_the_step_counts_of_an_optimizer(engine):
    state = {"state": {0: {"step": torch.tensor(259.0), "exp_avg": torch.ones(2)}}}
    fetched = engine.fetch(engine.share(state, dtype=torch.bfloat16).ticket)["state"][0]
    assert (fetched["step"].item(), fetched["exp_avg"].dtype) == (259, torch.bfloat16)


def test_a_state_dict_keeps_its_metadata(engine):
    state = network().state_dict()
    assert engine.fetch(engine.share(state).ticket)._metadata == state._metadata


def test_a_replaced_submodule_is_noticed(engine):
    model = network()
    share = engine.share(model)
    with share.update():
        model[1] = nn.LayerNorm(4)
        model.register_buffer("extra", torch.ones(2))
    assert list(engine.fetch(share.ticket)) == list(model.state_dict())


def test_an_entry_that_a_hook_computes_is_shared_but_not_filled(engine):
    def double(_module, state, _prefix, _metadata):
        state["weight"] = state["weight"].detach() * 2

    model = nn.Linear(2, 2)
    model.register_state_dict_post_hook(double)
    share = engine.share(model)
    with share.update(), torch.no_grad():
        model.weight.fill_(4)
    assert engine.fetch(share.ticket)["weight"].unique().tolist() == [8]
    with pytest.raises(ferry.InvalidArgumentError, match="computes 'weight'"):
        engine.fetch(share.ticket, into=model)


def test_a_background_prefetch_runs_no_hook_in_its_own_thread(engine, reader):
    replica, threads = nn.Linear(2, 2), set()
    replica.register_state_dict_pre_hook(lambda *_: threads.add(threading.current_thread()))
    subscription = reader.subscribe(engine.share(nn.Linear(2, 2)).ticket, into=replica)
    subscription.start_prefetch().wait().commit()
    assert threads == {threading.current_thread()}


def test_an_optimizer_travels_with_the_state_that_it_gains(engine):
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    share = engine.share({"model": model, "optimizer": optimizer})
    with share.update():
        model(torch.arange(5)).square().sum().backward()
        optimizer.step()
    fetched, replica = engine.fetch(share.ticket), copy.deepcopy(model)
    resumed = torch.optim.AdamW(replica.parameters(), lr=7)
    resumed.load_state_dict(fetched["optimizer"])
    assert resumed.state_dict()["param_groups"] == optimizer.state_dict()["param_groups"]
    torch.testing.assert_close(resumed.state_dict()["state"], optimizer.state_dict()["state"])


def test_autograd_notices_a_sync(engine, reader):
    replica = nn.Linear(1024, 1024)
    loss = replica(torch.ones(1024, requires_grad=True)).sum()
    reader.subscribe(engine.share(nn.Linear(1024, 1024)).ticket, into=replica).sync()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def python_calls(function):
    calls = []
    sys.setprofile(lambda _frame, event, _argument: calls.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls.count("call")


def test_python_does_no_work_for_each_tensor_once_it_has_a_plan(engine, reader):
    def calls_for(count):
        model, replica = (nn.ParameterList(torch.ones(8) for _ in range(count)) for _ in range(2))
        share = engine.share(model)
        everything = reader.subscribe(share.ticket, into=replica)
        one = reader.subscribe(share.ticket, names=["7"])

        def step():
            share.publish(), everything.sync(), one.sync()

        step(), step()
        return python_calls(step)

    assert calls_for(3000) < calls_for(30) + 100
