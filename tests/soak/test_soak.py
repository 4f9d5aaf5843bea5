"""A short soak, and proof that a soak can fail."""

import pytest

from tests.soak.driver import Soak


def test_a_short_soak_matches_the_model(hosts, tmp_path):
    with Soak(hosts, tmp_path, seed=1) as soak:
        soak.run(seconds=10)
    assert set(soak.faults) == {"kills", "freezes", "partitions"}
    assert {"reads by mapped", "reads by tcp", "writes", "cancels", "fetches", "messages"} <= set(
        soak.counts
    )


@pytest.mark.parametrize("plant", ["lost-write", "late-close"])
def test_a_planted_bug_is_caught(hosts, tmp_path, plant):
    with (
        Soak(hosts, tmp_path, 1, plant) as soak,
        pytest.raises(AssertionError, match="bytes differ"),
    ):
        soak.run(seconds=60)
