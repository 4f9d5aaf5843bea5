"""Groups whose ranks are child processes, and the values that they combine."""

import functools
from pathlib import Path

import numpy as np

from tensorferry._collectives import Group
from tests.support import PATIENCE

FOLDS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}


class Folder:
    """A directory of ranks that is a folder."""

    def __init__(self, path):
        self.path = Path(path)

    def publish(self, rank, entry):
        (self.path / f"{rank}.new").write_text(entry)
        (self.path / f"{rank}.new").replace(self.path / str(rank))

    def lookup(self, rank):
        entry = self.path / str(rank)
        return entry.read_text() if entry.exists() else None

    def is_dead(self, rank):
        return (self.path / f"{rank}.dead").exists()


def join(site, rank, size, path, *, kind=Group, timeout=PATIENCE, host="127.0.0.1", transport=None):
    from unittest import mock

    with mock.patch.dict("os.environ", {"TENSORFERRY_TRANSPORTS": transport} if transport else {}):
        site.group = kind(rank, size, Folder(path), host, timeout)


def _apply(site, function, *arguments):
    return function(site.group, *arguments)


class Ranks(list):
    """Children that have each joined. Functions get the child's group."""

    def begin(self, function, *arguments):
        for child in self:
            child.begin(_apply, function, *arguments)

    def outcomes(self):
        """What each returned or raised."""
        outcomes = []
        for child in self:
            try:
                outcomes.append(child.result())
            except Exception as error:
                outcomes.append(error)
        return outcomes

    def attempt(self, function, *arguments):
        self.begin(function, *arguments)
        return self.outcomes()

    def run(self, function, *arguments):
        """As a decorator, it runs the function on every rank at once."""
        __tracebackhide__ = True
        outcomes = self.attempt(function, *arguments)
        errors = [each for each in outcomes if isinstance(each, Exception)]
        if errors:
            raise next((each for each in errors if isinstance(each, AssertionError)), errors[0])
        return outcomes

    def without(self, rank):
        return Ranks(child for index, child in enumerate(self) if index != rank)


def values(rank, count, dtype="float32"):
    """They depend on rank and position, and the order in which floats are added shows."""
    random = np.random.default_rng([rank, count])
    return (random.random(count, np.float32) * 200 - 100).astype(dtype)


def folded(arrays, op="sum"):
    return functools.reduce(FOLDS[op], arrays)


def check_allreduce(group, count=1000):
    array = values(group.rank, count)
    group.allreduce(array)
    assert np.array_equal(array, folded([values(rank, count) for rank in range(group.size)]))
