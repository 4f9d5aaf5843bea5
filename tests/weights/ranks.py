"""Children that form a Gloo group, each with an engine."""

import contextlib
import os

import torch.distributed as dist

from tests.collectives.ranks import Ranks
from tests.support import AUTOMATIC, Child


def join(site, rank, size, path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{path}", rank=rank, world_size=size)
    site.rank = rank
    site.group = site  # It is what the functions of `Ranks` get.


@contextlib.contextmanager
def started(size, folder, **options):
    with contextlib.ExitStack() as cleanup:
        ranks = Ranks(Child(imports=["torch", "torch.distributed.fsdp"]) for _ in range(size))
        for rank, child in enumerate(ranks):
            cleanup.callback(child.discard)
            child.start(AUTOMATIC, **options)
            child.begin(join, rank, size, folder / "store")
        assert ranks.outcomes() == [None] * size
        yield ranks
