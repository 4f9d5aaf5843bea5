import pytest

from benchmarks.limits.__main__ import measure
from benchmarks.limits.workloads import BETWEEN_ENGINES, IN_ONE_ENGINE


@pytest.mark.parametrize("workload", [*BETWEEN_ENGINES, *IN_ONE_ENGINE], ids=lambda each: each.name)
def test_each_workload_is_timed_at_both_sizes(workload):
    assert min(measure(workload._replace(usual=2), None, rounds=1)) > 0
