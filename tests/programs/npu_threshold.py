"""Thresholds a ramp with the application that examples/apps/write_myapp.py writes."""

import numpy as np
from npu.runtime import AppRunner

runner = AppRunner("myapp.xclbin")
ramp, mask = (runner.allocate(shape=(256,), dtype=np.uint8) for _ in range(2))
ramp[:] = np.arange(256)
ramp.sync_to_npu()
runner.call(ramp, mask)
mask.sync_from_npu()
print(*np.array(mask))
