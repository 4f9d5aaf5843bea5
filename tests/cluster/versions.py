"""Marks for what the oldest Ray that we admit cannot do."""

import pytest
import ray

_RAY = tuple(map(int, ray.__version__.split(".")[:2]))

puts_in_the_driver = pytest.mark.skipif(_RAY < (2, 59), reason="the driver's put needs Ray 2.59")
picks_a_device = pytest.mark.skipif(_RAY < (2, 58), reason="picking a device needs Ray 2.58")
