"""Emulated tensors go through the engine as host memory, and keep their device."""

import pytest
import torch

import tensorferry as ferry


def counting(device, start=0):
    return torch.arange(start, start + 24, device=device).reshape(4, 6)


@pytest.mark.parametrize("transport", ["cma", "ring", "tcp"])
def test_every_verb_takes_them(inside, new_site, transport):
    """The owner is this process, which has no NPU."""
    served = counting("cpu")
    ticket = new_site(transports=[transport]).engine.register(served, writable=True).ticket

    @inside
    def _(site):
        with site.engine.open(ticket) as remote:
            assert remote.transport == transport
            target = torch.zeros(6, 4, dtype=torch.int64, device="npu:1").T
            assert torch.equal(remote.read(target), counting("npu:1"))
            pair = remote.read_blocks(target.new_zeros(2), [0, 8], [40, 16], 8)
            assert pair.tolist() == [5, 2]
            remote.start_read(ferry.Buffer(pair.data_ptr(), 16, device="npu:1"), 8).wait()
            assert pair.tolist() == [1, 2]
            remote.start_write(counting("npu:0", 100)).wait()
            remote.write_blocks(pair, [8], [0], 8)

    assert served.flatten().tolist() == [2, *range(101, 124)]


def test_a_read_keeps_the_device(inside):
    @inside
    def _(site):
        tensors = [counting("npu:1").T, counting("cpu"), torch.zeros(0, 2, device="npu:0")]
        with site.engine.register(tensors, writable=True) as region:
            remote = site.engine.open(region.ticket)
            for found, expected in zip(remote.read(), tensors, strict=True):
                assert found.device == expected.device and torch.equal(found, expected)
            remote.write(torch.tensor([77]))
            assert tensors[0][0, 0].item() == 77


def test_a_fetch_keeps_devices_and_ties(inside):
    @inside
    def _(site):
        weight = counting("npu:1").bfloat16()
        tree = {"w": weight, "tied": weight, "row": weight[1], "host": counting("cpu")}
        with site.engine.share(tree) as shared:
            fetched = site.engine.fetch(shared.ticket)
            for name, expected in tree.items():
                assert fetched[name].device == expected.device
                assert torch.equal(fetched[name], expected)
            with shared.update():
                weight += 1
            site.engine.fetch(shared.ticket, into=fetched)
            assert torch.equal(fetched["w"], weight)
        fetched["w"].zero_()
        assert not fetched["tied"].any() and not fetched["row"].any()


def test_a_region_keeps_the_memory_of_a_tensor_that_grows(inside):
    @inside
    def _(site):
        tensor = counting("npu:0")
        with site.engine.register(tensor) as region:
            tensor.resize_(1 << 20).zero_()
            assert torch.equal(site.engine.open(region.ticket).read(), counting("npu:0"))


def test_an_index_that_is_missing_here_becomes_the_current_one(inside):
    @inside
    def _(site):
        from tensorferry._buffers import Spec
        from tensorferry._buffers.arrays import new_array

        assert str(new_array(Spec((2,), "int8", 1, True, "npu:7")).device) == "npu:0"


def test_a_process_with_no_npu_needs_a_destination(inside, engine):
    ticket = inside(lambda site: site.engine.share([counting("npu:1")]).ticket)
    with pytest.raises(ferry.UnavailableError, match=r"pass a destination.*--emulate-npu"):
        engine.fetch(ticket)
    (filled,) = engine.fetch(ticket, into=[counting("cpu", 50)])
    assert torch.equal(filled, counting("cpu"))


def test_a_stream_gives_the_framework_and_device_that_are_asked_for(inside, engine):
    ticket = inside(lambda site: site.engine.share({"w": counting("npu:1")}).ticket)
    subscription = engine.subscribe(ticket)
    ((_, tensor),) = subscription.tensors(device="cpu")
    assert torch.equal(tensor, counting("cpu"))
    ((_, array),) = subscription.tensors(framework="numpy", device="cpu")
    assert torch.equal(torch.from_numpy(array), counting("cpu"))
    with pytest.raises(ferry.InvalidArgumentError, match="'torch' or 'numpy', not 'jax'"):
        subscription.tensors(framework="jax")


def test_checkpoints_take_them(inside, tmp_path):
    @inside
    def _(site):
        ferry.save({"w": counting("npu:1")}, tmp_path / "w.safetensors")
        into = ferry.load(tmp_path / "w.safetensors", into={"w": counting("npu:0", 9)})
        assert torch.equal(into["w"], counting("npu:0"))
        loaded = ferry.load(tmp_path / "w.safetensors", device="npu:1")
        assert torch.equal(loaded["w"], counting("npu:1"))
