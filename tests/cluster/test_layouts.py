"""Tensors of every layout and type, alone and tied, in host memory and on the emulated NPU."""

import contextlib
from unittest import mock

import pytest
import ray
import torch

import tensorferry as ferry
from tests.cluster.peers import LARGE, numbers
from tests.cluster.versions import picks_a_device, puts_in_the_driver
from tests.support import SMALL


def assortment(device, padding):
    def grid(rows=6, columns=8):
        return torch.arange(rows * columns, dtype=torch.float32).view(rows, columns).to(device)

    tied, flat, raw = grid(), grid(1, 40)[0], numbers(64).to(device)
    return {
        "odd bytes": numbers(padding).to(device),
        "transposed": grid().T,
        "stepped": grid()[::2, 1::3],
        "broadcast": grid(1).expand(1000, 8),
        "scalar": grid()[2, 3],
        "empty": grid()[:0],
        "bool": (numbers(7) > 60).to(device),
        "bfloat16": grid().bfloat16(),
        "complex": torch.complex(grid().cpu(), -grid().cpu()).to(device),
        "on the host": torch.tensor(7),
        "leaf": grid().requires_grad_(),
        "tied": tied,
        "tied again": tied.view(-1),
        "tied column": tied[:, 2],
        "left": flat[3:20],
        "right": flat[15:33],
        "apart": flat[35:],
        "bytes": raw[3:11],
        "words": raw.view(torch.int32)[2:],
    }


def check_assortment(_, got, device, padding):
    expected = assortment(device, padding)
    # The second time round, a change to each must have shown in the same others.
    for _ in range(2):
        for name, tensor in expected.items():
            assert (got[name].device, got[name].requires_grad) == (tensor.device, name == "leaf")
            torch.testing.assert_close(got[name].cpu(), tensor.cpu(), rtol=0, atol=0, msg=name)
        for tensors in (got, expected):
            for name in ("tied column", "left", "bytes"):
                tensors[name].fill_(9)
    assert got["transposed"].stride() == (1, 8)
    assert got["broadcast"].untyped_storage().nbytes() == 32
    assert got["stepped"].untyped_storage().nbytes() == got["stepped"].nbytes


@pytest.mark.parametrize("padding", [SMALL, LARGE + 1])
@pytest.mark.parametrize("device", ["cpu", "npu:1"])
def test_values_ties_and_devices_are_kept(producer, near, far, device, padding):
    ref = producer.offer(lambda _: assortment(device, padding))
    for peer in (near, far):
        peer.call(check_assortment, ref, device, padding)


@puts_in_the_driver
def test_lazy_and_computed_tensors_arrive_as_their_values(cluster):
    plain = torch.complex(torch.arange(4.0), torch.ones(4))
    sent = [plain.conj(), plain.conj().imag, torch.ones(3, requires_grad=True) * 2]
    torch.testing.assert_close(ray.get(ray.put(sent, _tensor_transport="FERRY")), sent)


@puts_in_the_driver
def test_tensors_over_one_array_may_have_storages_of_different_sizes(cluster):
    array = numbers().numpy()
    sent = [torch.from_numpy(array[:9]), torch.from_numpy(array)]
    torch.testing.assert_close(ray.get(ray.put(sent, _tensor_transport="FERRY")), sent)


@puts_in_the_driver
def test_a_storage_is_left_resizable_and_refused_once_freed(cluster):
    tensor = torch.ones(LARGE)
    ref = ray.put(tensor, _tensor_transport="FERRY")
    tensor.untyped_storage().resize_(0)
    assert ray.get(ref).sum() == LARGE
    with pytest.raises(ferry.InvalidArgumentError, match="has been freed"):
        ray.put(tensor, _tensor_transport="FERRY")


def test_a_device_result_is_a_snapshot_for_each_consumer(producer, near, far):
    ref = producer.offer(lambda kept: kept.setdefault("weights", numbers().to("npu:1")))
    producer.call(lambda kept: kept["weights"].zero_().shape)
    near.call(lambda _, got: got.zero_().shape, ref)
    assert near.expect(ref) != "shared"
    assert far.expect(ref) == "tcp"


@pytest.mark.parametrize("nbytes", [SMALL, LARGE])
@picks_a_device
def test_a_process_without_the_device_has_to_name_another(producer, nbytes):
    ref = producer.offer_numbers(nbytes, device="npu:1")
    with pytest.raises(ferry.UnavailableError, match=r"on npu:1.*set_target_device_for_ref"):
        ray.get(ref)
    ray.experimental.set_target_device_for_ref(ref, "cpu")
    assert torch.equal(ray.get(ref), numbers(nbytes))


@picks_a_device
def test_a_host_tensor_can_be_fetched_onto_a_device(producer, far):
    def fetch(_, refs):
        ray.experimental.set_target_device_for_ref(refs[0], "npu:1")
        got = ray.get(refs[0])
        return str(got.device), torch.equal(got.cpu(), numbers())

    refs = producer.call(lambda _: [ray.put(numbers(), _tensor_transport="FERRY")])
    assert far.call(fetch, refs) == ("npu:1", True)


def test_a_snapshot_waits_for_every_stream_and_undoes_a_private_format(producer, near):
    """The emulated NPU has neither, so two of torch_npu's calls stand in for them."""

    def produce(kept):
        import torch_npu

        late, tiled = (
            torch.zeros(SMALL, dtype=torch.uint8, device="npu"),
            numbers(SMALL, 1).to("npu"),
        )
        kept["patches"] = patches = contextlib.ExitStack()
        for module, name, function in [
            (torch.npu, "synchronize", lambda device: late.copy_(numbers(SMALL))),
            (torch_npu, "get_npu_format", lambda tensor: 29 if tensor is tiled else 2),
            (torch_npu, "npu_format_cast", lambda tensor, form: numbers(SMALL, form).to("npu")),
        ]:
            patches.enter_context(mock.patch.object(module, name, function, create=True))
        return [late, tiled]

    ref = producer.offer(produce)
    producer.call(lambda kept: kept["patches"].close())
    late, tiled = near.call(lambda _, got: [each.cpu() for each in got], ref)
    assert torch.equal(late, numbers(SMALL))
    assert torch.equal(tiled, numbers(SMALL, 2))
