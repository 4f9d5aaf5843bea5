"""Two hosts in network namespaces, which the tests share with the benchmarks."""

from benchmarks.harness.hosts import IPV4, IPV6, NoNamespacesError, ip, launcher, two_hosts

__all__ = ["IPV4", "IPV6", "NoNamespacesError", "ip", "launcher", "two_hosts"]
