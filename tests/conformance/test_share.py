"""Trees of tensors: a fetch always returns one whole version."""

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry._buffers import view_of
from tests.support import BRIEF, Loop, MiB, assert_same, pattern, promptly, settle

SIZES = {"head": 16, "body": MiB // 2, "legs": MiB // 4 + 3, "tail": 1}


def model(array=np.array):
    return {
        "embedding": array(pattern(6 * MiB).view(np.float32).reshape(-1, 512)),
        "layers": [
            {"weight": array(pattern(600, seed).reshape(20, 30)), "scale": array(np.array(0.5))}
            for seed in (1, 2)
        ],
        "pair": (array(np.zeros((0, 4), np.int16)), array(np.array([True, False]))),
        7: {"step": 12, "rate": 0.1, "name": "run", "best": None, "done": False, "none": []},
    }


def assert_same_tree(site, actual, expected):
    if isinstance(expected, np.ndarray):
        return site.expect(actual, expected)
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same_tree(site, ours, theirs)
    else:
        assert actual == expected


def share(site, build, **options):
    site.tree = build(site.array)
    site.shared = site.engine.share(site.tree, **options)
    return site.shared.ticket


def stamped(array):
    """A tree in which every element holds the version."""
    return {name: array(np.zeros(size, np.int64)) for name, size in SIZES.items()}


def stamp(site, names=SIZES):
    for name in names:
        site.store(site.tree[name], site.shared.version + 1)


def update(site):
    with site.shared.update():
        stamp(site)


def begin_update(site):
    site.updating = site.shared.update()
    site.updating.__enter__()
    stamp(site, ["head", "body"])


def finish_update(site):
    stamp(site)
    site.updating.__exit__(None, None, None)


def assert_whole(site, tree, version):
    for name, size in SIZES.items():
        site.expect(tree[name], np.full(size, version, np.int64))


def test_a_fetch_rebuilds_the_tree(case, here, owner):
    tree, version = here.engine.fetch_versioned(owner.call(share, model))
    assert_same_tree(here, tree, model())
    assert version == 0
    assert here.engine.stats()["transports"][case.transport]["bytes_read"] >= 6 * MiB


@pytest.mark.parametrize("snapshot", [True, False], ids=["snapshots", "live"])
@pytest.mark.parametrize("atomic", [True, False], ids=["atomic", "direct"])
def test_a_fetch_can_fill_existing_tensors_in_place(here, owner, snapshot, atomic):
    ticket, into = owner.call(share, stamped, snapshot=snapshot), stamped(here.array)
    tensors = dict(into)
    for version in (1, 2):
        owner.call(update)
        assert here.engine.fetch(ticket, into=into, atomic=atomic) is into
        assert_whole(here, tensors, version)
    assert owner.call(lambda site: site.shared.version) == 2


def test_names_pick_leaves_and_subtrees(here, owner):
    ticket = owner.call(share, model)
    assert_same_tree(here, here.engine.fetch(ticket, names=["pair"]), {"pair": model()["pair"]})
    tree = here.engine.fetch(ticket, names=["layers.0.weight"])
    assert list(tree) == ["layers"]
    assert_same_tree(here, tree["layers"][0], {"weight": model()["layers"][0]["weight"]})
    with pytest.raises(ferry.InvalidArgumentError, match="layers.2"):  # noqa: RUF043
        here.engine.fetch(ticket, names=["pair", "layers.2"])


def test_a_tensor_and_a_plain_value_do_not_stand_in_for_each_other(here, owner):
    ticket = owner.call(share, lambda array: (array(pattern(4)), float("nan")))
    into = (here.blank(4), float("nan"))
    here.expect(here.engine.fetch(ticket, into=into)[0], pattern(4))
    with pytest.raises(ferry.InvalidArgumentError, match=r"'0' is uint8.* and a plain value"):
        here.engine.fetch(ticket, into=(None, into[1]))
    with pytest.raises(ferry.InvalidArgumentError, match="'1' differs"):
        here.engine.fetch(ticket, into=(into[0], here.blank(4)))


@pytest.mark.parametrize(
    "misfit", [np.zeros(2, np.int64), np.zeros(1, np.float64)], ids=["shape", "dtype"]
)
def test_a_destination_that_does_not_fit_is_refused_before_any_byte_moves(here, owner, misfit):
    ticket, into = owner.call(share, stamped), stamped(here.array)
    owner.call(update)
    with pytest.raises(ferry.InvalidArgumentError, match="tail"):
        here.engine.fetch(ticket, into={**into, "tail": here.array(misfit)})
    assert_whole(here, into, 0)
    assert_whole(here, here.engine.fetch(ticket, into=into), 1)


def test_tied_tensors_move_once_and_stay_tied(case, here, owner):
    def tied(array):
        weight = array(pattern(MiB).reshape(512, -1))
        return {"turned": weight.T, "in": weight, "out": weight, "top": weight[:4]}

    tree = here.engine.fetch(owner.call(share, tied))
    assert_same_tree(here, tree, tied(np.array))
    assert all(view_of(tree["in"]).overlaps(view_of(tensor)) for tensor in tree.values())
    assert here.engine.stats()["transports"][case.transport]["bytes_read"] < 1.1 * MiB


def test_a_destination_tied_in_another_way_is_refused(here, owner):
    def halves(array):
        whole = array(pattern(16))
        return {"whole": whole, "low": whole[:8], "high": whole[8:]}

    half = here.blank(8)
    into = {"whole": here.blank(16), "low": half, "high": half}
    with pytest.raises(ferry.InvalidArgumentError):
        here.engine.fetch(owner.call(share, halves), into=into)


def test_strided_tensors_can_be_shared_and_filled(here, owner):
    values = pattern(1200).reshape(30, 40)
    ticket = owner.call(share, lambda array: [array(values).T[::-2]])
    assert_same(here.engine.fetch(ticket)[0], values.T[::-2])
    into = [here.blank(1200).reshape(20, 60)[:, ::2]]
    assert_same(here.engine.fetch(ticket, into=into)[0], values.T[::-2])


def test_leaves_replaced_in_an_update_are_picked_up(here, owner):
    def replace(site):
        with site.shared.update():
            site.tree["weight"] = site.filled(300, seed=1)
            site.tree["step"] = 1

    ticket = owner.call(share, lambda array: {"weight": array(pattern(100)), "step": 0})
    assert_same_tree(here, here.engine.fetch(ticket), {"weight": pattern(100), "step": 0})
    owner.call(replace)
    assert_same_tree(here, here.engine.fetch(ticket), {"weight": pattern(300, seed=1), "step": 1})


def test_the_last_version_is_served_during_an_update_and_after_one_that_fails(here, owner):
    def fail(site):
        site.updating.__exit__(ZeroDivisionError, ZeroDivisionError(), None)

    ticket = owner.call(share, stamped)
    for step in (begin_update, fail):
        owner.call(step)
        tree, version = here.engine.fetch_versioned(ticket)
        assert version == 0
        assert_whole(here, tree, 0)


def test_a_fetch_of_live_tensors_waits_for_the_update_in_progress(here, owner):
    ticket = owner.call(share, stamped, snapshot=False)
    owner.call(begin_update)
    with promptly(), pytest.raises(ferry.TransferTimeoutError):
        here.engine.fetch(ticket, timeout=BRIEF)
    owner.begin(lambda site: (settle(), finish_update(site)))
    assert_whole(here, here.engine.fetch(ticket), 1)
    owner.result()


def test_a_fetch_waits_for_the_version_that_it_asks_for(here, owner):
    ticket = owner.call(share, stamped)
    with promptly(), pytest.raises(ferry.TransferTimeoutError):
        here.engine.fetch(ticket, min_version=1, timeout=BRIEF)
    owner.begin(lambda site: (update(site), settle(), update(site)))
    tree, version = here.engine.fetch_versioned(ticket, min_version=2)
    owner.result()
    assert version == 2
    assert_whole(here, tree, 2)


def test_a_half_done_update_is_never_fetched(here, owner):
    def fail_halfway(site):
        with site.shared.update():
            stamp(site, ["head"])
            raise ZeroDivisionError

    ticket = owner.call(share, stamped, snapshot=False)
    with pytest.raises(ZeroDivisionError):
        owner.call(fail_halfway)
    with pytest.raises(ferry.TransferTimeoutError, match="update"):
        here.engine.fetch(ticket, timeout=2 * BRIEF)
    owner.call(update)
    assert_whole(here, *here.engine.fetch_versioned(ticket))


@pytest.mark.parametrize("in_place", [True, False], ids=["in_place", "new"])
def test_back_to_back_updates_neither_mix_versions_nor_starve_a_fetch(here, owner, in_place):
    ticket = owner.call(share, stamped)
    owner.call(lambda site: setattr(site, "loop", Loop(lambda: update(site))))
    into, version = stamped(here.array) if in_place else None, 0
    for _ in range(15):
        wanted = version + 1
        with promptly():
            tree, version = here.engine.fetch_versioned(ticket, into=into, min_version=wanted)
        assert version >= wanted
        assert_whole(here, tree, version)
    owner.call(lambda site: site.loop.stop())


@pytest.mark.parametrize("fault", ["freeze", "kill"])
def test_a_stuck_fetcher_does_not_stop_updates(spawn, owner, fault):
    def keep_fetching(site):
        def fetch():
            tree, version = site.engine.fetch_versioned(ticket)
            for name in SIZES:
                assert_same(np.unique(site.load(tree[name])[::-509]), np.array([version]))

        site.loop = Loop(fetch)
        site.loop.advance(3)

    fetcher, ticket = spawn(), owner.call(share, stamped)
    owner.call(lambda site: setattr(site, "loop", Loop(lambda: update(site))))
    fetcher.call(keep_fetching)
    getattr(fetcher, fault)()
    with promptly():
        owner.call(lambda site: site.loop.advance(20))
    if fault == "freeze":
        fetcher.thaw()
        fetcher.call(lambda site: (site.loop.advance(), site.loop.stop()))
    owner.call(lambda site: site.loop.stop())


@pytest.mark.parametrize("fault", ["freeze", "kill"])
def test_a_fetch_that_fails_leaves_its_destination_whole(here, owner, fault):
    def fetch():
        held[:] = here.engine.fetch_versioned(ticket, into=into, timeout=2.0)[1:]

    ticket, into, held = owner.call(share, stamped), stamped(here.array), [0]
    owner.call(lambda site: setattr(site, "loop", Loop(lambda: update(site))))
    fetching = Loop(fetch)
    fetching.advance(3)
    getattr(owner, fault)()
    with pytest.raises(ferry.FerryError):
        fetching.join(10)
    assert_whole(here, into, held[0])
    owner.kill()


def test_a_subscription_casts_its_slice_of_each_version(here, owner):
    def build(array):
        return {"w": array(values)}

    def negate(site):
        with site.shared.update():
            site.store(site.tree["w"], -values)

    values = np.arange(600_000, dtype=np.float32).reshape(600, 1000)
    columns = here.array(np.zeros((600, 300), np.float64))
    into = {"w": ferry.Slice(columns, (0, 500))}
    with here.engine.subscribe(owner.call(share, build), into=into, cast=True) as subscription:
        assert subscription.sync() == 0
        here.expect(columns, values[:, 500:800].astype(np.float64))
        owner.call(negate)
        assert subscription.sync() == 1
        here.expect(columns, -values[:, 500:800].astype(np.float64))


def test_a_closed_share_is_stale_even_for_a_fetch_that_is_waiting(here, owner):
    ticket = owner.call(share, stamped)
    assert_whole(here, here.engine.fetch(ticket), 0)
    owner.begin(lambda site: (settle(), site.shared.close()))
    with promptly(), pytest.raises(ferry.StaleTicketError):
        here.engine.fetch(ticket, min_version=1)
    owner.result()
    with pytest.raises(ferry.StaleTicketError):
        here.engine.fetch(ticket)


def test_a_waiting_fetch_learns_that_the_owner_died(here, owner):
    ticket = owner.call(share, stamped)
    waiting = Loop(lambda: here.engine.fetch(ticket, min_version=1))
    settle()
    owner.kill()
    with pytest.raises(ferry.PeerLostError):
        waiting.join()
