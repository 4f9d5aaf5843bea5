"""Messages on a channel: their bytes, their order, their tags and the windows that bound them."""

import itertools

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import (
    BIG,
    BRIEF,
    MARK,
    PROMPT,
    SMALL,
    KiB,
    MiB,
    assert_marked,
    assert_same,
    eventually,
    in_threads,
    pattern,
    settle,
)
from tests.support.channels import connected, connected_to

EAGER = 64 * KiB
SIZES = [0, 1, SMALL, EAGER, EAGER + 1, MiB + 3, BIG]


@pytest.fixture
def ends(here, new_site):
    return connected(here, new_site())


def test_messages_of_every_size_cross_between_processes(here, owner, case):
    def echo(site):
        for nbytes in SIZES:
            buffer = site.blank(nbytes)
            assert site.channel.recv(buffer) == nbytes
            site.channel.send(buffer)

    channel = connected_to(here, owner)
    assert channel.transport == case.transport
    owner.begin(echo)
    for nbytes in SIZES:
        channel.send(here.filled(nbytes, seed=nbytes))
        back = here.blank(nbytes + 7)
        assert channel.recv(back) == nbytes
        assert_same(here.load(back)[:nbytes], pattern(nbytes, seed=nbytes))
        assert_marked(here.load(back)[nbytes:])
    owner.result()


def test_one_tag_keeps_its_order_whatever_the_sizes(here, ends):
    sizes = [BIG, 5, EAGER + 1, 0, SMALL, MiB, 9]
    sends = [ends[0].start_send(here.filled(n, seed=i), tag=3) for i, n in enumerate(sizes)]
    buffers = [here.blank(n) for n in sizes]
    receives = [ends[1].start_recv(buffer, tag=3) for buffer in buffers]
    assert [each.wait() for each in receives] == [each.wait() for each in sends] == sizes
    for seed, buffer in enumerate(buffers):
        here.expect(buffer, pattern(sizes[seed], seed))


def test_a_large_send_waits_for_its_receive_and_blocks_no_other_tag(here, ends):
    large = ends[0].start_send(here.filled(BIG, seed=1), tag="large")
    ends[0].send(here.filled(SMALL, seed=2), tag="small")
    ends[1].recv(small := here.blank(SMALL), tag="small")
    here.expect(small, pattern(SMALL, seed=2))
    # Nothing orders two tags, so the small message may have come first.
    eventually(lambda: ends[1].probe("large") is not None)
    assert (ends[1].probe("large"), ends[1].probe("small"), large.done()) == (BIG, None, False)
    ends[1].recv(buffer := here.blank(BIG), tag="large")
    here.expect(buffer, pattern(BIG, seed=1))
    assert large.wait() == BIG


@pytest.mark.needs(on_host=True)
def test_both_sides_may_send_first(here, ends):
    for end, seed in itertools.product(ends, range(32)):
        end.send(here.filled(EAGER, seed), timeout=PROMPT)
    for end, seed in itertools.product(ends, range(32)):
        end.recv(buffer := here.blank(EAGER))
        here.expect(buffer, pattern(EAGER, seed))


@pytest.mark.parametrize("nbytes", [SMALL, MiB, BIG])
def test_a_buffer_may_be_reused_once_its_send_returns(here, ends, nbytes):
    def run(index):
        buffer = here.blank(nbytes)
        for seed in range(6):
            if index == 0:
                here.store(buffer, pattern(nbytes, seed))
                ends[0].send(buffer)
                here.store(buffer, MARK)
            else:
                ends[1].recv(buffer)
                here.expect(buffer, pattern(nbytes, seed))

    in_threads(2, run)


@pytest.mark.needs(on_host=True)
def test_a_receiver_that_stops_reading_stops_its_sender_and_no_other_tag(here, ends):
    message, sent = here.filled(EAGER), 0
    with pytest.raises(ferry.TransferTimeoutError, match="did not receive"):
        while sent < 1000:
            ends[0].send(message, timeout=BRIEF)
            sent += 1
    assert 3 * MiB <= sent * EAGER <= 4 * MiB

    other = ends[0].start_send(message, tag=1)
    assert ends[1].recv(here.blank(EAGER), tag=1) == other.wait() == EAGER
    buffer = here.blank(EAGER)
    for _ in range(sent):
        ends[1].recv(buffer)
    settle()
    assert ends[1].probe() is None
    for _ in range(sent // 2):
        ends[0].send(message, timeout=PROMPT)


@pytest.mark.parametrize("nbytes", [SMALL, BIG])
def test_a_buffer_that_is_too_short_is_refused_and_the_message_stays(here, ends, nbytes):
    short = here.blank(nbytes - 1)
    early = ends[1].start_recv(short)
    sending = ends[0].start_send(here.filled(nbytes))
    for attempt in (early.wait, lambda: ends[1].recv(short)):
        with pytest.raises(ferry.OutOfRangeError, match=f"{nbytes} bytes.* only {nbytes - 1}"):
            attempt()
    assert_marked(here.load(short))
    ends[1].recv(buffer := here.blank(nbytes))
    here.expect(buffer, pattern(nbytes))
    sending.wait()


@pytest.mark.parametrize(("rows", "columns"), [(12, 10), (700, 300), (40, 40_000)])
def test_strided_arrays_and_lists_are_messages_in_c_order(here, ends, rows, columns):
    values = pattern(rows * columns).reshape(rows, columns)
    source = here.array(values)
    for view in (lambda a: a.T, lambda a: a[::-2], lambda a: a[:, 1::3]):
        target = here.blank(rows * columns * 4).reshape(2, 2 * rows * columns)
        size = view(values).size
        sending = ends[0].start_send([view(source), source[0]])
        ends[1].recv([target[0, : 2 * size : 2], target[1, :columns]])
        sending.wait()
        assert_same(target[0, : 2 * size : 2], view(values).reshape(-1))
        assert_same(target[1, :columns], values[0])
        assert_marked(target[0, 1::2])


@pytest.mark.parametrize(
    "sizes", [[], [0], [3, 0, SMALL], [16 * KiB] * 300, [5, BIG, 0, 70]], ids=len
)
def test_many_buffers_keep_their_sizes(here, ends, sizes):
    buffers = [here.filled(nbytes, seed) for seed, nbytes in enumerate(sizes)]
    _, arrays = in_threads(2, lambda i: ends[1].recv_many() if i else ends[0].send_many(buffers))
    assert len(arrays) == len(sizes)
    for seed, array in enumerate(arrays):
        here.expect(array, pattern(sizes[seed], seed))


def test_a_tree_arrives_with_its_shapes_and_types(here, ends):
    weight = pattern(MiB).view(np.int16).reshape(512, -1)
    tree = {"layers": [{"weight": here.array(weight)}, None], "step": 7}
    _, got = in_threads(2, lambda i: ends[1].recv_tree("w") if i else ends[0].send_tree(tree, "w"))
    assert (got["step"], got["layers"][1]) == (7, None)
    here.expect(got["layers"][0]["weight"], weight)


def test_a_ring_of_exchanges_cannot_deadlock(here, new_site):
    sites = [here, new_site(), new_site()]
    links = [connected(sites[i], sites[(i + 1) % 3]) for i in range(3)]

    def run(rank):
        for nbytes in (SMALL, MiB, BIG):
            buffer = sites[rank].blank(nbytes)
            source = sites[rank].filled(nbytes, seed=rank)
            assert links[rank][0].exchange(source, buffer, source=links[rank - 1][1]) == nbytes
            here.expect(buffer, pattern(nbytes, seed=(rank - 1) % 3))

    in_threads(3, run)


def test_threads_share_a_channel(here, ends):
    sizes = [SMALL, 100 * KiB, 8, MiB] * 5

    def run(index):
        tag, receives = divmod(index, 2)
        end = ends[(tag + receives) % 2]
        for round, nbytes in enumerate(sizes):
            if receives:
                end.recv(buffer := here.blank(nbytes), tag)
                here.expect(buffer, pattern(nbytes, seed=100 * tag + round))
            else:
                end.send(here.filled(nbytes, seed=100 * tag + round), tag)

    in_threads(8, run)


def test_messages_move_while_the_peer_holds_the_gil(here, owner):
    def post(site):
        site.buffer = site.blank(BIG)
        site.posts = (
            site.channel.start_recv(site.buffer),
            site.channel.start_send(site.filled(BIG, 2)),
        )

    channel = connected_to(here, owner)
    owner.call(post)
    with owner.holding_the_gil():
        channel.exchange(here.filled(BIG, seed=1), buffer := here.blank(BIG), timeout=PROMPT)
    here.expect(buffer, pattern(BIG, seed=2))
    eventually(lambda: owner.call(lambda site: all(post.done() for post in site.posts)))
    owner.call(lambda site: site.expect(site.buffer, pattern(BIG, seed=1)))
