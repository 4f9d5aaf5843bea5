"""The weight-transfer backend in a real vLLM: whole versions, bounded memory and failures."""

import weakref

import pytest

import tensorferry as ferry
from tensorferry._weights.subscription import Subscription
from tests.support import KiB
from tests.vllm.servers import PATIENCE
from tests.vllm.tiny import Client, llama, running, tokens_of_transformers, tokens_of_vllm, update

pytestmark = pytest.mark.timeout(PATIENCE)


@pytest.fixture
def llm(folder):
    with running(folder) as llm:
        yield llm


def watch_stream(monkeypatch, on_tensor):
    """Call `on_tensor` as each tensor of a share reaches vLLM."""
    tensors = Subscription.tensors

    def watched(*arguments, **options):
        for name, tensor in tensors(*arguments, **options):
            on_tensor(name, tensor)
            yield name, tensor

    monkeypatch.setattr(Subscription, "tensors", watched)


def assert_refuses_to_run(llm, cause):
    """Asked directly, since an error in a step ends vLLM's engine."""
    with pytest.raises(ferry.UnavailableError, match=f"may mix two versions.*{cause}"):
        llm.apply_model(lambda model: model.compute_logits(None))


def assert_recovers(llm, engine):
    with engine.share(llama(2)) as share:
        update(llm, source=str(share.ticket), version=0)
    assert tokens_of_vllm(llm) == tokens_of_transformers(llama(2))


def test_a_trainer_of_one_process_sends_version_after_version(llm):
    from vllm.distributed.weight_transfer import ModuleSource, WeightTransferTrainerFactory

    from tensorferry.integrations.vllm.trainer import FerryTrainerInitInfo

    model = llama(0)
    # vLLM has made torch's default group in this process, with one rank.
    sender = WeightTransferTrainerFactory.trainer_init(
        FerryTrainerInitInfo(rank=0, version=40), client=Client(llm), source=ModuleSource(model)
    )
    for seed in (1, 2):
        model.load_state_dict(llama(seed).state_dict())
        sender.send_weights()
        assert tokens_of_vllm(llm) == tokens_of_transformers(llama(seed))
    assert llm.get_weight_version() == "42"
    sender.shutdown()
    assert sender.share.closed


def test_a_worker_holds_a_few_tensors_at_a_time(tmp_path, engine, monkeypatch):
    llama(0, num_hidden_layers=24).save_pretrained(tmp_path)
    model, held, peaks = llama(1, num_hidden_layers=24), {}, []

    def count(name, tensor):
        held[name] = tensor.nbytes
        weakref.finalize(tensor, held.pop, name)
        peaks.append(sum(held.values()))

    watch_stream(monkeypatch, count)
    share = engine.share(model)
    with running(tmp_path) as llm:
        update(llm, source=str(share.ticket), version=0, max_bytes=512 * KiB)
        assert tokens_of_vllm(llm) == tokens_of_transformers(model)
    assert len(peaks) == len(model.state_dict())
    assert max(peaks) < 1024 * KiB < sum(p.nbytes for p in model.parameters()) / 10


def test_an_update_that_cannot_begin_leaves_the_old_weights_serving(llm, engine, tmp_path):
    share = engine.share(llama(1), name="policy", version=5)
    for update_info, error, cause in [
        ({}, ferry.InvalidArgumentError, "needs a source"),
        ({"source": share.url}, ferry.InvalidArgumentError, "needs the share's version"),
        ({"source": share.url, "version": 4}, ferry.VersionDroppedError, "not hold version 4"),
        ({"source": share.url + "x", "version": 5, "timeout": 1}, ferry.FerryError, "policyx"),
        ({"source": str(share.ticket)[:-9], "version": 5}, ferry.InvalidTicketError, "cut short"),
        ({"source": str(tmp_path / "absent")}, ferry.FerryError, "absent"),
    ]:
        with pytest.raises(error, match=cause):
            update(llm, **update_info)
        assert tokens_of_vllm(llm) == tokens_of_transformers(llama(0))
    llm.start_weight_update()  # As a trainer does that then dies.
    assert tokens_of_vllm(llm) == tokens_of_transformers(llama(0))
    llm.finish_weight_update()
    assert_recovers(llm, engine)


def test_a_model_whose_trainer_dies_midway_runs_only_after_another_update(
    llm, spawn, engine, monkeypatch
):
    def share(site, arrays):
        site.shared = site.engine.share(arrays)
        return str(site.shared.ticket)

    # Over tcp, since a snapshot that the worker has mapped outlives its trainer.
    trainer = spawn(fresh=True, transports=["tcp"])
    ticket = trainer.call(share, {name: x.numpy() for name, x in llama(1).state_dict().items()})
    with monkeypatch.context() as patch:
        watch_stream(patch, lambda name, _: "1.self_attn.k_proj" in name and trainer.kill())
        with pytest.raises(ferry.PeerLostError):
            update(llm, source=ticket, version=0, max_bytes=1)
    assert_refuses_to_run(llm, "failed with .*Error")
    assert_recovers(llm, engine)


@pytest.mark.parametrize(
    ("name", "rows", "cause"),
    [
        ("model.norm.weight", None, r"lacks tensors of \['model.norm'\]"),
        ("model.layers.1.self_attn.k_proj.weight", None, "lacks tensors of .*1.self_attn.qkv_proj"),
        ("model.layers.1.self_attn.k_proj.weight", 3, "exceeds dimension size"),
    ],
    ids=["no-layer", "no-part-of-a-fused-layer", "wrong-shape"],
)
def test_a_version_that_does_not_fit_the_model_is_an_error(llm, engine, name, rows, cause):
    tensors = llama(1).state_dict()
    if rows is None:
        del tensors[name]
    else:
        tensors[name] = tensors[name][:rows].clone()
    share = engine.share(tensors)
    with pytest.raises((ferry.InvalidArgumentError, RuntimeError), match=cause):
        update(llm, source=str(share.ticket), version=0)
    assert_refuses_to_run(llm, cause)
    assert_recovers(llm, engine)
