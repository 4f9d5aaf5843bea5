"""Memory that a real allocator frees, reuses or cannot export."""

import pytest

import tensorferry as ferry
from tests.gpu.tensors import holds, on_gpu, serve
from tests.support import BIG, HUGE, SMALL


@pytest.mark.parametrize("setting", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_memory_without_an_ipc_handle_stays_on_the_device(torch, spawn, engine, here, setting):
    def use(site, ticket):
        remote = site.engine.open(ticket)
        remote.write(on_gpu(HUGE, 2))
        return remote.transport, holds(remote.read(), 2)

    child = spawn(launcher=["env", f"PYTORCH_CUDA_ALLOC_CONF={setting}"])
    remote = engine.open(child.call(serve, HUGE))
    assert holds(remote.read())
    assert (remote.transport, remote.passed_over) == ("mapped", {})
    remote.write(on_gpu(HUGE, 1))
    assert child.call(lambda site: holds(site.served, 1))
    assert child.call(use, serve(here, HUGE)) == ("mapped", True)
    assert child.call(use, child.call(serve, HUGE)) == ("mapped", True)


@pytest.mark.parametrize("nbytes", [16 * SMALL, HUGE])
def test_a_new_tensor_at_a_freed_address_is_not_taken_for_the_old(torch, engine, owner, nbytes):
    def renew(site, nbytes, seed):
        import torch

        site.region.close()
        del site.served
        torch.cuda.empty_cache()
        return serve(site, nbytes, seed)

    remote = engine.open(owner.call(serve, nbytes))
    for seed in range(1, 6):
        stale, remote = remote, engine.open(owner.call(renew, nbytes, seed))
        assert remote.transport == "mapped"
        assert holds(remote.read(), seed)
        with pytest.raises(ferry.StaleTicketError):
            stale.read()
        torch.cuda.empty_cache()
        remote.write(on_gpu(nbytes, seed + 10))
        assert owner.call(lambda site, seed: holds(site.served, seed), seed + 10)


def test_tensors_of_one_allocation_open_and_close_apart(torch, engine, owner):
    def serve_halves(site):
        site.regions = [site.engine.register(half) for half in on_gpu(2 * BIG).chunk(2)]
        return [region.ticket for region in site.regions]

    first, second = map(engine.open, owner.call(serve_halves))
    owner.call(lambda site: site.regions[1].close())
    second.close()
    assert holds(first.read())


def test_a_readers_device_works_on_after_the_owner_is_killed(torch, engine, spawn):
    owner = spawn(fresh=True)
    remote, dst = engine.open(owner.call(serve, HUGE)), on_gpu(HUGE, 1)
    reads = [remote.start_read(dst) for _ in range(200)]
    owner.kill()
    with pytest.raises(ferry.PeerLostError):
        for read in reads:
            read.wait()
        remote.read(dst)
    assert holds(engine.open(spawn().call(serve, HUGE, 2)).read(dst), 2)
