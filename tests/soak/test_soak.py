"""A short soak, and proof that a soak can fail."""

import pytest

from tests.soak.driver import Soak
from tests.soak.weights import WeightsSoak


def test_a_short_soak_matches_the_model(hosts, tmp_path):
    with Soak(hosts, tmp_path, seed=1) as soak:
        soak.run(seconds=10)
    assert set(soak.faults) == {"kills", "freezes", "partitions"}
    assert {"reads by mapped", "reads by tcp", "writes", "cancels", "fetches", "messages"} <= set(
        soak.counts
    )


def test_every_replica_always_holds_one_published_version(hosts, tmp_path):
    with WeightsSoak(hosts, tmp_path, seed=1) as soak:
        soak.run(seconds=10)
    assert len(soak.faults) == 4
    assert {"syncs", "syncs that failed", "reads from relays"} <= set(soak.counts)


# A late close shows in whichever reaches the region first: a transfer, or a notification.
@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        ("lost-write", "bytes differ"),
        ("late-close", "bytes differ|names a closed region|after the close"),
        ("late-cancel", "bytes differ"),
    ],
    ids=["lost-write", "late-close", "late-cancel"],
)
def test_a_planted_bug_is_caught(hosts, tmp_path, plant, symptom):
    with Soak(hosts, tmp_path, 1, plant) as soak, pytest.raises(AssertionError, match=symptom):
        soak.run(seconds=60)
