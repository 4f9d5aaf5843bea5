"""Lengths and offsets that do not fit in 32 bits."""

import numpy as np
import pytest

from tests.support import CASES, MiB, assert_same, pattern

# The period does not divide 2**32, so an offset that loses its upper half finds other bytes.
PERIOD = MiB + 8
ROWS = 2**32 // PERIOD + 3
NBYTES = ROWS * PERIOD


def available_bytes():
    with open("/proc/meminfo") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if "MemAvailable" in line)


@pytest.fixture(
    params=[case for case in CASES if case.on_host and case.transport != "ucx"],
    ids=lambda case: case.name,
)
def case(request):
    return request.param


def allocate(site):
    return site.case.memory.allocate(site.engine, (ROWS, PERIOD), np.uint8)


def fill(site, buffer, seed):
    site.store(buffer, pattern(PERIOD, seed))
    site.store(buffer[:, :8], np.arange(ROWS).view(np.uint8).reshape(ROWS, 8))


def check(site, buffer, seed):
    expected = pattern(PERIOD, seed).view(np.int64)
    for index in range(ROWS):
        expected[0] = index
        if not np.array_equal(site.load(buffer[index]).view(np.int64), expected):
            raise AssertionError(f"row {index} is wrong")


@pytest.mark.slow
def test_more_than_four_gib_move_in_one_transfer(case, here, spawn):
    def serve(site):
        site.served = allocate(site)
        fill(site, site.served, 0)
        return site.engine.register(site.served, writable=True).ticket

    if available_bytes() < 2.5 * NBYTES:
        pytest.skip("needs 10 GiB of free memory")
    owner = spawn(fresh=True)
    owner.begin(serve)
    buffer = allocate(here)
    here.store(buffer[:, ::4096], 0)
    remote = here.engine.open(owner.result())
    assert (remote.transport, remote.nbytes) == (case.transport, NBYTES)
    check(here, remote.read(buffer), 0)

    far = (ROWS - 1) * PERIOD + 100
    assert far > 2**32
    assert_same(remote.read(np.empty(50, np.uint8), far), pattern(150)[100:])
    remote.read_blocks(buffer, [far + 50], [far], 50)
    here.expect(buffer[-1, 150:200], pattern(150)[100:])

    fill(here, buffer, 1)
    remote.write(buffer)
    owner.call(lambda site: check(site, site.served, 1))
    assert here.engine.stats()["transports"][case.transport]["bytes_written"] == NBYTES
