"""Helpers shared by the tests. Child processes import this, so it must stay free of torch."""

from tests.support.cases import AUTOMATIC, CASES, Case
from tests.support.child import Child, Nursery
from tests.support.data import (
    BIG,
    HUGE,
    MARK,
    SMALL,
    KiB,
    MiB,
    assert_marked,
    assert_same,
    marked,
    pattern,
)
from tests.support.resources import (
    SANITIZED,
    Usage,
    cpu_share,
    idle_cpu_share,
    listening_ports,
    usage,
)
from tests.support.site import Site
from tests.support.timing import (
    BRIEF,
    PATIENCE,
    PROMPT,
    Loop,
    eventually,
    in_threads,
    promptly,
    settle,
)

__all__ = [
    "AUTOMATIC",
    "BIG",
    "BRIEF",
    "CASES",
    "HUGE",
    "MARK",
    "PATIENCE",
    "PROMPT",
    "SANITIZED",
    "SMALL",
    "Case",
    "Child",
    "KiB",
    "Loop",
    "MiB",
    "Nursery",
    "Site",
    "Usage",
    "assert_marked",
    "assert_same",
    "cpu_share",
    "eventually",
    "idle_cpu_share",
    "in_threads",
    "listening_ports",
    "marked",
    "pattern",
    "promptly",
    "settle",
    "usage",
]
