"""Transfers beside running kernels, and beside the capture of CUDA graphs."""

import time

import pytest

import tensorferry as ferry
from tests.gpu.tensors import LONG_KERNEL, holds, on_gpu, serve
from tests.support import BIG


@pytest.fixture
def owner(spawn, transport):
    return spawn(transports=[transport])


@pytest.fixture
def engine(new_site, transport):
    return new_site(transports=[transport]).engine


@pytest.fixture
def remote(torch, engine, owner):
    return engine.open(owner.call(serve))


@pytest.fixture(params=["default", "side"])
def stream(request, torch):
    return torch.cuda.Stream() if request.param == "side" else torch.cuda.default_stream()


def test_a_transfer_follows_the_kernels_of_its_stream(torch, remote, owner, stream):
    with torch.cuda.stream(stream):
        tensor, values = on_gpu(seed=1), on_gpu(seed=2)
        torch.cuda._sleep(LONG_KERNEL)
        tensor.copy_(values)
        writing = remote.start_write(tensor)
        assert not (writing.done() or stream.query())
        writing.wait()
        torch.cuda._sleep(LONG_KERNEL // 4)
        tensor.zero_()
        assert holds(remote.read(tensor), 2)
    assert owner.call(lambda site: holds(site.served, 2))


def test_a_long_kernel_counts_towards_the_timeout(torch, remote, owner):
    tensor = on_gpu(seed=1)
    torch.cuda._sleep(LONG_KERNEL)
    with pytest.raises(ferry.TransferTimeoutError, match="on its stream"):
        remote.write(tensor, timeout=0.02)
    torch.cuda.synchronize()
    assert owner.call(lambda site: holds(site.served))


def test_an_owner_serves_while_it_captures_a_graph(torch, spawn, engine, transport):
    """By default, a capture fails if any thread of its process allocates or waits."""

    def begin(site):
        import torch

        site.graph, site.counter = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
        site.capture = torch.cuda.graph(site.graph)
        site.capture.__enter__()
        site.counter += 1

    def end(site):
        site.counter += 1
        site.capture.__exit__(None, None, None)
        site.graph.replay()
        return site.counter.item()

    owner = spawn(fresh=True, transports=[transport])
    ticket = owner.call(serve)
    owner.call(begin)
    remote = engine.open(ticket)
    remote.write(on_gpu(seed=1))
    assert holds(remote.read(), 1)
    time.sleep(1.5)  # The owner lets go of our memory.
    assert owner.call(end) == 2


def test_a_started_transfer_goes_on_while_its_process_captures_a_graph(
    torch, spawn, owner, transport
):
    def run(site, ticket):
        import torch

        remote, dst = site.engine.open(ticket), torch.empty(BIG, dtype=torch.uint8, device="cuda")
        graph, counter = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
        counter += 1
        torch.cuda._sleep(LONG_KERNEL)
        reading = remote.start_read(dst)
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin()
            counter += 1
            reading.wait()
            graph.capture_end()
        graph.replay()
        return holds(dst), counter.item()

    assert spawn(fresh=True, transports=[transport]).call(run, owner.call(serve)) == (True, 2)


def test_a_transfer_within_a_capture_is_refused_and_spares_the_graph(torch, remote):
    dst, graph, counter = on_gpu(seed=1), torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with torch.cuda.graph(graph):
        counter += 1
        with pytest.raises(ferry.InvalidArgumentError, match="captured in a CUDA graph"):
            remote.read(dst)
    graph.replay()
    assert counter.item() == 1
    assert holds(remote.read(dst))
