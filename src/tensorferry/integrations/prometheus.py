"""A collector for ``prometheus_client``, which ``pip install tensorferry[prometheus]`` brings."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from tensorferry._engine.stats import operation_stats

_LABELS = ["operation", "transport", "peer"]


class FerryCollector(Collector):
    """Reports ``operation_stats()``. Register one for each process."""

    def __init__(self, *, by_peer: bool = True) -> None:
        """Without ``by_peer`` the label ``peer`` is empty, which suits peers that come and go."""
        self._by_peer = by_peer

    def collect(self) -> Iterator[Metric]:
        operations = CounterMetricFamily(
            "tensorferry_operations", "Operations that succeeded", labels=_LABELS
        )
        nbytes = CounterMetricFamily("tensorferry_bytes", "Bytes that they moved", labels=_LABELS)
        errors = CounterMetricFamily(
            "tensorferry_errors", "Operations that failed", labels=[*_LABELS, "kind"]
        )
        latency = HistogramMetricFamily(
            "tensorferry_latency_seconds",
            "Latency of the successes that were timed",
            labels=_LABELS,
        )
        for row in operation_stats(by_peer=self._by_peer):
            labels = [row[name] for name in _LABELS]
            operations.add_metric(labels, row["count"])
            nbytes.add_metric(labels, row["bytes"])
            for kind, count in row["errors"].items():
                errors.add_metric([*labels, kind], count)
            buckets = [
                (str(bound).replace("inf", "+Inf"), count)
                for bound, count in row["latency"]["buckets"].items()
            ]
            latency.add_metric(labels, buckets, row["latency"]["sum"])
        yield from (operations, nbytes, errors, latency)
