"""torch's CUDA tensors in regions, shares, channels, checkpoints and collectives."""

import os

import pytest

import tensorferry as ferry
from tests.gpu.tensors import holds, on_gpu, serve
from tests.support import BIG, MiB, assert_same, pattern

LAYOUTS = {
    "dense": lambda matrix: matrix,
    "transposed": lambda matrix: matrix.T,
    "columns": lambda matrix: matrix[:, 3:-5],
    "stepped": lambda matrix: matrix[::3, 1::2],
    "permuted": lambda matrix: matrix.view(16, 32, -1).permute(1, 0, 2),
    "scalar": lambda matrix: matrix[7, 9],
    "empty": lambda matrix: matrix[:0],
}
DTYPES = ["uint8", "float8_e4m3fn", "bfloat16", "float32", "int64", "complex128"]


def bytes_of(tensor):
    import torch

    return tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy()


def matrix_of(dtype, seed=0):
    import torch

    return on_gpu(2 * MiB, seed).view(getattr(torch, dtype)).view(512, -1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_type_and_layout_moves_both_ways(torch, spawn, new_site, transport, layout):
    def register(site, dtype, arrange):
        site.matrix = matrix_of(dtype)
        return site.engine.register(arrange(site.matrix), writable=True).ticket

    engine, owner = new_site(transports=[transport]).engine, spawn(transports=[transport])
    arrange = LAYOUTS[layout]
    for dtype in DTYPES:
        remote = engine.open(owner.call(register, dtype, arrange))
        expected, got = arrange(matrix_of(dtype)), remote.read()
        assert (got.device, got.dtype, got.shape) == (
            expected.device,
            expected.dtype,
            expected.shape,
        )
        assert_same(bytes_of(got), bytes_of(expected))
        assert_same(bytes_of(remote.read(arrange(matrix_of(dtype, 1)))), bytes_of(expected))
        remote.write(arrange(matrix_of(dtype, 2)))
        arrange(whole := matrix_of(dtype)).copy_(arrange(matrix_of(dtype, 2)))
        assert_same(owner.call(lambda site: bytes_of(site.matrix)), bytes_of(whole))


def test_pinned_tensors_are_host_memory(torch, engine, owner):
    remote = engine.open(owner.call(serve))
    pinned = remote.read(torch.empty(BIG, dtype=torch.uint8, pin_memory=True))
    assert_same(pinned.numpy(), pattern(BIG))
    assert_same(engine.open(engine.register(pinned).ticket).read().numpy(), pattern(BIG))


def test_weights_sync_between_processes(torch, engine, owner, tmp_path):
    def share(site):
        import torch

        weight = torch.arange(1 << 22, device="cuda").reshape(2048, -1).bfloat16()
        site.tree = {"in": weight, "out": weight, "turned": weight.T, "step": torch.tensor(3)}
        site.shared = site.engine.share(site.tree)
        return site.shared.ticket

    def train(site):
        import torch

        with torch.cuda.stream(torch.cuda.Stream()), site.shared.update():
            torch.cuda._sleep(1 << 28)
            site.tree["in"].neg_()

    ticket, expected = owner.call(share), torch.arange(1 << 22).reshape(2048, -1).bfloat16()
    tree = engine.fetch(ticket)
    assert tree["in"].is_cuda and tree["step"].is_cpu
    assert tree["out"].data_ptr() == tree["turned"].data_ptr() == tree["in"].data_ptr()
    assert torch.equal(tree["turned"].cpu(), expected.T)
    owner.call(train)
    engine.fetch(ticket, into=tree, min_version=1)
    ferry.save(tree, tmp_path / "model.safetensors")
    assert torch.equal(ferry.load(tmp_path, device="cuda")["out"], -expected.cuda())


def test_a_tree_crosses_a_channel(torch, spawn, new_site, transport):
    def listen(site):
        site.listener = site.engine.listen_blocking()
        return site.listener.address

    def echo(site):
        with site.listener.accept() as channel:
            channel.send_tree(channel.recv_tree())

    engine, owner = new_site(transports=[transport]).engine, spawn(transports=[transport])
    with engine.connect_blocking(owner.call(listen)) as channel:
        owner.begin(echo)
        channel.send_tree({"large": on_gpu(BIG, 1), "small": on_gpu(9, 2), "step": torch.ones(1)})
        tree = channel.recv_tree()
    owner.result()
    assert holds(tree["large"], 1) and holds(tree["small"], 2) and tree["step"].is_cpu


def test_ddp_trains_to_the_weights_of_gloo(torch, spawn, tmp_path):
    def train(site, rank, store):
        import torch
        import torch.distributed as dist

        import tensorferry.integrations.torch  # noqa: F401

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("ferry", f"file://{store}", rank=rank, world_size=2)
        weights = []
        for group in (None, dist.new_group(backend="gloo")):
            torch.manual_seed(rank)
            layers = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3))).cuda()
            model = torch.nn.parallel.DistributedDataParallel(
                layers, process_group=group, bucket_cap_mb=1
            )
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda.synchronize()
                for _ in range(4):
                    optimizer.zero_grad()
                    model(torch.randn(8, 512, device="cuda")).square().mean().backward()
                    optimizer.step()
                weights.append(
                    bytes_of(torch.cat([p.detach().ravel() for p in model.parameters()]))
                )
        dist.destroy_process_group()
        return weights

    ranks = [spawn(fresh=True, engine=False) for _ in range(2)]
    for rank, child in enumerate(ranks):
        child.begin(train, rank, tmp_path / "store")
    (ours, gloos), (others, _) = (child.result(120) for child in ranks)
    assert_same(ours, gloos)
    assert_same(ours, others)
