"""Ordinary use of torch on the emulated NPU gives the CPU's values, or a clear error."""

import copy
import io
import pickle
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn


def values(device):
    return torch.arange(6.0, device=device).reshape(2, 3)


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return torch.load(io.BytesIO(file.getvalue()))


OPERATIONS = {
    "arithmetic": lambda x: (x + 1) * x / torch.tensor(2.0),
    "in place": lambda x: x.mul_(3).clamp_(max=10),
    "matmul": lambda x: x @ x.T,
    "views": lambda x: x.T[1:].unfold(1, 1, 1).view(torch.int32),
    "write through a view": lambda x: (x[1].zero_(), x)[1],
    "mask": lambda x: x[x > 1],
    "cpu index": lambda x: x[torch.tensor([1, 0])],
    "several results": lambda x: x.sort(descending=True).indices,
    "list argument": lambda x: torch.cat([x, x]),
    "out that grows": lambda x: torch.add(x, 1, out=x.new_empty(0)),
    "out that shrinks": lambda x: torch.sum(x, 0, out=x.new_empty(3)),
    "resize that grows": lambda x: x.resize_(100)[:6],
    "resize that shrinks": lambda x: x.resize_(2),
    "set": lambda x: x.new_empty(0).set_(x),
    "clear": lambda x: x.set_(),
    "empty": lambda x: x[:0] + 1,
    "scalar": lambda x: x.sum(),
    "lazy conjugate": lambda x: torch.complex(x, x).conj().resolve_conj(),
    "bfloat16": lambda x: x.bfloat16() * 2,
    "new": lambda x: x.new([1, 2]) + x.new_tensor([3, 4]) + x.new().sum(),
    "non-blocking": lambda x: x.to("cpu", non_blocking=True).to(x.device, non_blocking=True),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.T)),
    "to another process": lambda x: pickle.loads(ForkingPickler.dumps(x.T)) if x.is_npu else x.T,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "save": saved_and_loaded,
    "legacy save": lambda x: saved_and_loaded(x[1], _use_new_zipfile_serialization=False),
    "new storage": lambda x: x.byte().set_(torch.UntypedStorage([1, 2], device=x.device)),
    "cloned storage": lambda x: x.new_empty(0).set_(x.untyped_storage()[4:12].clone()),
    "storage.new": lambda x: x.set_(x.untyped_storage().new()),
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_an_operation_agrees_with_the_cpu(inside, operation):
    @inside
    def _(site):
        result = operation(values("npu:1"))
        assert (type(result), str(result.device)) == (torch.Tensor, "npu:1")
        expected = operation(values("cpu"))
        assert result.dtype == expected.dtype and torch.equal(result.cpu(), expected)


REFUSED = {
    "no npu:2.*--emulate-npu": lambda x: torch.zeros(1, device="npu:2"),
    "no npu:3": lambda x: x.to("npu:3"),
    "no npu:4": lambda x: torch.npu.set_device(4),
    "npu:1 and cpu": lambda x: x + x.cpu(),
    "npu:1 and npu:0": lambda x: x + x.to("npu:0"),
    "same device.*aten::dot": lambda x: x[0].dot(x[0].cpu()),
    "Tensor.cpu": lambda x: x.numpy(),
    "no sparse": lambda x: x.to_sparse(),
    "cannot be resized": lambda x: x.untyped_storage().resize_(0),
    "not resizable": lambda x: torch.add(x, 1, out=x.new_empty(1)),
    "single memory location": lambda x: x.view(-1)[1:].copy_(x.view(-1)[:-1]),
    "only CPU memory": lambda x: x.pin_memory(),
    "can't allocate": lambda x: x.new_empty(1 << 50),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("message", "operation"), REFUSED.items(), ids=REFUSED)
def test_what_cannot_work_says_why(inside, message, operation):
    with pytest.raises((RuntimeError, TypeError), match=message):
        inside(lambda site: operation(values("npu:1")))


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, saved_and_loaded, lambda tree: pickle.loads(pickle.dumps(tree))]
)
def test_a_duplicate_has_memory_of_its_own(inside, duplicate):
    @inside
    def _(site):
        weight = nn.Parameter(values("npu:1"))
        first, second = duplicate([weight, weight])
        weight.data.zero_()
        assert first is second and first.requires_grad and isinstance(first, nn.Parameter)
        assert torch.equal(first.cpu(), values("cpu"))


MODELS = {
    "convolution": lambda: nn.Sequential(nn.Conv1d(3, 2, 2), nn.BatchNorm1d(2), nn.MaxPool1d(2)),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0),
    "recurrent": lambda: nn.LSTM(4, 3),
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_model_gets_the_gradients_of_the_cpu(inside, make):
    @inside
    def _(site):
        on_cpu, batch = make().double(), torch.randn(2, 3, 4).double()
        on_npu = copy.deepcopy(on_cpu).npu(1)
        on_cpu(batch)[0].sin().sum().backward()
        on_npu(batch.npu(1))[0].sin().sum().backward()
        for expected, found in zip(on_cpu.parameters(), on_npu.parameters(), strict=True):
            assert str(found.grad.device) == "npu:1"
            assert torch.allclose(found.grad.cpu(), expected.grad)


def test_a_bare_npu_is_the_current_device_of_the_thread(inside):
    def indices():
        made = [torch.zeros(1, device="npu"), torch.tensor([1], device="npu")]
        made += [torch.ones(1).npu(), torch.ones(1).to("npu")]
        return {tensor.device.index for tensor in made} | {torch.npu.current_stream().device.index}

    @inside
    def _(site):
        assert torch.npu.is_available() and torch.npu.device_count() == 2
        seen = []
        with torch.npu.device(1):
            thread = threading.Thread(target=lambda: seen.append(indices()))
            thread.start()
            thread.join()
            seen.append(indices())
        assert [*seen, indices()] == [{0}, {1}, {0}]


def test_streams_events_seeds_and_pinning_work(inside):
    @inside
    def _(site):
        stream, end = torch.npu.Stream("npu:1"), torch.npu.Event(enable_timing=True)
        start = stream.record_event()
        with torch.npu.stream(stream):
            torch.npu.manual_seed(3)
            first = torch.rand(4, device="npu")
        end.record()
        torch.npu.synchronize()
        assert end.query() and start.elapsed_time(end) > 0
        torch.manual_seed(3)
        assert torch.equal(first, torch.rand(4, device="npu:1"))
        loader = torch.utils.data.DataLoader([1, 2], pin_memory=True)
        assert [batch.npu().item() for batch in loader] == [1, 2]


def test_memory_is_given_back(inside):
    @inside
    def _(site):
        from tests.support import usage

        def churn():
            for _ in range(20):
                torch.ones(16 << 20, dtype=torch.uint8, device="npu")[1:].add_(1)

        churn()
        before = usage().private_bytes
        churn()
        assert usage().private_bytes - before < 64 << 20
