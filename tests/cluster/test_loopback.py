import ipaddress
import os
from pathlib import Path

import ray


@ray.remote
class Probe:
    def where(self):
        return ray.util.get_node_ip_address(), os.environ["RAY_USAGE_STATS_ENABLED"], Path.home()


def test_the_cluster_keeps_to_loopback(start_actor):
    places = ray.get([start_actor(node, Probe).where.remote() for node in (0, 1)])
    assert len({ip for ip, _, _ in places}) == 2
    for ip, reports, home in places:
        assert ipaddress.ip_address(ip).is_loopback
        assert reports == "0"
        assert (home / "ray_bootstrap_config.yaml").exists()
