"""Two actors on NPUs use ray_ascend's collectives and both of its transports."""

import ray
import ray_ascend
import torch
import torch_npu  # noqa: F401
from ray.util import collective
from ray_ascend.utils import cleanup_yr_resources


def register():
    ray_ascend.register_hccl_tensor_transport()
    ray_ascend.register_yr_tensor_transport(["npu", "cpu"])


# Ray checks the name of a transport as the class is defined.
ray.init()
register()


@ray.remote(resources={"NPU": 1})
class Rank:
    def __init__(self, first):
        register()
        self.numbers = torch.arange(first, first + 3.0).npu()

    def total(self):
        total = self.numbers.clone()
        collective.allreduce(total, group_name="ranks")
        return self.describe(total)

    @ray.method(tensor_transport="HCCL")
    def by_hccl(self):
        return self.numbers

    @ray.method(tensor_transport="YR")
    def by_yr(self, device):
        return self.numbers.to(device)

    def describe(self, tensor):
        return f"{tensor.device.type} {tensor.cpu().tolist()}"


ranks = first, second = [Rank.remote(0), Rank.remote(10)]
collective.create_collective_group(ranks, 2, [0, 1], backend="HCCL", group_name="ranks")
print("allreduce:", *ray.get([rank.total.remote() for rank in ranks]))
print("HCCL:", ray.get(second.describe.remote(first.by_hccl.remote())))
for device in ("npu", "cpu"):
    print("YR:", ray.get(first.describe.remote(second.by_yr.remote(device))))
cleanup_yr_resources()
ray.shutdown()
