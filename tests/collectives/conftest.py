import pytest

from tests.collectives.ranks import Ranks, join


def _leave(site):
    if hasattr(site, "group"):
        site.group.close()


@pytest.fixture
def form(spawn, tmp_path):
    """Makes a group of new children, or of the given ones, which are closed after the test."""
    everyone = []

    def form(size, children=(), **options):
        ranks = Ranks(children or [spawn(engine=False) for _ in range(size)])
        everyone.extend(ranks)
        for rank, child in enumerate(ranks):
            child.call(join, rank, size, tmp_path, **options)
        return ranks

    yield form
    for child in everyone:
        if not (child.ended or child.busy):
            child.thaw()
            child.call(_leave)
