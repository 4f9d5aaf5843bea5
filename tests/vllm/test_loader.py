"""`--load-format tensorferry`, in a real vLLM that finds it by its entry point."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorferry as ferry
from benchmarks.harness.s3 import BUCKET, find_server, s3_server
from tensorferry._storage.serving import ServedCheckpoint
from tensorferry.integrations.vllm import register
from tests.vllm.servers import PATIENCE
from tests.vllm.tiny import llama, running, tokens_of_transformers, tokens_of_vllm, update

pytestmark = pytest.mark.timeout(PATIENCE)


def assert_loads(model, folder, **options):
    with running(folder, options) as llm:
        assert tokens_of_vllm(llm) == tokens_of_transformers(model)


def test_the_models_own_files_are_read_by_tensorferry(folder, monkeypatch):
    read, load_each = [], ferry.load_each
    monkeypatch.setattr(
        ferry, "load_each", lambda path, **options: read.append(path) or load_each(path, **options)
    )
    assert_loads(llama(0), folder)
    assert len(read) > 1
    assert read == sorted(map(str, folder.glob("*.safetensors")))


def test_a_checkpoint_in_another_folder(folder, tmp_path):
    llama(1).save_pretrained(tmp_path / "other")
    assert tokens_of_transformers(llama(1)) != tokens_of_transformers(llama(0))
    assert_loads(llama(1), folder, source=str(tmp_path / "other"))


def test_a_checkpoint_on_s3(folder, monkeypatch):
    if not (program := find_server()):
        pytest.skip("needs SeaweedFS: run `make s3-server`")
    with s3_server(program) as environment:
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        model, url = llama(1), f"s3://{BUCKET}/tiny"
        ferry.save(dict(model.named_parameters()), url, max_shard_bytes=500_000)
        assert_loads(model, folder, source=url)


def test_a_checkpoint_that_another_engine_serves(folder, tmp_path, engine):
    llama(1).save_pretrained(tmp_path / "other")
    with ServedCheckpoint(engine, tmp_path / "other") as served:
        assert_loads(llama(1), folder, source=str(served.ticket))


def test_an_older_version_of_a_share_of_numpy_arrays_with_only_a_config(tmp_path, engine):
    model = llama(1)
    model.config.save_pretrained(tmp_path)
    arrays = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    share = engine.share(arrays, name="policy", version=7)
    with share.update():
        model.load_state_dict(llama(2).state_dict())
    assert_loads(llama(1), tmp_path, source=share.url, version=7)


def test_two_workers_take_one_version_of_a_moving_share_and_then_an_update(folder, engine):
    models, stop = [llama(seed) for seed in range(1, 9)], threading.Event()
    shown = [models[0]]
    share = engine.share(lambda: shown[0].state_dict(), name="policy", keep=256)

    def publish_whenever_a_worker_begins():
        while not stop.wait(0.001):
            if any(reader.fetching == share.version for reader in share.readers()):
                shown[0] = models[(share.version + 1) % len(models)]
                share.publish()

    with ThreadPoolExecutor(1) as pool:
        publishing = pool.submit(publish_whenever_a_worker_begins)
        try:
            options = {"source": share.url, "max_bytes": 1, "timeout": PATIENCE}
            with running(folder, options, tensor_parallel_size=2) as llm:
                stop.set()
                publishing.result()
                assert share.version > 0
                assert tokens_of_vllm(llm) in map(tokens_of_transformers, models)
                update(llm, source=str(folder))
                assert tokens_of_vllm(llm) == tokens_of_transformers(llama(0))
        finally:
            stop.set()


def test_a_draft_model_keeps_its_own_checkpoint(folder, tmp_path):
    from vllm.config import ModelConfig, set_current_vllm_config
    from vllm.model_executor.model_loader import get_model_loader

    llama(1).save_pretrained(tmp_path / "draft")
    with running(folder, {"source": str(folder)}) as llm:
        config = llm.llm_engine.vllm_config
        draft = ModelConfig(str(tmp_path / "draft"), skip_tokenizer_init=True)
        with set_current_vllm_config(config):
            weights = dict(get_model_loader(config.load_config).get_all_weights(draft, None))
    assert torch.equal(weights["model.norm.weight"], llama(1).model.norm.weight)


def test_a_share_that_lacks_a_tensor_is_refused(folder, engine):
    tensors = llama(1).state_dict()
    del tensors["model.norm.weight"]
    share = engine.share(tensors, name="policy")
    with pytest.raises(ValueError, match=r"not initialized.*model\.norm\.weight"):
        assert_loads(llama(1), folder, source=share.url)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"url": "x"}, r"has \['url'\], but takes only \['source', "),
        ({"source": ""}, "source in .* is a URL, ticket or path, not ''"),
        ({"max_bytes": "1G"}, "max_bytes in .* is an integer from 1, not '1G'"),
        ({"timeout": -1}, "timeout in .* is a number of seconds, not -1"),
        ({"source": "ferry://host:1/x", "version": True}, "version in .* is an integer from 0"),
        ({"source": "folder", "version": 3}, "has a version, but its source is not a share"),
    ],
)
def test_a_bad_option_is_named(options, cause):
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader

    register()
    with pytest.raises(ferry.InvalidArgumentError, match=cause):
        get_model_loader(LoadConfig(load_format="tensorferry", model_loader_extra_config=options))
