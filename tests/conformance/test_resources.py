"""Idle engines use no CPU, and long use makes nothing grow."""

import contextlib
import resource
import time

import pytest

import tensorferry as ferry
from tests.support import (
    BIG,
    SANITIZED,
    SMALL,
    Loop,
    MiB,
    Site,
    cpu_share,
    eventually,
    idle_cpu_share,
    pattern,
    settle,
    usage,
)
from tests.support.resources import heap_bytes, status_bytes, threads_of_devices
from tests.support.timing import SLOWDOWN


def connect(site, ticket):
    site.remote = site.engine.open(ticket)
    site.check_round_trip(site.remote)


def measure(site):
    return usage()


def measure_with_heap(site):
    """A leak into pages that the heap has already touched shows only in malloc's own count."""
    return usage(), heap_bytes()


def growth_since(child, measured, slack):
    """Peers clean up after a closed connection a moment later, so this waits for that."""

    def counts(now):
        return now.descriptors, now.threads, now.shared_mappings

    def settled():
        now = counts(child.call(measure))
        return all(new <= old + slack for new, old in zip(now, counts(before), strict=True))

    before, heap_before = measured
    with contextlib.suppress(AssertionError):
        eventually(settled)
    after, heap_after = child.call(measure_with_heap)
    assert settled(), f"{before} grew to {after}"
    return max(after.private_bytes - before.private_bytes, heap_after - heap_before)


def assert_flat(children, work, slack=0, slack_bytes=MiB):
    """A leak grows every time, whereas a buffer that a busy moment first touches grows once."""
    growths = []
    for _ in range(3):
        before = [child.call(measure_with_heap) for child in children]
        work()
        growths.append([growth_since(*each, slack) for each in zip(children, before, strict=True)])
        if SANITIZED or max(growths[-1]) < slack_bytes:
            return
    raise AssertionError(f"private memory grew every time, by {growths} bytes")


def test_connected_engines_are_idle_and_so_is_one_that_waits(spawn):
    def idle(site):
        settle()
        return idle_cpu_share(1)

    def wait_in_vain(site):
        def wait():
            with contextlib.suppress(ferry.TransferTimeoutError):
                site.remote.write(src, timeout=1)

        src = site.blank(SMALL)
        return cpu_share(wait)

    owner, user, stuck, waiter = (spawn(fresh=True) for _ in range(4))
    user.call(connect, owner.serve(BIG))
    waiter.call(connect, stuck.serve(BIG))
    stuck.freeze()
    owner.begin(idle)
    user.begin(idle)
    waiter.begin(wait_in_vain)
    assert owner.result() < 0.01 * SLOWDOWN
    assert user.result() < 0.01 * SLOWDOWN
    # Waking up to check the timeout and Ctrl-C costs a little; spinning would cost it all.
    assert waiter.result() < 0.05 * SLOWDOWN


def test_regions_and_transfers_leak_nothing(case, spawn):
    def rounds(site, count):
        src, dst = site.filled(SMALL, seed=1), site.blank(SMALL)
        for index in range(count):
            with site.other.engine.register(site.other.blank(SMALL), writable=True) as region:
                remote = site.engine.open(region.ticket)
                remote.write(src, notify=b"written")
                remote.start_read(dst).wait()
                remote.start_write(src).cancel()
                remote.start_write(src)
            with contextlib.suppress(ferry.StaleTicketError):
                remote.read(dst)
            # The rest are just dropped.
            if index % 2:
                remote.abort()
            site.other.engine.notifications()

    def add_engine(site):
        site.other = Site()
        site.other.start(site.case)

    child = spawn(fresh=True)
    child.call(add_engine)
    child.call(rounds, 500 // SLOWDOWN)
    count = 300 if SANITIZED or not case.on_host else 3000 // SLOWDOWN
    assert_flat([child], lambda: child.call(rounds, count), slack=4)


def test_reconnecting_leaks_nothing_at_either_end(case, spawn):
    def visit(site, ticket, count):
        for index in range(count):
            visitor = Site()
            visitor.start(case, key="wrong" if index % 10 == 9 else None)
            with contextlib.suppress(ferry.AccessDeniedError):
                remote = visitor.engine.open(ticket)
                buffer = remote.read(visitor.blank(BIG if index % 10 == 0 else SMALL))
                remote.start_write(buffer)
            visitor.stop()

    owner, user = spawn(fresh=True), spawn(fresh=True, engine=False)
    ticket = owner.serve(BIG)
    user.call(visit, ticket, 30)
    settle()
    # UCX's workers and TLS's buffers leave the heap fragmented. Leaking them would cost far more.
    slack_bytes = 8 * MiB if case.transport == "ucx" else 3 * MiB if case.encrypted else MiB
    if not case.on_host:
        slack_bytes = 8 * MiB  # The pool of staging buffers grows to the most used at once.
    assert_flat([owner, user], lambda: user.call(visit, ticket, 100), slack_bytes=slack_bytes)


def test_many_transfers_use_no_more_sockets_than_one(spawn):
    def transfer(site):
        buffer = site.blank(64)
        for _ in range(2000):
            site.remote.write(site.remote.read(buffer))

    owner, user = spawn(fresh=True), spawn(fresh=True)
    user.call(connect, owner.serve())
    user.call(transfer)
    before = [child.call(measure).descriptors for child in (owner, user)]
    user.call(transfer)
    assert [child.call(measure).descriptors for child in (owner, user)] == before


def test_closing_an_engine_gives_everything_back(case, spawn, here):
    child, ticket = spawn(fresh=True, engine=False), here.serve(BIG)

    def live_once():
        child.start(case)
        child.call(connect, ticket)
        with here.engine.open(child.serve(BIG)) as remote:
            here.check_round_trip(remote)
        child.call(Site.stop)

    def settled():
        # An importer on an NPU keeps the child's export open until it sees the region closed.
        if not case.on_host:
            eventually(lambda: not child.call(lambda site: threads_of_devices()))
        return child.call(measure)

    if not case.on_host:
        live_once()  # A driver and its pooled buffers last as long as the process.
    unused = settled()
    live_once()
    once = settled()
    assert once.descriptors == unused.descriptors
    assert once.shared_mappings == unused.shared_mappings
    for _ in range(3):
        live_once()
    assert settled().threads == once.threads


def test_ten_thousand_regions_need_no_locked_memory(case, here, spawn):
    def register(site):
        values = site.filled(10_000 * 16)
        return [site.engine.register(values[at : at + 16]).ticket for at in range(0, 160_000, 16)]

    owner = spawn(fresh=True, engine=False)
    owner.call(lambda site: resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, 0)))
    owner.start(case)
    tickets, values = owner.call(register), pattern(160_000).reshape(-1, 16)
    for index in range(9999, 0, -101):
        here.expect(here.engine.open(tickets[index]).read(), values[index])
    # rdma pins its rings, and those regions that a peer has opened.
    pinned = 32 * MiB if case.transport == "rdma" else 0
    assert owner.call(lambda site: status_bytes("VmLck") + status_bytes("VmPin")) <= pinned


@pytest.mark.skipif(SANITIZED, reason="a sanitizer's shadow memory grows with what is touched")
def test_a_contiguous_transfer_is_not_staged(spawn):
    nbytes = 96 * MiB

    def watch_memory(site):
        site.start_bytes = site.peak_bytes = status_bytes("RssAnon")

        def sample():
            site.peak_bytes = max(site.peak_bytes, status_bytes("RssAnon"))
            time.sleep(0.001)

        site.loop = Loop(sample)

    def growth(site):
        site.loop.advance()
        site.loop.stop()
        return site.peak_bytes - site.start_bytes

    owner, user = spawn(), spawn()
    ticket = owner.serve(nbytes)
    user.call(lambda site: setattr(site, "buffer", site.blank(nbytes)))
    for child in (owner, user):
        child.call(watch_memory)
    user.call(lambda site: site.engine.open(ticket).read(site.buffer).nbytes)
    user.call(lambda site: site.engine.open(ticket).write(site.buffer))
    assert owner.call(growth) < 32 * MiB
    assert user.call(growth) < 32 * MiB
