"""torch's storages: moved, resized and watched by autograd while we use them."""

import contextlib
import gc
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import BIG, SANITIZED, MiB, assert_same, eventually, pattern, settle
from tests.support.channels import connected
from tests.support.child import ROOT
from tests.support.resources import heap_bytes

torch = pytest.importorskip("torch")

TRANSPORTS = ["cma", "ring", "tcp"]


def patterned(nbytes=BIG, seed=0):
    return torch.from_numpy(pattern(nbytes, seed)).clone()


def assert_holds(tensor, seed=0):
    assert_same(tensor.clone().numpy(), pattern(tensor.nbytes, seed))


def assert_resizes(tensor):
    storage, nbytes = tensor.untyped_storage(), tensor.nbytes
    assert storage.resize_(0).nbytes() == 0
    storage.resize_(nbytes)
    assert tensor.fill_(3).min() == 3


def through_a_queue(tensor):
    queue = torch.multiprocessing.SimpleQueue()
    queue.put(tensor)
    queue.get()


moves = pytest.mark.parametrize("move", [torch.Tensor.share_memory_, through_a_queue])


@moves
@pytest.mark.parametrize("transport", ["mapped", *TRANSPORTS])
def test_a_region_closes_when_torch_moves_its_tensor(engine, new_site, transport, move):
    served = engine.empty(BIG, torch.uint8) if transport == "mapped" else patterned()
    served.copy_(patterned())
    region = engine.register(served, writable=True)
    remote = new_site(transports=[transport]).engine.open(region.ticket)
    remote.write(pattern(BIG, seed=1))
    move(served)
    others = [patterned(seed=2) for _ in range(4)]
    assert region.closed
    for verb in (remote.read, remote.write):
        with pytest.raises(ferry.StaleTicketError, match="shared memory"):
            verb(pattern(BIG, seed=3))
    assert served.is_shared()
    assert_holds(served, seed=1)
    for other in others:
        assert_holds(other, seed=2)


def test_a_numpy_view_of_a_tensor_is_held_like_the_tensor(engine):
    tensor = patterned()
    array = tensor.numpy()[8:]
    remote = engine.open(engine.register(array).ticket)
    tensor.share_memory_()
    with pytest.raises(ferry.StaleTicketError):
        remote.read()
    with pytest.raises(ferry.InvalidArgumentError, match="has been freed"):
        engine.register(array)


class Exporter:
    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)


ALIASES = {
    "numpy from dlpack": np.from_dlpack,
    "torch from dlpack": torch.from_dlpack,
    "torch from a capsule": lambda t: torch.from_dlpack(t.__dlpack__()),
    "torch from numpy": lambda t: torch.from_numpy(t.numpy()),
    "wrapper": Exporter,
    "chain": lambda t: memoryview(torch.from_numpy(np.from_dlpack(t)[:]).numpy()),
}


@pytest.mark.parametrize("kind", ALIASES)
def test_an_alias_of_a_tensor_is_held_like_the_tensor(engine, kind):
    tensor = patterned()
    alias = ALIASES[kind](tensor[8:])
    remote = engine.open(engine.register(alias).ticket)
    assert_same(remote.read(np.empty(BIG - 8, np.uint8)), pattern(BIG)[8:])
    tensor.share_memory_()
    with pytest.raises(ferry.StaleTicketError):
        remote.read()
    if kind != "wrapper":  # It exports the new memory.
        with pytest.raises(ferry.InvalidArgumentError, match="has been freed"):
            engine.register(alias)


def test_a_region_also_closes_when_the_alias_itself_moves(engine):
    alias = torch.from_dlpack(tensor := patterned())
    regions = engine.register(alias), engine.register(tensor)
    alias.share_memory_()
    assert [region.closed for region in regions] == [True, False]


def test_a_tensor_that_is_already_shared_stays_served_and_shared(engine):
    served = patterned().share_memory_()
    remote = engine.open(engine.register(served).ticket)
    address = served.data_ptr()
    through_a_queue(served)
    assert served.is_shared() and served.data_ptr() == address
    assert_holds(remote.read())


def test_a_share_serves_a_moved_model_again_from_its_next_update(engine):
    state = {"w": patterned()}
    share, snapshots = engine.share(state, snapshot=False), engine.share(state)
    state["w"].share_memory_()
    assert_holds(engine.fetch(snapshots.ticket)["w"])
    with pytest.raises(ferry.StaleTicketError, match="shared memory"):
        engine.fetch(share.ticket, timeout=0.5)
    with share.update():
        pass
    assert_holds(engine.fetch(share.ticket)["w"])


def test_a_pending_write_sends_what_its_moved_source_held(new_site, owner):
    remote, source = new_site(transports=["tcp"]).engine.open(owner.serve(BIG)), patterned(seed=1)
    with owner.frozen():
        writing = remote.start_write(source)
        source.share_memory_()
        others = [patterned(seed=2) for _ in range(4)]
    writing.wait()
    owner.expect_pattern(seed=1)
    assert_holds(others[0], seed=2)


def test_a_pending_read_into_a_moved_tensor_fails_and_notifies_nobody(new_site, owner):
    remote, dst = new_site(transports=["tcp"]).engine.open(owner.serve(BIG)), patterned(seed=1)
    with owner.frozen():
        reading = remote.start_read(dst, notify=b"read")
        dst.share_memory_()
    with pytest.raises(ferry.InvalidArgumentError, match="moved the tensor's storage"):
        reading.wait()
    assert not owner.call(lambda site: site.engine.notifications())


def test_a_read_that_races_a_move_is_right_or_fails(engine, owner):
    remote = engine.open(owner.serve(8 * MiB))
    for _ in range(20):
        reading = remote.start_read(dst := torch.zeros(8 * MiB, dtype=torch.uint8))
        dst.share_memory_()
        with contextlib.suppress(ferry.InvalidArgumentError):
            assert_holds(reading.wait())


@pytest.mark.parametrize("nbytes", [100, BIG])
def test_a_pending_receive_into_a_moved_tensor_consumes_nothing(here, nbytes):
    ours, theirs = connected(here, here)
    receiving = ours.start_recv(dst := patterned(nbytes, seed=1))
    dst.share_memory_()
    sending = theirs.start_send(pattern(nbytes))
    with pytest.raises(ferry.InvalidArgumentError, match="moved"):
        receiving.wait()
    assert ours.recv(dst) == sending.wait()
    assert_holds(dst)


@pytest.fixture
def uses(here, tmp_path):
    """Every way to read a tensor, every way to fill one, and every way to make one."""
    engine, path = here.engine, tmp_path / "model.safetensors"
    remote = engine.open(engine.register(patterned().view(torch.int8), writable=True).ticket)
    share = engine.share({"w": patterned().view(torch.int8)})
    ferry.save({"w": patterned().view(torch.int8)}, path)
    file = engine.open_file(tmp_path / "bytes", "w")
    file.write(pattern(BIG))
    ours, theirs = connected(here, here)

    def fed(receive, tree=False):
        def use(tensor):
            source = patterned().view(torch.int8)
            sending = pool.submit(theirs.send_tree if tree else theirs.send, source)
            result = receive(tensor)
            sending.result()
            return result

        return use

    def served(tensor):
        with engine.register(tensor, writable=True) as region:
            engine.open(region.ticket).write(pattern(BIG))

    with ThreadPoolExecutor(1) as pool:
        yield {
            "reading": [
                remote.write,
                file.write,
                lambda t: remote.start_write(t).wait(),
                lambda t: (handle := file.start_write(t), file.sync(), handle),
                lambda t: ferry.save({"w": t}, tmp_path / "saved"),
                lambda t: engine.register(t).close(),
                lambda t: engine.share({"w": t}).close(),
                lambda t: (pool.submit(theirs.recv, bytearray(BIG)), ours.send(t)),
                lambda t: (pool.submit(theirs.recv_tree), ours.send_tree(t)),
            ],
            "filling": [
                remote.read,
                file.read,
                served,
                lambda t: remote.read(t[:64]),
                lambda t: remote.start_read_blocks(t, [0], [8], 8).wait(),
                lambda t: ferry.load(path, into={"w": t}),
                lambda t: engine.fetch(share.ticket, into={"w": t}),
                fed(ours.recv),
                fed(lambda t: ours.recv_tree(into=t), tree=True),
            ],
            "making": [
                lambda _: remote.read(),
                lambda _: ferry.load(path)["w"],
                lambda _: engine.fetch(share.ticket)["w"],
                lambda _: engine.empty(BIG, torch.int8),
                lambda _: engine.empty(8, torch.int8),
                fed(lambda _: ours.recv_tree(), tree=True),
            ],
        }


def test_a_storage_can_be_resized_after_any_call(uses):
    gc.disable()
    try:
        for use in uses["reading"] + uses["filling"]:
            result = use(tensor := torch.zeros(BIG, dtype=torch.int8))
            assert_resizes(tensor)
            del result
    finally:
        gc.enable()


def test_the_tensors_that_we_make_can_be_resized(uses):
    for make in uses["making"]:
        assert_resizes(make(None))


resizes = pytest.mark.parametrize(
    "resize",
    [
        lambda t: t.untyped_storage().resize_(0),
        lambda t: t.untyped_storage().resize_(64),
        lambda t: t.resize_(4 * BIG),
    ],
    ids=["free", "shrink", "grow"],
)


@resizes
def test_a_resize_closes_the_regions_of_a_tensor_and_keeps_its_values(engine, resize):
    tensor = patterned()
    regions = [engine.register(tensor, writable=True), engine.register(tensor[5:])]
    remote = engine.open(regions[0].ticket)
    remote.write(pattern(BIG, seed=1))
    resize(tensor)
    assert all(region.closed for region in regions)
    with pytest.raises(ferry.StaleTicketError):
        remote.write(pattern(BIG, seed=2))
    kept = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())[:BIG]
    assert_same(kept.clone().numpy(), pattern(BIG, seed=1)[: len(kept)])
    assert_resizes(tensor)


@resizes
def test_a_resize_fails_a_pending_read_and_leaves_a_pending_write_its_values(
    new_site, owner, resize
):
    remote = new_site(transports=["tcp"]).engine.open(owner.serve(BIG))
    source, dst = patterned(seed=1), patterned(seed=2)
    with owner.frozen():
        writing, reading = remote.start_write(source), remote.start_read(dst)
        resize(source), resize(dst)
        others = [patterned(seed=3) for _ in range(4)]
    writing.wait()
    owner.expect_pattern(seed=1)
    with pytest.raises(ferry.InvalidArgumentError, match="moved the tensor's storage"):
        reading.wait()
    for other in others:
        assert_holds(other, seed=3)


def test_a_read_that_races_a_resize_is_right_or_fails(engine, owner):
    remote = engine.open(owner.serve(8 * MiB))
    for _ in range(20):
        reading = remote.start_read(dst := torch.zeros(8 * MiB, dtype=torch.uint8))
        dst.resize_(9 * MiB)
        with contextlib.suppress(ferry.InvalidArgumentError):
            assert_holds(reading.wait()[: 8 * MiB])


def test_a_storage_can_be_resized_while_an_error_is_alive(tmp_path):
    tensor = patterned()
    with pytest.raises(FileNotFoundError) as caught:
        ferry.save({"w": tensor}, tmp_path / "missing" / "model.safetensors")
    assert_resizes(tensor)
    assert caught.value.__traceback__


@pytest.mark.skipif(SANITIZED, reason="a sanitizer keeps freed memory and its shadow")
@pytest.mark.parametrize("holder", ["region", "share", "finished handle"])
def test_a_resize_frees_the_memory_at_once_if_nothing_is_in_flight(engine, holder):
    tensor, served = torch.ones(64 * MiB, dtype=torch.uint8), np.full(64 * MiB, 2, np.uint8)
    if holder == "finished handle":
        kept = engine.open(engine.register(served, writable=True).ticket).start_write(tensor)
        eventually(lambda: served[-1] == 1 and served.max() == 1)
        settle()
    else:
        kept = engine.register(tensor) if holder == "region" else engine.share({"w": tensor})
    before = heap_bytes()
    tensor.untyped_storage().resize_(0)
    assert before - heap_bytes() > 48 * MiB, kept


@pytest.mark.parametrize("shared", [False, True])
def test_the_lock_that_numpy_takes_during_a_hold_outlasts_it(engine, shared):
    tensor = patterned().share_memory_() if shared else patterned()
    with engine.register(tensor):
        array = tensor.numpy()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    assert_same(array, pattern(BIG))


def test_a_storage_that_numpy_has_locked_stays_locked(engine):
    tensor = patterned()
    tensor.numpy()
    engine.register(tensor).close()
    assert not tensor.untyped_storage().resizable()


def test_autograd_notices_every_write_and_no_read(uses):
    for kind in ("reading", "filling"):
        for use in uses[kind]:
            tensor = torch.zeros(BIG, dtype=torch.int8)
            loss = (torch.ones(1, requires_grad=True) * tensor[:1]).sum()
            use(tensor)
            with (
                pytest.raises(RuntimeError, match="modified by an inplace operation")
                if kind == "filling"
                else contextlib.nullcontext()
            ):
                loss.backward()


def test_a_peer_changes_the_version_of_only_the_tensors_that_it_writes(engine):
    tensors = [torch.zeros(4) for _ in range(3)]
    remote = engine.open(engine.register(tensors, writable=True).ticket)
    with pytest.raises(ferry.OutOfRangeError):
        remote.read(tensors[0], offset=1000)
    remote.write(np.ones(4, np.float32), offset=16)
    assert [tensor._version > 0 for tensor in tensors] == [False, True, False]


def test_inference_tensors_have_no_version_and_can_be_filled(engine):
    with torch.inference_mode():
        dst = torch.zeros(BIG, dtype=torch.uint8)
    assert_holds(engine.open(engine.register(patterned()).ticket).read(dst))


def test_our_declarations_agree_with_torchs_headers(tmp_path):
    (source := tmp_path / "check.cpp").write_text("""
        #include <c10/core/TensorImpl.h>
        #include "python/torch_abi.hpp"
        namespace ours = ferry::python::torch_abi;
        using Counter = c10::VariableVersion::VersionCounter;
        static_assert(offsetof(c10::StorageImpl, data_ptr_) == offsetof(ours::Storage, block));
        static_assert(sizeof(c10::detail::UniqueVoidPtr) == sizeof(ours::Block));
        static_assert(offsetof(c10::StorageImpl, size_bytes_) == offsetof(ours::Storage, nbytes));
        static_assert(offsetof(c10::StorageImpl, resizable_) == offsetof(ours::Storage, resizable));
        static_assert(offsetof(c10::TensorImpl, version_counter_) ==
                      offsetof(ours::Tensor, version_counter));
        static_assert(offsetof(Counter, version_) == offsetof(ours::VersionCounter, version));
    """)
    folders = [Path(torch.__file__).parent / "include", ROOT / "native"]
    flags = ["-std=c++20", "-fsyntax-only", "-fno-access-control", "-w"]
    compiler = ["c++", *flags, *(f"-I{folder}" for folder in folders), source]
    result = subprocess.run(compiler, capture_output=True, text=True, env={"PATH": "/usr/bin:/bin"})
    assert result.returncode == 0, result.stderr
