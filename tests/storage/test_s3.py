"""Checkpoints on a real S3 server, with made-up credentials."""

import itertools
import os
import signal
import ssl
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.numpy import load as parse

import tensorferry as ferry
from benchmarks.harness.s3 import BUCKET, client_for, find_server, s3_server
from tensorferry._storage.serving import ServedCheckpoint
from tests.storage.forms import firsts
from tests.storage.s3_proxy import proxy_for
from tests.support import MiB, assert_same, pattern, promptly
from tests.support.etcd import certificate
from tests.weights.ranks import started

pytestmark = pytest.mark.xdist_group("s3")


@pytest.fixture(scope="module")
def server():
    if not (program := find_server()):
        pytest.skip("needs SeaweedFS: run `make s3-server`")
    with s3_server(program) as environment:
        yield environment


@pytest.fixture
def s3(server, monkeypatch):
    """botocore's own client, once the environment leads to the server and nowhere else."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in server.items():
        monkeypatch.setenv(name, value)
    return client_for(server)


@pytest.fixture
def key(s3):
    return f"run {uuid.uuid4().hex[:8]}/é+model"


@pytest.fixture
def url(key):
    return f"s3://{BUCKET}/{key}"


@pytest.fixture
def proxy(s3, server, monkeypatch):
    with proxy_for(server["AWS_ENDPOINT_URL"]) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield proxy


def weights(nbytes=4 * MiB, seed=0):
    return {"w": pattern(nbytes, seed).reshape(256, -1), "none": pattern(0), "b": pattern(7, seed)}


def assert_weights(tensors, nbytes=4 * MiB, seed=0):
    assert sorted(tensors) == ["b", "none", "w"]
    for name, values in weights(nbytes, seed).items():
        assert_same(tensors[name], values)


def keys_under(s3, key):
    listed = s3.list_objects_v2(Bucket=BUCKET, Prefix=f"{key}/").get("Contents", [])
    return [entry["Key"].removeprefix(f"{key}/") for entry in listed]


@pytest.mark.parametrize("nbytes", [256, 33 * MiB], ids=["one part", "multipart"])
def test_a_saved_object_is_a_safetensors_file_and_loads_again(s3, key, url, nbytes):
    ferry.save(weights(nbytes), url)
    assert_weights(parse(s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()), nbytes)
    assert_weights(ferry.load(url, "numpy"), nbytes)
    assert_weights(dict(ferry.load_each(url, "numpy", max_bytes=MiB)), nbytes)


def test_slices_views_and_casts_read_only_their_ranges(proxy, url):
    state = {name: torch.randn(1024, 1024) for name in ("rows", "columns", "turned", "other")}
    ferry.save(state, url)
    rows, columns = torch.empty(256, 1024), torch.empty(1024, 100, dtype=torch.bfloat16)
    proxy.requests.clear()
    ferry.load(url, into={"rows": ferry.Slice(rows, (256, 0))})
    ranges = [asked.removeprefix("bytes=").split("-") for _, _, asked in proxy.requests]
    assert sum(int(last) + 1 - int(first) for first, last in ranges) < 1.3 * rows.nbytes
    into = {"columns": ferry.Slice(columns, (0, 7)), "turned": torch.empty(1024, 1024).T}
    ferry.load(url, into=into, cast=True)
    assert torch.equal(rows, state["rows"][256:512]) and torch.equal(
        into["turned"], state["turned"]
    )
    assert torch.equal(columns, state["columns"][:, 7:107].bfloat16())


def test_a_folder_is_replaced_whole_and_served_with_its_other_files(s3, key, url, engine):
    ferry.save(weights(), f"{url}/model.safetensors")
    s3.put_object(Bucket=BUCKET, Key=f"{key}/config.json", Body=b"{}")
    for seed in (1, 2):
        ferry.save(weights(seed=seed), url, max_shard_bytes=MiB)
        assert_weights(ferry.load(url, "numpy"), seed=seed)
        assert len(keys_under(s3, key)) == 4
    with ServedCheckpoint(engine, f"{url}/") as served:
        assert served.others == ["config.json"]
        assert_same(engine.fetch(served.ticket)["b"].numpy(), pattern(7, 2))


def test_the_ranks_of_a_group_save_to_it(server, url, tmp_path):
    def save(site):
        os.environ.update(server)
        own = np.full((4, 3), site.rank, np.uint8)
        tree = {name: ferry.Slice(own, (0, 3 * site.rank), (4, 6)) for name in "ab"}
        ferry.save(tree, url, group=dist.group.WORLD)

    with started(2, tmp_path) as ranks:
        ranks.run(save)
    assert ferry.load(url)["b"].tolist() == [[0, 0, 0, 1, 1, 1]] * 4


def test_a_listing_of_several_pages_is_read_to_its_end(s3, key, url):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: s3.put_object(Bucket=BUCKET, Key=f"{key}/log{n}"), range(1001)))
    ferry.save(weights(256), f"{url}/model.safetensors")
    assert_weights(ferry.load(url, "numpy"), 256)


@pytest.mark.parametrize("fault", ["SlowDown", "InternalError", "cut", "silence"])
def test_transient_faults_are_retried(proxy, url, fault):
    def hook(request):
        place = request.command, request.path.partition("X-Amz")[0], request.headers.get("Range")
        if place in failed:
            return False
        failed.add(place)
        request.cut = fault == "cut" and request.command == "GET"
        if fault in ("cut", "silence"):
            request.close_connection = not request.cut
            return not request.cut
        return request.refuse(503 if fault == "SlowDown" else 500, fault)

    failed, proxy.hook = set(), hook
    ferry.save(weights(17 * MiB), url)
    assert_weights(ferry.load(url, "numpy"), 17 * MiB)
    assert len(failed) > 10


def test_a_lasting_fault_ends_with_its_cause(proxy, url):
    ferry.save(weights(), url)
    proxy.hook = lambda request: "If-Match" in request.headers and request.refuse(503, "SlowDown")
    with (
        promptly(20),
        pytest.raises(ferry.FileError, match="6 times: the server said 503 SlowDown"),
    ):
        ferry.load(url)


@pytest.mark.parametrize("change", ["replace", "replace_unchecked", "remove"])
def test_an_object_that_changes_during_a_load_raises(s3, proxy, key, url, change):
    def hook(request):
        with lock:
            if "If-Match" in request.headers and next(reads) == 2:
                if change == "remove":
                    s3.delete_object(Bucket=BUCKET, Key=key)
                else:
                    s3.put_object(Bucket=BUCKET, Key=key, Body=other)
        if change == "replace_unchecked":
            del request.headers["If-Match"]

    ferry.save(weights(seed=1), url)
    other = s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()
    ferry.save(weights(), url)
    lock, reads, proxy.hook = threading.Lock(), itertools.count(), hook
    with pytest.raises(ferry.CheckpointError, match="replaced or removed"):
        ferry.load(url)


def test_a_server_that_ignores_ranges_is_refused(proxy, url):
    ferry.save(weights(), url)
    proxy.hook = lambda request: request.headers.__delitem__("Range")
    with pytest.raises(ferry.FileError, match="another range"):
        ferry.load(url)


def test_a_failed_save_leaves_the_old_checkpoint_and_no_upload(s3, proxy, key, url):
    old = {name: np.ones(9, np.uint8) for name in "ab"}
    ferry.save(old, url, max_shard_bytes=9)
    before = keys_under(s3, key)
    proxy.hook = lambda request: (
        "partNumber=2" in request.path and request.refuse(403, "AccessDenied")
    )
    with pytest.raises(ferry.AccessDeniedError):
        ferry.save({"a": pattern(9), "b": pattern(17 * MiB)}, url, max_shard_bytes=9)
    assert keys_under(s3, key) == before
    assert s3.list_multipart_uploads(Bucket=BUCKET).get("Uploads", []) == []
    assert firsts(ferry.load(url, "numpy")) == {"a": 1, "b": 1}


def test_ctrl_c_ends_a_stalled_load_and_nothing_lands_later(proxy, url):
    def hook(request):
        if "If-Match" in request.headers:
            if next(reads) == 0:
                os.kill(os.getpid(), signal.SIGINT)
            resume.wait(20)

    ferry.save(weights(), url)
    into = {name: np.zeros_like(values) for name, values in weights().items()}
    reads, resume, proxy.hook = itertools.count(), threading.Event(), hook
    with promptly(), pytest.raises(KeyboardInterrupt):
        ferry.load(url, into=into)
    resume.set()
    time.sleep(0.5)
    assert not into["w"].any()


@pytest.mark.parametrize("verb", ["load", "save"])
@pytest.mark.parametrize(
    ("variables", "bucket", "kind", "cause"),
    [
        ({"AWS_ACCESS_KEY_ID": "other"}, BUCKET, PermissionError, "no such access key"),
        ({"AWS_SECRET_ACCESS_KEY": "other"}, BUCKET, PermissionError, "secret key is wrong"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, BUCKET, PermissionError, "denied"),
        ({"AWS_PROFILE": "absent"}, BUCKET, OSError, "absent"),
        ({}, "", ValueError, "names no bucket"),
    ],
)
def test_a_wrong_setting_is_named(s3, monkeypatch, verb, variables, bucket, kind, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    url = f"s3://{bucket}/model"
    with pytest.raises(kind, match=cause) as raised:
        ferry.load(url) if verb == "load" else ferry.save({}, url)
    assert isinstance(raised.value, ferry.FerryError)


def test_what_is_missing_is_named(url):
    with pytest.raises(FileNotFoundError, match="no bucket named 'absent'"):
        ferry.load("s3://absent/model")
    with pytest.raises(ferry.CheckpointError, match="no such object or folder"):
        ferry.load(url)
    with pytest.raises(ferry.InvalidArgumentError, match="gs:// is not supported"):
        ferry.load("gs://models/model")


def test_a_wrong_region_is_named(proxy, url):
    """SeaweedFS has no regions, so the answer is the one that AWS documents."""
    moved = [("x-amz-bucket-region", "eu-west-3")]
    proxy.hook = lambda request: request.refuse(301, "PermanentRedirect", moved)
    with pytest.raises(ferry.FileError, match="in the region eu-west-3: set AWS_REGION"):
        ferry.load(url)


def test_https_checks_the_certificate(server, url, tmp_path, monkeypatch):
    files, tls = certificate(tmp_path, "s3"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(files[1], files[2])
    ferry.save(weights(), url)
    with proxy_for(server["AWS_ENDPOINT_URL"], tls) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        with pytest.raises(ferry.FileError, match="AWS_CA_BUNDLE"):
            ferry.load(url)
        monkeypatch.setenv("AWS_CA_BUNDLE", files[0])
        assert_weights(ferry.load(url, "numpy"))
