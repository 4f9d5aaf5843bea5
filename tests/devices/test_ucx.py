"""Device memory over the ucx transport."""

import ctypes
import os

import pytest

import tensorferry as ferry
from tensorferry import _ucx
from tests.devices.counts import slow_calls_on_shared_threads
from tests.support import BIG, HUGE, assert_same, doubles, marked, pattern
from tests.support.drivers import driver_of


@pytest.fixture(autouse=True)
def needs_ucx():
    try:
        _ucx.load()
    except ferry.UnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def with_cuda(spawn, case, double):
    """Makes children whose UCX supports the double's memory."""
    if not os.path.exists("/usr/include/ucp/api/ucp.h"):
        pytest.skip("needs UCX's headers")
    library = doubles.built(
        "ucx_with_cuda.cpp", "libucx_with_cuda.so", "-Wl,--no-as-needed", "-lucp"
    )
    launcher = ["env", f"TENSORFERRY_UCX_LIBRARY={library}"]
    return lambda: spawn(launcher=launcher, transports=["ucx"])


def test_it_passes_through_the_host_where_ucx_lacks_the_device(spawn):
    # Other children may keep the UCX_TLS of an earlier test.
    owner, user = (spawn(launcher=["env", "UCX_TLS=tcp"], transports=["ucx"]) for _ in range(2))
    user.connect(owner.serve(BIG))
    user.check_round_trip()


@pytest.mark.parametrize("kind", ["cuda"])
def test_ucx_gets_device_pointers_where_it_supports_them(with_cuda):
    def traffic(site):
        shim, driver = ctypes.CDLL(os.environ["TENSORFERRY_UCX_LIBRARY"]), driver_of("cuda")
        assert min(shim.double_device_sends(), shim.double_device_receives()) > 100
        return driver.count("bytes to host") + driver.count("bytes to device")

    def round_trip(site):
        src, dst, driver = site.filled(HUGE - 9, seed=1), site.blank(HUGE), driver_of("cuda")
        before = driver.count("bytes to host") + driver.count("bytes to device")
        site.remote.write(src)
        site.remote.read(dst)
        # Only the first receives of each connection were posted on the host.
        assert traffic(site) - before < HUGE / 2
        site.expect(dst[:-9], pattern(HUGE - 9, seed=1))
        site.expect(dst[-9:], pattern(HUGE)[-9:])

    def mix(site):
        for seed in range(3):
            site.check_round_trip(site.remote, seed)
            site.remote.write(pattern(BIG, seed))
            assert_same(site.remote.read(marked(BIG)), pattern(BIG, seed))
            site.expect(site.remote.read(site.blank(2 * BIG)[::2]), pattern(BIG, seed))
            site.remote.start_read(site.blank(HUGE)).cancel()

    owner, user = with_cuda(), with_cuda()
    user.connect(owner.serve(HUGE))
    user.call(round_trip)
    owner.call(traffic)
    user.call(mix)
    assert slow_calls_on_shared_threads(owner) == slow_calls_on_shared_threads(user) == 0
