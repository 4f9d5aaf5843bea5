"""A Ray cluster on this machine that addresses nothing beyond loopback.

Left alone, Ray aims a socket at a public address to learn its own, asks the clouds' metadata
services where it runs, and reports its usage.
"""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

# Ray reads these when it is imported.
IMPORT_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this makes it use 127.0.0.1.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
}


@contextlib.contextmanager
def loopback_environment() -> Iterator[dict[str, str]]:
    """The whole environment for a process that starts Ray, be it with a bare `ray.init()`."""
    # Ray's socket paths must fit in 107 bytes, which rules out a deep TMPDIR.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        # With this file Ray believes that it knows its cloud, and asks no metadata service.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        Path(home, "ray").mkdir()
        inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        yield {
            "XDG_CACHE_HOME": str(Path.home() / ".cache"),
            **inherited,
            **IMPORT_SETTINGS,
            "HOME": home,
            "RAY_TMPDIR": home,
            "GLOO_SOCKET_IFNAME": "lo",
            "RAY_worker_niceness": "0",  # At Ray's low priority, a busy machine starves actors.
        }


class LocalCluster:
    """What `local_cluster` gives. This process is its driver, on the first node."""

    def __init__(self, cluster: Any, environment: dict[str, str]) -> None:
        self._cluster = cluster
        self.environment = environment
        self.nodes: list[str] = []

    @property
    def address(self) -> str:
        return str(self._cluster.address)

    def add_node(self, ip: str = "127.0.0.1", **options: Any) -> str:
        """Return its id. It has no CPU, so that it starts no idle workers, unless told."""
        options = {"num_cpus": 0, "include_dashboard": False, "no_monitor": True, **options}
        with (
            mock.patch.dict(os.environ, self.environment, clear=True),
            mock.patch("ray._private.node.Node.start_api_server"),
        ):
            self.nodes.append(self._cluster.add_node(node_ip_address=ip, **options).node_id)
        return self.nodes[-1]

    def remove_node(self, node: str) -> None:
        (found,) = [each for each in self._cluster.worker_nodes if each.node_id == node]
        self._cluster.remove_node(found)
        self.nodes.remove(node)

    def on(self, node: int | str, actor_class: Any, **options: Any) -> Any:
        """An actor class that starts on a node, given by number or id, and takes no CPU."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        node = self.nodes[node] if isinstance(node, int) else node
        strategy = NodeAffinitySchedulingStrategy(node, soft=False)
        return actor_class.options(scheduling_strategy=strategy, num_cpus=0, **options)


@contextlib.contextmanager
def local_cluster(
    ips: list[str], variables: dict[str, str], **node_options: Any
) -> Iterator[LocalCluster]:
    """Start a node on each of these loopback addresses, whose workers get `variables`."""
    os.environ.update(IMPORT_SETTINGS)
    import ray
    from ray._private import ray_constants
    from ray.cluster_utils import Cluster

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("ray was imported before IMPORT_SETTINGS were in the environment")
    with loopback_environment() as environment, contextlib.ExitStack() as cleanup:
        nodes = Cluster()
        cleanup.callback(mock.patch.dict(os.environ, environment)(nodes.shutdown))
        cluster = LocalCluster(nodes, environment | variables)
        for ip in ips:
            cluster.add_node(ip, **node_options)
        cleanup.callback(ray.shutdown)
        with mock.patch.dict(os.environ, environment):
            ray.init(cluster.address, _node_ip_address=ips[0], logging_level="WARNING")
        yield cluster
