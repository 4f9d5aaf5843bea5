"""Tensors for the tests and their children, who import torch only when they come to use it."""

from tests.support import BIG, pattern

# About half a second of `torch.cuda._sleep`.
LONG_KERNEL = 1 << 30


def on_gpu(nbytes=BIG, seed=0):
    import torch

    return torch.from_numpy(pattern(nbytes, seed).copy()).cuda()


def serve(site, nbytes=BIG, seed=0):
    site.served = on_gpu(nbytes, seed)
    site.region = site.engine.register(site.served, writable=True)
    return site.region.ticket


def holds(tensor, seed=0):
    return tensor.is_cuda and tensor.equal(on_gpu(tensor.numel(), seed))
