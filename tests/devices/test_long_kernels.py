"""Some driver calls wait for every kernel on the device, and a kernel may never end."""

import pytest

import tensorferry as ferry
from tests.devices.counts import count_there
from tests.support import BIG, BRIEF, SMALL, eventually, pattern
from tests.support.drivers import driver_of


def hold(site, held=True):
    driver = driver_of(site.case.name)
    if held:
        with driver.on(0):
            site.stream = driver.new_stream()
    driver.hold(site.stream, held)


@pytest.mark.parametrize("kind", ["cuda"])
def test_an_engine_works_while_an_import_waits_to_be_closed(here, spawn, double):
    def time_out(site):
        with pytest.raises(ferry.TransferTimeoutError):
            site.remote.read(timeout=BRIEF)

    owner, frozen = spawn(fresh=True), spawn(transports=["tcp"])
    owner.connect(frozen.serve())
    remote, src = here.engine.open(owner.serve(BIG)), here.filled(BIG, seed=1)
    remote.write(src)
    owner.call(hold)
    eventually(lambda: count_there(owner, "cuIpcCloseMemHandle") == 1)
    with frozen.frozen():
        owner.call(time_out)
    for array in (pattern(SMALL, seed=2), src):
        remote.write(array)
    owner.expect_pattern(seed=1)
    assert count_there(owner, "open imports") == 1
    owner.call(lambda site: site.engine.close())

    owner.call(hold, False)
    eventually(lambda: count_there(owner, "open imports") == 0)
    for thread in ("ferry-io", "ferry-timers", "ferry-copy"):
        assert count_there(owner, f"blocking calls on {thread}") == 0


def test_dropping_an_array_does_not_wait_for_a_kernel(spawn, double):
    def drop(site):
        array = site.engine.empty(BIG, "u1", device=site.case.name)
        hold(site)
        del array
        hold(site, False)

    child = spawn(fresh=True)
    child.call(drop)
    eventually(lambda: count_there(child, "blocking calls on ferry-device") == 1)


@pytest.mark.parametrize("kind", ["cuda"])
def test_a_strided_copy_does_not_wait_for_our_kernels_to_load(spawn, owner, double):
    def read(site, ticket):
        remote, dst = site.engine.open(ticket), site.blank(2 * SMALL)[::2]
        hold(site)
        remote.read(dst)
        site.expect(dst, pattern(SMALL))
        assert driver_of("cuda").count("cuLaunchKernel") == 0
        hold(site, False)
        eventually(lambda: remote.read(dst) and driver_of("cuda").count("cuLaunchKernel"))

    spawn(fresh=True).call(read, owner.serve(SMALL))
