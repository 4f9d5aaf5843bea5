"""What the doubles have counted, in this process or in a child."""

import contextlib
import types

from tests.support.drivers import driver_of

COPY_CALLS = [
    *("cuMemcpyDtoDAsync_v2", "cuMemcpyDtoHAsync_v2", "cuMemcpyHtoDAsync_v2", "cuMemcpy2DAsync_v2"),
    *("cuMemcpyPeerAsync", "cuMemcpyBatchAsync", "cuMemcpyBatchAsync_v2", "cuLaunchKernel"),
    *("aclrtMemcpy", "aclrtMemcpyAsync", "aclrtMemcpy2dAsync"),
]


def through_host(driver):
    return driver.count("bytes to host") + driver.count("bytes to device")


def count_there(child, what):
    return child.call(lambda site: driver_of(site.case.name).count(what))


def _totals(site):
    driver = driver_of(site.case.name)
    return sum(map(driver.count, COPY_CALLS)), through_host(driver)


@contextlib.contextmanager
def cost(here, child):
    """Afterwards it has the copy `calls` and the `host_bytes` of the block, at both ends."""

    def totals():
        return [sum(pair) for pair in zip(_totals(here), child.call(_totals), strict=True)]

    spent, before = types.SimpleNamespace(), totals()
    yield spent
    spent.calls, spent.host_bytes = (now - then for now, then in zip(totals(), before, strict=True))


def slow_calls_on_shared_threads(child):
    """Those made by the threads that serve every connection and every timeout."""
    return sum(count_there(child, f"slow calls on {name}") for name in ("ferry-io", "ferry-timers"))
