"""A version never changes, the trainer never waits, and memory is bounded."""

import gc
import math
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import tensorferry as ferry
from tensorferry._weights import losses, source
from tests.support import BRIEF, PROMPT, Loop, MiB, eventually, promptly, settle
from tests.weights.stamps import advance, assert_at, start_sharing, tree_of


def test_a_change_outside_an_update_reaches_no_reader(here, reader):
    ticket = start_sharing(here)
    here.tree["a"] += 5
    here.tree["step"] = 77
    assert_at(reader.fetch(ticket), 0)
    assert_at(reader.fetch(ticket, into=tree_of(9)), 0)


def test_the_last_few_versions_can_be_asked_for_by_number(here, reader):
    ticket = start_sharing(here, keep=3)
    advance(here, 4)
    for version in (2, 3, 4):
        assert_at(reader.fetch(ticket, version=version), version)
    with pytest.raises(ferry.VersionDroppedError, match=r"version 1, only \[2, 3, 4\]"):
        reader.fetch(ticket, version=1)
    with promptly(), pytest.raises(ferry.TransferTimeoutError, match="at version 4, not 5"):
        reader.fetch(ticket, version=5, timeout=BRIEF)


def test_numbers_may_skip_but_not_fall(engine):
    share = engine.share({"w": np.zeros(1)}, version=100)
    assert (share.version, share.publish(), share.publish(150)) == (100, 101, 150)
    with share.update(version=200):
        pass
    with pytest.raises(ferry.InvalidArgumentError, match="cannot follow version 200"):
        share.publish(200)
    with pytest.raises(ferry.VersionDroppedError, match="version 170"):
        engine.fetch(share.ticket, version=170)
    assert engine.fetch_versioned(share.ticket)[1] == share.version == 200


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"keep": 0}, ferry.InvalidArgumentError, "keep is 1 or more"),
        ({"version": -1}, ferry.InvalidArgumentError, "0 or more"),
        ({"version": 1.5}, TypeError, "integer"),
        ({"dtype": "int8"}, ferry.InvalidArgumentError, "dtype is one of"),
        ({"dtype": "float16", "snapshot": False}, ferry.InvalidArgumentError, "snapshot=False"),
        ({"name": ""}, ferry.InvalidArgumentError, "1 to 255"),
        ({"group": "world"}, TypeError, "process group"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing_open(engine, options, kind, cause):
    with pytest.raises(kind, match=cause):
        engine.share({"w": np.zeros(1)}, **options)
    assert engine.stats()["regions"] == 0


def test_a_function_is_called_for_each_version(engine):
    steps = iter(range(9))
    share = engine.share(lambda: tree_of(next(steps)))
    share.publish()
    assert_at(engine.fetch(share.ticket), 1)


def test_a_publication_that_fails_leaves_the_last_version(here, reader):
    ticket = start_sharing(here)
    here.tree["bad"] = object()
    with pytest.raises(TypeError, match="'bad'"):
        advance(here)
    assert_at(reader.fetch(ticket), 0)
    del here.tree["bad"]
    assert here.shared.publish() == 1
    assert_at(reader.fetch(ticket), 1)


def test_memory_is_bounded_by_keep(spawn, reader):
    trainer = spawn(fresh=True)
    process = psutil.Process(trainer.pid)
    before = process.memory_info().rss
    subscription = reader.subscribe(trainer.call(start_sharing, 32 * MiB))
    for _ in range(12):
        trainer.call(advance)
        subscription.sync()
    # The tensors, two versions, and the one being written.
    assert process.memory_info().rss - before < 4.8 * 32 * MiB
    assert trainer.call(lambda site: site.engine.stats()["regions"]) == 4
    trainer.call(lambda site: (site.shared.close(), vars(site).pop("tree"), gc.collect()))
    assert process.memory_info().rss - before < 32 * MiB


def publishing_before_each_read(monkeypatch, publish):
    read = source.Source.read
    monkeypatch.setattr(source.Source, "read", lambda *arguments: (publish(), read(*arguments)))


def test_a_slow_reader_keeps_its_version_while_the_trainer_goes_on(here, new_site, monkeypatch):
    ticket = start_sharing(here)
    publishing_before_each_read(monkeypatch, lambda: advance(here, 5))
    tree, version = new_site(transports=["tcp"]).engine.fetch_versioned(ticket, into=tree_of(9))
    assert (version, here.shared.version) == (0, 5)
    assert_at(tree, 0)


@pytest.mark.parametrize("options", [{"keep": 1}, {"snapshot": False}], ids=["keep", "live"])
def test_a_reader_whose_versions_are_dropped_gives_up(here, new_site, monkeypatch, options):
    ticket, into = start_sharing(here, **options), tree_of(77)
    publishing_before_each_read(monkeypatch, lambda: advance(here))
    with promptly(), pytest.raises(ferry.VersionDroppedError, match="in a row"):
        new_site(transports=["tcp"]).engine.fetch(ticket, into=into)
    assert here.shared.version == losses.MAX_MOVES + 1
    assert_at(into, 77)


def hold_the_newest(site, ticket):
    """Begin to read the newest version, and only then let go of the one before."""
    earlier, site.stream = getattr(site, "stream", None), site.engine.subscribe(ticket).tensors()
    next(site.stream)
    if earlier:
        earlier.close()


def test_a_reader_that_lost_its_version_comes_before_later_fetches(
    here, spawn, new_site, monkeypatch
):
    ticket, rival = start_sharing(here), spawn()
    rival.call(hold_the_newest, ticket)
    advance(here)

    def publish_twice_while_the_rival_starts_again():
        advance(here)
        rival.call(hold_the_newest, ticket)
        eventually(lambda: len(here.shared.readers()) == 2)
        advance(here)

    publishing_before_each_read(monkeypatch, publish_twice_while_the_rival_starts_again)
    engine = new_site(transports=["tcp"]).engine
    tree, version = engine.fetch_versioned(ticket, into=tree_of(9), timeout=PROMPT)
    assert (version, here.shared.version) == (2, 5)
    assert_at(tree, 2)


@pytest.mark.parametrize("timeout", [3600, math.inf])
def test_a_reader_that_waits_for_room_goes_on_if_the_trainer_pauses(
    here, spawn, new_site, monkeypatch, timeout
):
    ticket, steps = start_sharing(here), iter([1])
    spawn().call(hold_the_newest, ticket)
    advance(here)
    publishing_before_each_read(monkeypatch, lambda: advance(here, next(steps, 0)))
    with new_site(transports=["tcp"]).engine.subscribe(ticket, into=tree_of(9)) as weights:
        assert weights.start_prefetch(timeout=timeout).wait(PROMPT).commit() == 2
        assert_at(weights.tree, 2)


def test_a_reader_waits_for_room_until_its_timeout(here, spawn, new_site, monkeypatch):
    ticket = start_sharing(here)
    spawn().call(hold_the_newest, ticket)
    advance(here)
    publishing_before_each_read(monkeypatch, lambda: advance(here))
    engine, started = new_site(transports=["tcp"]).engine, time.monotonic()
    with pytest.raises(ferry.VersionDroppedError, match=r"in a row.*room.*longer timeout"):
        engine.fetch(ticket, timeout=2)
    assert 2 <= time.monotonic() - started < 2 + PROMPT
    eventually(lambda: [reader.fetching for reader in here.shared.readers()] == [0])


@pytest.mark.parametrize("steps", [0, 3])
def test_a_stream_yields_nothing_until_its_version_has_room(here, spawn, new_site, steps):
    ticket, rival = start_sharing(here), spawn()
    rival.call(hold_the_newest, ticket)
    advance(here)
    subscription = new_site(transports=["tcp"]).engine.subscribe(ticket)
    tensors = subscription.tensors(max_bytes=MiB)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(next, tensors)
        eventually(lambda: len(here.shared.readers()) == 2)
        advance(here, steps)
        settle()
        assert not first.done()
        rival.call(lambda site: site.stream.close())
        tree = dict([first.result(PROMPT)])
    advance(here, 3)
    tree.update(tensors)
    assert subscription.version == 1 + steps
    assert_at({**tree, "step": 1 + steps}, 1 + steps)


@pytest.mark.parametrize("options", [{"timeout": 2}, {"version": 1}], ids=["paused", "exact"])
def test_a_stream_goes_without_room_if_it_has_no_better_choice(here, spawn, new_site, options):
    ticket = start_sharing(here)
    spawn().call(hold_the_newest, ticket)
    advance(here)
    subscription = new_site(transports=["tcp"]).engine.subscribe(ticket)
    with promptly():
        tree = dict(subscription.tensors(max_bytes=MiB, **options))
    assert_at({**tree, "step": subscription.version}, 1)


def test_several_slow_readers_all_finish(owner, new_site, monkeypatch):
    ticket = owner.call(start_sharing, MiB // 2)
    owner.call(lambda site: setattr(site, "loop", Loop(lambda: (advance(site), time.sleep(0.01)))))
    publishing_before_each_read(monkeypatch, lambda: time.sleep(0.15))
    engine = new_site(transports=["tcp"]).engine
    loops = []
    for _ in range(3):
        loops.append(
            Loop(lambda: assert_at(*engine.fetch_versioned(ticket, into=tree_of(0, MiB // 2))))
        )
        time.sleep(0.05)
    for loop in loops:
        loop.advance(2)
    for loop in loops:
        loop.stop()
    owner.call(lambda site: site.loop.stop())


def test_waiting_for_a_version_sends_no_requests(owner, reader):
    def requests():
        rows = reader.stats()["operations"]
        return sum(row["count"] for row in rows if row["operation"] == "request")

    waiting = reader.subscribe(owner.call(start_sharing)).start_prefetch(min_version=1)
    eventually(requests)
    settle(), settle()
    before = requests()
    time.sleep(1)
    assert requests() == before
    owner.call(advance)
    assert waiting.wait(5).version == 1


def test_readers_say_which_version_they_hold(here, reader):
    ticket = start_sharing(here)
    assert here.shared.readers() == []
    with reader.subscribe(ticket) as subscription:
        subscription.sync()
        advance(here)
        staged = subscription.prefetch()
        eventually(lambda: here.shared.readers() == [(reader.address, 0, None)])
        staged.commit()
        eventually(lambda: here.shared.readers()[0].version == 1)
        time.sleep(1.5)
        assert here.shared.readers()[0].peer == reader.address
    reader.fetch(ticket)
    eventually(lambda: here.shared.readers() == [])


def test_a_forked_child_cannot_use_a_share_or_harm_it(here, reader):
    subscription = reader.subscribe(start_sharing(here))
    staged = subscription.prefetch()
    if (child := os.fork()) == 0:
        refused = 0
        for call in (here.shared.publish, subscription.sync, staged.commit):
            try:
                call()
            except ferry.ClosedError:
                refused += 1
        here.shared.close(), subscription.close()
        os._exit(refused)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
    advance(here, 4)
    staged.commit()
    assert_at(subscription.tree, 0)
    assert subscription.sync() == 4
