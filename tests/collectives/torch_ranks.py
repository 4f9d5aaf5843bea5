"""Three children in a torch.distributed group of the backend "ferry"."""

import contextlib
import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from tests.collectives.ranks import Ranks
from tests.support import PATIENCE, Child

SIZE = 3


def start(site, rank, port):
    import tensorferry.integrations.torch  # noqa: F401

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=PATIENCE))
    dist.init_process_group("ferry", store=store, rank=rank, world_size=SIZE)
    site.group = rank  # It is what the tests' functions get.


@contextlib.contextmanager
def torch_ranks(last_launcher=(), imports=("torch",)):
    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as cleanup:
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            "127.0.0.1", port, is_master=True, master_listen_fd=os.dup(listener.fileno())
        )
        children = Ranks(Child(launcher, imports) for launcher in ((), (), last_launcher))
        for rank, child in enumerate(children):
            cleanup.callback(child.discard)
            child.begin(start, rank, port)
        assert children.outcomes() == [None] * SIZE
        yield children
        del store


def numbers(rank, *shape):
    return torch.randint(1, 9, shape, generator=torch.Generator().manual_seed(rank)).float()


def plain(value):
    return tree_map_only(torch.Tensor, lambda tensor: (tensor.dtype, tensor.tolist()), value)
