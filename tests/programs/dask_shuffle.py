"""A Dask cluster of two workers shuffles an array over each protocol that the arguments name."""

import logging
import sys

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

SIDE = 1000


def shuffle(client):
    source = np.arange(SIDE * SIDE, dtype=np.float64).reshape(SIDE, SIDE)
    order = np.random.default_rng(0).permutation(SIDE)
    x = da.arange(source.size, dtype=np.float64, chunks=source.size // 8)
    x = x.reshape(SIDE, SIDE).persist()
    for method in ("tasks", "p2p"):
        assert np.array_equal(x.rechunk((-1, SIDE // 8), method=method).compute(), source), method
    assert np.array_equal((x + x.T).compute(), source + source.T)
    shuffled = da.shuffle(x, [list(part) for part in np.split(order, 8)], axis=0)
    assert np.array_equal(shuffled.compute(), source[order])
    scattered = client.scatter(np.asfortranarray(source), broadcast=True)
    assert np.array_equal(scattered.result(), source)


def report(dask_worker):
    return sys.modules["ucxx"].__name__, dask_worker.state.transfer_incoming_count_total


if __name__ == "__main__":
    for protocol in sys.argv[1:]:
        cluster = LocalCluster(
            protocol=protocol,
            host="127.0.0.1",
            n_workers=2,
            threads_per_worker=1,
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.ERROR,
        )
        with cluster, Client(cluster) as client:
            shuffle(client)
            modules, transfers = zip(*client.run(report).values(), strict=True)
            assert sum(transfers) > 0
            print(cluster.scheduler_address.partition(":")[0], *set(modules))
