"""What an engine holds for arrays, links and remotes that nobody is using."""

import contextlib
import gc
import os
import resource
import time

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import BIG, PATIENCE, SANITIZED, SMALL, KiB, MiB, eventually, pattern, promptly
from tests.support.resources import descriptors, shared_mappings, status_bytes


def limit_descriptors(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))


def segments():
    return [line for line in shared_mappings() if "/memfd:tensorferry " in line]


def test_a_link_that_no_remote_uses_closes_and_an_open_remote_keeps_its_own(new_site, owner):
    ticket = owner.serve(BIG)
    done, busy = (new_site(transports=["tcp"]) for _ in range(2))
    with done.engine.open(ticket) as remote:
        done.check_round_trip(remote)
    kept = busy.engine.open(ticket)
    eventually(lambda: done.engine.stats()["connections"] == 0, PATIENCE)
    assert busy.engine.stats()["connections"] == 1
    eventually(lambda: owner.call(lambda site: site.engine.stats()["connections"]) == 1)
    done.check_round_trip(done.engine.open(ticket))
    busy.check_round_trip(kept)


@pytest.mark.parametrize("transports", [None, ["tcp"]], ids=["local", "tcp"])
def test_a_reader_can_visit_more_owners_than_it_has_descriptors(spawn, transports):
    def serve(site):
        site.owners, array = [ferry.Engine() for _ in range(70)], pattern(4 * MiB)
        return [each.register(array).ticket for each in site.owners]

    def visit(site, tickets):
        limit_descriptors(80)
        for ticket in tickets:
            with site.engine.open(ticket) as remote:
                site.expect(remote.read(), pattern(4 * MiB))

    spawn(fresh=True, transports=transports).call(visit, spawn(fresh=True).call(serve))


@pytest.mark.parametrize("end", ["close", "kill"])
def test_an_idle_remote_lets_go_of_a_region_that_is_gone(spawn, end):
    def serve(site):
        site.region = site.engine.register(site.engine.empty(BIG, np.uint8))
        return site.region.ticket

    owner, reader = spawn(fresh=True), spawn(fresh=True)
    reader.connect(owner.call(serve))
    assert reader.call(lambda site: len(segments())) == 1
    owner.kill() if end == "kill" else owner.call(lambda site: site.region.close())
    eventually(lambda: not reader.call(lambda site: segments()))


@pytest.mark.slow
def test_thousands_of_large_arrays_fit_in_the_usual_limit_and_give_their_memory_back(engine, spawn):
    def allocate(site):
        limit_descriptors(1024)
        site.arrays = [site.engine.empty(4 * MiB, np.uint8) for _ in range(2000)]
        for number, array in enumerate(site.arrays):
            array[[0, -1]] = number % 251
        return site.engine.register([array[-1:] for array in site.arrays]).ticket, len(
            descriptors()
        )

    def free_all_but_a_few(site):
        site.engine.close()
        site.arrays = site.arrays[::100]
        assert [array[0] for array in site.arrays] == [n % 251 for n in range(0, 2000, 100)]
        return status_bytes("RssShmem")

    owner = spawn(fresh=True)
    ticket, held = owner.call(allocate)
    with engine.open(ticket) as remote:
        assert remote.transport == "mapped"
        assert remote.read(np.empty(2000, np.uint8)).tolist() == [n % 251 for n in range(2000)]
    assert held < 128
    assert owner.call(free_all_but_a_few) < 100 * MiB


@pytest.mark.skipif(SANITIZED, reason="UBSan opens a pipe to check a type, and aborts if it cannot")
@pytest.mark.parametrize("transports", [None, ["tcp"]], ids=["local", "tcp"])
@pytest.mark.parametrize("free", [0, 1])
def test_an_owner_that_is_out_of_descriptors_says_so(new_site, spawn, transports, free):
    def use_them_up(site):
        site.listener = site.engine.listen_blocking()
        limit_descriptors(64)
        site.taken = []
        with contextlib.suppress(OSError):
            while True:
                site.taken.append(os.dup(0))
        for _ in range(free):
            os.close(site.taken.pop())
        return site.listener.address

    owner, here = spawn(fresh=True), new_site(transports=transports)
    ticket, address = owner.serve(), owner.call(use_them_up)
    if free:
        # One is enough for tcp, but not for the rings.
        remote = here.engine.open(ticket)
        assert transports or "run out of file descriptors" in remote.passed_over["ring"]
    else:
        for connect in (
            lambda: here.engine.open(ticket),
            lambda: here.engine.connect_blocking(address),
        ):
            with promptly(), pytest.raises(ferry.UnavailableError, match="run out of file desc"):
                connect()
    owner.call(lambda site: [os.close(each) for each in site.taken])
    here.check_round_trip(here.engine.open(ticket))


@pytest.mark.parametrize("nbytes", [SMALL, BIG])
def test_a_block_is_not_reused_while_a_forked_child_may_hold_it(spawn, nbytes):
    def run(site):
        # Past the first few slabs, large arrays have neighbours too.
        neighbours = [site.engine.empty(BIG, np.uint8) for _ in range(55 * (nbytes == BIG))]
        neighbours.append(site.engine.empty(KiB, np.uint8))
        lent, (go, tell) = site.engine.empty(nbytes, np.uint8), os.pipe()
        lent[:], address = pattern(nbytes), lent.ctypes.data
        if (child := os.fork()) == 0:
            os.read(go, 1)
            os._exit(not np.array_equal(lent, pattern(nbytes)))
        del lent
        gc.collect()
        time.sleep(0.7)  # The engine looks for blocks to reclaim twice a second.
        for _ in range(4):
            neighbours.append(site.engine.empty(nbytes, np.uint8))
            neighbours[-1][:] = 0
        os.write(tell, b".")
        assert os.waitpid(child, 0)[1] == 0
        time.sleep(1.2)
        assert address in [
            each.ctypes.data for each in [site.engine.empty(nbytes, "u1") for _ in range(20)]
        ]

    spawn(fresh=True).call(run)
