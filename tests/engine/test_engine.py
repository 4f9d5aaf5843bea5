"""The engine object: its statistics, its errors, closing it and importing it."""

import gc
import math
import pickle
import socket
import subprocess
import sys
import weakref

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import BIG, SMALL, assert_same, pattern
from tests.support.child import child_environment
from tests.support.relay import split_address

BUILT_INS = {
    "PeerLostError": ConnectionError,
    "TransferTimeoutError": TimeoutError,
    "TransferCancelledError": RuntimeError,
    "StaleTicketError": LookupError,
    "AccessDeniedError": PermissionError,
    "OutOfRangeError": IndexError,
    "UnavailableError": RuntimeError,
    "CheckpointError": ValueError,
    "InvalidArgumentError": ValueError,
    "InvalidTicketError": ValueError,
    "ClosedError": ValueError,
}


@pytest.mark.parametrize("name", BUILT_INS)
def test_an_error_is_also_the_matching_built_in_and_can_be_pickled(name):
    error = pickle.loads(pickle.dumps(getattr(ferry, name)("what happened")))
    assert isinstance(error, ferry.FerryError)
    assert isinstance(error, BUILT_INS[name])
    assert str(error) == "what happened"


def test_an_error_names_the_operation_the_peer_and_the_cause(here, owner):
    def message(action):
        with pytest.raises(ferry.FerryError) as caught:
            action()
        assert owner.address in str(caught.value)
        return str(caught.value)

    remote = here.engine.open(owner.serve(writable=False))
    too_long = message(lambda: remote.read(here.blank(SMALL + 1)))
    assert "read" in too_long
    assert str(SMALL) in too_long
    refused = message(lambda: remote.write(here.blank(1)))
    assert "write" in refused
    assert "read-only" in refused
    owner.revoke()
    assert "closed" in message(remote.read)


@pytest.mark.parametrize("transport", ["cma", "tcp"])
def test_stats_count_what_succeeded_on_each_transport(new_site, owner, transport):
    here = new_site(transports=[transport])
    remote = here.engine.open(owner.serve(BIG))
    remote.read(here.blank(BIG))
    remote.start_read_blocks(here.blank(SMALL), [0, 50], [0, 500], 20).wait()
    remote.write(here.blank(BIG))
    owner.revoke()
    with pytest.raises(ferry.StaleTicketError):
        remote.read(here.blank(SMALL))

    stats = here.engine.stats()
    expected = {"reads": 2, "writes": 1, "bytes_read": BIG + 40, "bytes_written": BIG}
    assert stats["transports"].pop(transport) == expected
    assert not any(any(counts.values()) for counts in stats["transports"].values())
    assert (stats["failed_transfers"], stats["pending_transfers"]) == (1, 0)


def test_stats_follow_regions_connections_transfers_and_notifications(here, owner):
    def gauges(site):
        stats = site.engine.stats()
        return stats["regions"], stats["connections"], stats["notifications_queued"]

    assert owner.call(gauges) == (0, 0, 0)
    remote = here.engine.open(owner.serve())
    with owner.frozen():
        transfers = [remote.start_notify(b"") for _ in range(3)]
        assert here.engine.stats()["pending_transfers"] == 3
    for transfer in transfers:
        transfer.wait()
    assert owner.call(gauges) == (1, 1, 3)
    owner.call(lambda site: (site.region.close(), len(site.engine.notifications()))[1])
    assert owner.call(gauges) == (0, 1, 0)


def test_everything_that_closes_is_a_context_manager():
    with ferry.Engine() as engine:
        with engine.register(pattern(8)) as region, engine.open(region.ticket) as remote:
            assert (region.nbytes, region.writable, region.closed) == (8, False, False)
        assert region.closed
        assert remote.closed
        with engine.share([pattern(8)]) as shared:
            assert shared.version == 0
        with pytest.raises(ferry.ClosedError), shared.update():
            pass
        assert engine.stats()["regions"] == 0
        assert not engine.closed
    assert engine.closed


def test_a_closed_engine_closes_what_it_made_and_refuses_more(engine):
    region, shared = engine.register(pattern(8)), engine.share([pattern(8)])
    remote = engine.open(region.ticket)
    engine.close()
    assert region.closed
    for attempt in (
        remote.read,
        lambda: engine.register(pattern(8)),
        lambda: engine.share([pattern(8)]),
        lambda: engine.open(region.ticket),
        lambda: engine.fetch(shared.ticket),
        lambda: engine.empty(8, np.uint8),
        lambda: engine.notifications(timeout=math.inf),
    ):
        with pytest.raises(ferry.ClosedError):
            attempt()
    for thing in (region, shared, remote, engine):
        thing.close()


def test_an_engine_that_nobody_holds_lives_only_as_long_as_its_regions(engine):
    region = ferry.Engine().register(pattern(8))
    ticket, forgotten = region.ticket, weakref.ref(region)
    del region
    gc.collect()
    assert_same(engine.open(ticket).read(), pattern(8))
    forgotten().close()
    gc.collect()
    socket.create_server(split_address(ticket.address)).close()


def test_live_objects_cannot_be_pickled(engine):
    region = engine.register(pattern(8))
    for thing in (engine, region, engine.open(region.ticket)):
        with pytest.raises(TypeError):
            pickle.dumps(thing)


@pytest.mark.parametrize("timeout", [-1, math.nan])
def test_a_bad_default_timeout_is_refused(timeout):
    with pytest.raises(ferry.InvalidArgumentError):
        ferry.Engine(timeout=timeout)


@pytest.mark.parametrize("timeout", [1e10, 1e300, 10**30, math.inf])
def test_an_enormous_timeout_does_not_wrap_around(new_site, owner, timeout):
    here = new_site(timeout=timeout)
    remote = here.engine.open(owner.serve())
    with owner.frozen():
        transfer = remote.start_write(here.blank(8), timeout=timeout)
        with pytest.raises(ferry.TransferTimeoutError):
            transfer.wait(timeout=0.12)
        assert not transfer.done()
    transfer.wait(timeout=timeout)


@pytest.mark.parametrize(
    "tree", [{"a": {1, 2}}, {("a", "b"): 1}, [object()]], ids=["set", "tuple_key", "object"]
)
def test_a_tree_that_would_need_pickling_cannot_be_shared(engine, tree):
    with pytest.raises(TypeError):
        engine.share(tree)
    assert engine.stats()["regions"] == 0


SNAPSHOT = """
import os, resource, sys
import numpy

def snapshot():
    with open("/proc/self/status") as status:
        signals = [line for line in status if line.startswith(("SigBlk", "SigIgn", "SigCgt"))]
    threads, descriptors = os.listdir("/proc/self/task"), os.listdir("/proc/self/fd")
    limits = [resource.getrlimit(kind) for kind in range(16)]
    return signals, threads, descriptors, limits, dict(os.environ), sys.getswitchinterval()

before = snapshot()
import tensorferry
assert snapshot() == before, (before, snapshot())

with tensorferry.Engine() as engine:
    engine.open(engine.register(numpy.zeros(3)).ticket).read()
print(*{"torch", "ml_dtypes", "ray"} & set(sys.modules), end="")
"""


def test_importing_changes_nothing_and_using_loads_no_optional_package():
    command = [sys.executable, "-c", SNAPSHOT]
    done = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
