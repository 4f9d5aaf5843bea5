"""Batches by address, across many regions."""

import asyncio

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry._buffers import view_of
from tests.support import BRIEF, MARK, KiB, eventually, pattern, promptly, settle

REGIONS, PAGES, PAGE = 3, 8, 16 * KiB
NBYTES = PAGES * PAGE


def address_of(buffer):
    return view_of(buffer).address


def publish(site, writable=True):
    site.arrays = [site.filled(NBYTES, seed) for seed in range(REGIONS)]
    site.regions = [site.engine.publish(each, writable=writable) for each in site.arrays]
    pairs = zip(site.arrays, site.regions, strict=True)
    return site.engine.ticket, [(address_of(a), NBYTES, region.ticket) for a, region in pairs]


def contents(site):
    return np.concatenate([site.load(each) for each in site.arrays])


def payloads(site, count):
    taken = []
    eventually(lambda: taken.extend(site.engine.notifications()) or len(taken) >= count)
    assert all(each.region is None for each in taken)
    return [each.payload for each in taken]


@pytest.fixture(params=["address", "ticket"])
def attached(request, here, owner):
    """The owner's address space, and the address of each of its pages."""
    ticket, regions = owner.call(publish)
    space = here.engine.attach(owner.address if request.param == "address" else ticket)
    if request.param == "ticket":
        space.set_regions(regions)
    return space, np.array([start + page * PAGE for start, *_ in regions for page in range(PAGES)])


def run(space, verb, *arguments, **options):
    result = getattr(space, verb)(*arguments, **options)
    if verb.startswith("start_"):
        result.wait()
    return result


@pytest.mark.parametrize("start", ["", "start_"])
def test_one_batch_moves_pages_of_every_region_and_then_notifies(here, owner, attached, start):
    space, pages = attached
    order = np.random.default_rng(0).permutation(len(pages))
    buffer = here.blank(REGIONS * NBYTES)
    local = address_of(buffer) + PAGE * np.arange(len(pages))
    for _ in range(2):  # The second time, the regions are open.
        expected = owner.call(contents).reshape(-1, PAGE)[order].ravel()
        run(space, f"{start}read", local, pages[order], PAGE, notify=b"read")
        here.expect(buffer, expected)
        transfer = run(space, f"{start}write", local, pages, [PAGE] * len(pages), notify=b"wrote")
        assert owner.call(payloads, 2) == [b"read", b"wrote"]
        assert np.array_equal(owner.call(contents), expected)
    if start:
        assert (transfer.nbytes, transfer.cancel()) == (REGIONS * NBYTES, False)
        assert transfer.transport in here.engine.transports
        assert transfer.timings.moving > 0


def test_a_batch_can_be_awaited(here, attached):
    async def read():
        await asyncio.create_task(space.start_read(address_of(buffer), int(pages[PAGES]), PAGE))

    (space, pages), buffer = attached, here.blank(PAGE)
    asyncio.run(read())
    here.expect(buffer, pattern(NBYTES, 1)[:PAGE])


def test_where_destinations_overlap_the_last_block_wins(here, owner, attached):
    (space, pages), buffer = attached, here.blank(100)
    offsets, sources, lengths = [0, 0, 20, 10, 90], pages[[0, 0, PAGES, 1, 2]], [50, 50, 60, 20, 0]
    space.read(address_of(buffer) + np.array(offsets), sources, lengths)
    expected = np.full(100, MARK, np.uint8)
    for offset, page, length in zip(offsets, [0, 0, PAGES, 1, 2], lengths, strict=True):
        expected[offset : offset + length] = owner.call(contents)[page * PAGE :][:length]
    here.expect(buffer, expected)


@pytest.mark.parametrize("seed", range(3))
def test_many_small_blocks_overlap_as_if_moved_one_by_one(here, owner, attached, seed):
    (space, pages), buffer = attached, here.blank(600)
    offsets, sources, lengths = np.random.default_rng(seed).integers(0, [500, 24, 30], (60, 3)).T
    space.start_read(address_of(buffer) + offsets, pages[sources], lengths.astype(">u2")).wait()
    expected, served = np.full(600, MARK, np.uint8), owner.call(contents)
    for offset, page, length in zip(offsets, sources, lengths, strict=True):
        expected[offset : offset + length] = served[page * PAGE :][:length]
    here.expect(buffer, expected)


@pytest.mark.parametrize("verb", ["write", "start_write"])
def test_one_bad_block_stops_the_whole_batch_before_it_begins(here, owner, attached, verb):
    (space, pages), source = attached, here.blank(PAGE)
    before, local = owner.call(contents), [address_of(source)] * 2
    with pytest.raises(ferry.AccessDeniedError, match="not inside one registration"):
        run(space, verb, local, [pages[0], pages[-1] + 1], PAGE, notify=b"no")
    with pytest.raises(ferry.OutOfRangeError, match="outside the address space"):
        run(space, verb, local, [pages[0], -1], PAGE)
    with pytest.raises(ferry.InvalidArgumentError, match="unequal length"):
        run(space, verb, local, [pages[0]], PAGE)
    with pytest.raises(ferry.InvalidArgumentError, match="flat list"):
        run(space, verb, local, pages[:2, None], PAGE)
    with pytest.raises(TypeError, match="lengths must be integers"):
        run(space, verb, local, pages[:2], [1.5, 2])
    with pytest.raises(ferry.InvalidArgumentError, match="at most 64 KiB"):
        run(space, verb, local, pages[:2], PAGE, notify=bytes(65 * KiB))
    space.notify(b"after")
    assert owner.call(payloads, 1) == [b"after"]
    assert np.array_equal(owner.call(contents), before)


def test_a_closed_region_fails_its_batch_and_sends_no_notification(here, owner, attached):
    (space, pages), source = attached, here.filled(PAGE, 1)
    batch = [address_of(source)] * 2, pages[[0, PAGES]], PAGE
    space.write(*batch)
    owner.call(lambda site: site.regions[1].close())
    owner.call(lambda site: site.store(site.arrays[1], MARK))
    with pytest.raises((ferry.StaleTicketError, ferry.AccessDeniedError)):
        space.start_write(*batch, notify=b"no").wait()
    space.notify(b"after")
    assert owner.call(payloads, 1) == [b"after"]
    assert (owner.call(contents)[NBYTES : 2 * NBYTES] == MARK).all()


@pytest.mark.parametrize("verb", ["read", "start_read"])
def test_a_range_that_is_published_anew_is_found_again(here, owner, verb):
    def again(site):
        site.regions[0].close()
        site.store(site.arrays[0], pattern(NBYTES, 9))
        site.engine.publish(site.arrays[0])

    start, buffer = owner.call(publish)[1][0][0], here.blank(NBYTES)
    space = here.engine.attach(owner.address)
    space.read(address_of(buffer), start, NBYTES)
    owner.call(again)
    run(space, verb, address_of(buffer), start, NBYTES)
    here.expect(buffer, pattern(NBYTES, 9))
    with pytest.raises(ferry.AccessDeniedError, match="read-only"):
        space.write(address_of(buffer), start, 1)


def test_starts_do_not_wait_for_a_frozen_owner_and_time_out_together(here, owner, attached):
    (space, pages), buffer = attached, here.blank(PAGE)
    with owner.frozen(), promptly():
        reads = [
            space.start_read(address_of(buffer), int(pages[0]), PAGE, timeout=BRIEF)
            for _ in range(100)
        ]
        cancelled = space.start_read(address_of(buffer), int(pages[0]), PAGE)
        assert cancelled.cancel()
        for transfer in reads:
            with pytest.raises(ferry.TransferTimeoutError, match=owner.address):
                transfer.wait()
        with pytest.raises(ferry.TransferTimeoutError):
            space.ping(timeout=BRIEF)
    space.ping()
    space.notify(b"thawed")
    here.expect(buffer, np.full(PAGE, MARK, np.uint8))


@pytest.mark.needs(reads_need_owner=True)
@pytest.mark.parametrize("end", ["cancel", "close", "engine"])
def test_no_byte_lands_after_a_batch_has_been_ended(here, owner, attached, end):
    (space, pages), buffer = attached, here.blank(REGIONS * NBYTES)
    batch = address_of(buffer) + PAGE * np.arange(len(pages)), pages, PAGE
    space.read(*batch)
    here.store(buffer, MARK)
    with owner.frozen(), promptly():
        transfer = space.start_read(*batch, notify=b"no")
        settle()
        {"cancel": transfer.cancel, "close": space.close, "engine": here.engine.close}[end]()
        with pytest.raises(ferry.TransferCancelledError):
            transfer.wait(0)
    settle()
    here.expect(buffer, np.full(REGIONS * NBYTES, MARK, np.uint8))
    assert owner.call(lambda site: site.engine.notifications()) == []


@pytest.mark.parametrize("nbytes", [100, NBYTES])
def test_no_byte_of_a_cancelled_write_lands_after_its_flush(here, owner, attached, nbytes):
    (space, pages), source = attached, here.filled(NBYTES, 7)
    batch = [address_of(source)] * REGIONS, pages[::PAGES], nbytes
    space.write(*batch)
    with owner.frozen(), promptly():
        write = space.start_write(*batch)
        eventually(lambda: write.transport)
        with pytest.raises(ferry.InvalidArgumentError, match="that has ended"):
            space.start_flush(space.start_read([], [], []))
        settle()
        write.cancel()
        with pytest.raises(ferry.TransferTimeoutError):
            space.start_flush(write, timeout=BRIEF).wait()
        flush = space.start_flush(write)
    flush.wait()
    owner.call(lambda site: [site.store(each, MARK) for each in site.arrays])
    space.notify(b"after")
    settle()
    assert (owner.call(contents) == MARK).all()
    owner.call(lambda site: site.regions[0].close())
    space.start_flush(write).wait()
    owner.kill()
    with promptly():
        space.start_flush(write).wait()


@pytest.mark.parametrize("nbytes", [100, NBYTES])
@pytest.mark.parametrize("end", ["blocking", "background", "cancel"])
def test_a_write_expires_in_a_frozen_owner(here, owner, attached, end, nbytes):
    (space, pages), source = attached, here.filled(NBYTES, 7)
    batch = [address_of(source)] * REGIONS, pages[::PAGES], nbytes
    space.write(*batch)
    here.store(source, MARK)
    before = owner.call(contents)
    with owner.frozen(), promptly():
        if end == "cancel":
            (write := space.start_write(*batch, timeout=BRIEF)).cancel()
            space.start_flush(write).wait()
        else:
            with pytest.raises(ferry.TransferTimeoutError):
                run(space, "write" if end == "blocking" else "start_write", *batch, timeout=BRIEF)
    space.notify(b"after")
    settle()
    assert np.array_equal(owner.call(contents), before)


def test_a_background_read_does_not_wait_for_a_more_patient_one(here, owner, attached):
    (space, pages), buffer = attached, here.blank(2 * PAGE)
    first, second = ((address_of(buffer) + n * PAGE, int(pages[n]), PAGE) for n in range(2))
    space.read(*first)
    with owner.frozen(), promptly():
        patient, hasty = space.start_read(*first), space.start_read(*second, timeout=BRIEF)
        eventually(hasty.done)
    patient.wait()
    here.expect(buffer[:PAGE], pattern(NBYTES)[:PAGE])


def test_errors_name_the_verb_and_the_argument(here, owner, attached):
    space, pages = attached
    with pytest.raises(TypeError, match="the local addresses must be integers, not numpy"):
        space.read([np.zeros(4, np.uint8)], pages[:1], 4)
    for _ in range(2):  # The second time, it is connected.
        with owner.frozen(), pytest.raises(ferry.TransferTimeoutError, match=r"^notification to "):
            space.notify(b"", timeout=BRIEF)
        space.notify(b"")


def test_a_first_batch_finds_a_thousand_regions(here, owner):
    def publish_many(site):
        site.array = site.filled(1000 * 64)
        site.regions = [site.engine.publish(site.array[at : at + 64]) for at in range(0, 64000, 64)]
        return address_of(site.array)

    start, buffer = owner.call(publish_many), here.blank(1000 * 64)
    offsets = 32 * np.random.default_rng(0).permutation(2000)
    here.engine.attach(owner.address).read(address_of(buffer) + offsets, start + offsets, 32)
    here.expect(buffer, pattern(1000 * 64))


@pytest.mark.parametrize("verb", ["write", "start_write"])
def test_a_region_that_is_published_again_as_writable_can_be_written(here, owner, verb):
    def publish_again(site):
        site.regions[0].close()
        site.regions[0] = site.engine.publish(site.arrays[0], writable=True)

    start, source = owner.call(publish, False)[1][0][0], here.filled(PAGE, 7)
    space, block = here.engine.attach(owner.address), (address_of(source), start, PAGE)
    with pytest.raises(ferry.AccessDeniedError, match="read-only"):
        run(space, verb, *block)
    owner.call(publish_again)
    run(space, verb, *block)
    assert np.array_equal(owner.call(contents)[:PAGE], pattern(PAGE, 7))


def test_a_cancelled_notification_fails_no_other(owner, attached):
    space = attached[0]
    space.notify(b"first")
    with owner.frozen():
        cancelled, kept = space.start_notify(b"cancelled"), space.start_notify(b"kept")
        assert cancelled.cancel()
    kept.wait()
    assert owner.call(payloads, 2)[-1] == b"kept"


def test_a_dead_owner_fails_every_verb_and_an_unseen_write_is_reported(here, owner, attached):
    (space, pages), buffer = attached, here.blank(PAGE)
    block = address_of(buffer), int(pages[0]), PAGE
    space.read(*block)
    owner.kill()
    with promptly():
        for call in (
            space.ping,
            lambda: space.notify(b""),
            lambda: space.start_read(*block).wait(),
        ):
            with pytest.raises((ferry.PeerLostError, ferry.StaleTicketError)):
                call()
        eventually(space.start_write(*block).done)
        with pytest.raises(ferry.FerryError, match="unnoticed"):
            here.engine.close()


def test_notifications_arrive_in_order(owner, attached):
    sent = [b"%d" % number for number in range(300)]
    transfers = list(map(attached[0].start_notify, sent))
    assert owner.call(payloads, len(sent)) == sent
    assert [each.wait() for each in transfers] == [None] * len(sent)


def test_published_memory_is_contiguous_and_apart(here):
    array = here.blank(100)
    device, start = view_of(array).device, address_of(array)
    region = here.engine.publish(ferry.Buffer(start, 60, device))
    for buffer, cause in (
        (ferry.Buffer(start + 59, 2, device), "overlaps"),
        (ferry.Buffer(start + 60, 0, device), "at least one byte"),
        (np.zeros(8)[::2], "contiguous"),
    ):
        with pytest.raises(ferry.InvalidArgumentError, match=cause):
            here.engine.publish(buffer)
    region.close()
    assert here.engine.publish(array).nbytes == 100


def test_a_stranger_finds_nothing_by_address(new_site, owner):
    start = owner.call(publish)[1][0][0]
    stranger = new_site(key="another")
    with pytest.raises(ferry.AccessDeniedError, match="key"):
        stranger.engine.attach(owner.address).read(address_of(stranger.blank(1)), start, 1)


def test_a_blocking_write_does_not_overtake_one_that_was_started(here, owner, attached):
    space, pages = attached
    older, newer = here.filled(PAGE, 7), here.filled(PAGE, 8)
    for _ in range(5):
        first = space.start_write(address_of(older), int(pages[0]), PAGE)
        space.write(address_of(newer), int(pages[0]), PAGE)
        first.wait()
        assert np.array_equal(owner.call(contents)[:PAGE], pattern(PAGE, 8))


@pytest.mark.parametrize("verb", ["read", "start_read"])
def test_a_bad_block_is_refused_even_if_a_later_one_covers_it(here, attached, verb):
    space, pages = attached
    buffer = here.blank(PAGE)
    space.read(address_of(here_too := here.blank(PAGE)), int(pages[0]), PAGE)
    with pytest.raises(ferry.AccessDeniedError):
        run(space, verb, [address_of(buffer)] * 2, [0x1000, int(pages[0])], PAGE)
    here.expect(here_too, pattern(PAGE))
    assert (here.load(buffer) == MARK).all()
