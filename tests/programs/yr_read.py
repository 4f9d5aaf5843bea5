"""Reads the second half of a tensor on one NPU into a tensor on another."""

import torch
import torch_npu  # noqa: F401
from yr.datasystem import TransferEngine

addresses = ["127.0.0.1:18481", "127.0.0.1:18482"]
engines = [TransferEngine() for _ in addresses]
for device, (engine, address) in enumerate(zip(engines, addresses, strict=True)):
    assert engine.initialize(address, "ascend", f"npu:{device}").is_ok()

whole = torch.arange(8, dtype=torch.int32).to("npu:0")
half = torch.empty(4, dtype=torch.int32, device="npu:1")
assert engines[0].register_memory(whole.data_ptr(), 32).is_ok()
read = engines[1].transfer_sync_read(addresses[0], half.data_ptr(), whole.data_ptr() + 16, 16)
assert read.is_ok(), read.to_string()
print(half.cpu().tolist())

for engine in engines:
    assert engine.finalize().is_ok()
