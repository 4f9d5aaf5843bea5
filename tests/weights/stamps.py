"""A tree whose every element tells its version and its place."""

import numpy as np

from tests.support import MiB, assert_same

NAMES = ("a", "b", "c", "d")


def tensors_of(version, nbytes=4 * MiB):
    count = nbytes // 4 // len(NAMES)
    base = np.arange(count, dtype=np.int32).reshape(-1, 64)
    return {name: base + np.int32(version * 1000 + n) for n, name in enumerate(NAMES)}


def tree_of(version, nbytes=4 * MiB):
    return {**tensors_of(version, nbytes), "step": version}


def assert_at(tree, version):
    __tracebackhide__ = True
    assert tree["step"] == version
    for name, values in tensors_of(version, tree["a"].nbytes * len(NAMES)).items():
        assert_same(tree[name], values)


def start_sharing(site, nbytes=4 * MiB, first=0, **options):
    site.tree = tree_of(first, nbytes)
    site.shared = site.engine.share(site.tree, **options)
    return site.shared.url or site.shared.ticket


def advance(site, count=1):
    for _ in range(count):
        with site.shared.update():
            for name in NAMES:
                site.tree[name] += 1000
            site.tree["step"] += 1


def bytes_served(site):
    rows = site.engine.stats()["operations"]
    return sum(row["bytes"] for row in rows if row["operation"] == "serve_read")


def bytes_read(engine):
    return sum(row["bytes_read"] for row in engine.stats()["transports"].values())
