"""Two hosts in network namespaces, which the tests share with the benchmarks."""

from benchmarks.harness.hosts import (
    IPV4,
    IPV6,
    SECOND_IPV4,
    NoNamespacesError,
    add_second_link,
    ip,
    launcher,
    limit,
    two_hosts,
)

__all__ = [
    "IPV4",
    "IPV6",
    "SECOND_IPV4",
    "NoNamespacesError",
    "add_second_link",
    "ip",
    "launcher",
    "limit",
    "two_hosts",
]
