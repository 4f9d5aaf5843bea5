"""The threads that serve connections and timeouts never wait for a device."""

import contextlib

import pytest

import tensorferry as ferry
from tests.devices.counts import count_there, slow_calls_on_shared_threads
from tests.support import BIG, BRIEF, SMALL, assert_same, eventually, marked, pattern
from tests.support.drivers import driver_of

pytestmark = pytest.mark.usefixtures("double")
streams = pytest.mark.parametrize("transport", ["tcp", "ring"])


@contextlib.contextmanager
def stalled(child):
    child.call(lambda site: driver_of(site.case.name).stall_copies())
    try:
        yield
    finally:
        child.call(lambda site: driver_of(site.case.name).stall_copies(False))


def await_stalled_copy(child):
    eventually(lambda: count_there(child, "stalled copies"))


def connect_to(site, address):
    site.channel = site.engine.connect_blocking(address)


def connect(here, child):
    """Returns our end of a channel. The child's end is its `channel`."""

    with here.engine.listen_blocking() as listener:
        child.call(connect_to, listener.address)
        return listener.accept()


@streams
def test_reads_and_writes_at_both_ends(spawn, transport):
    def move(site):
        for seed, nbytes in enumerate([SMALL, BIG]):
            site.remote.start_write(site.filled(nbytes, seed)).wait()
            site.remote.start_read(dst := site.blank(nbytes)).wait()
            site.expect(dst, pattern(nbytes, seed))

    owner, user = (spawn(fresh=True, transports=[transport]) for _ in range(2))
    user.connect(owner.serve(BIG))
    user.call(move)
    assert slow_calls_on_shared_threads(owner) == slow_calls_on_shared_threads(user) == 0


def test_opening_memory_that_must_be_bounced(here, spawn):
    def serve(site):
        driver_of(site.case.name).forbid_export((array := site.filled(BIG)).address)
        return site.engine.register(array).ticket

    owner = spawn(fresh=True)
    remote = here.engine.open(owner.call(serve))
    here.expect(remote.read(), pattern(BIG))
    assert remote.transport == "mapped"
    assert slow_calls_on_shared_threads(owner) == 0


@streams
@pytest.mark.parametrize("verb", ["read", "write"])
def test_a_region_closes_once_the_copy_in_flight_has_ended(here, spawn, transport, verb):
    owner = spawn(fresh=True, transports=[transport])
    remote, buffer = here.engine.open(owner.serve(BIG)), marked(BIG)
    with stalled(owner):
        transfer = getattr(remote, f"start_{verb}")(buffer)
        await_stalled_copy(owner)
        assert not transfer.done()
        assert slow_calls_on_shared_threads(owner) == 0
    owner.revoke()
    with contextlib.suppress(ferry.StaleTicketError):
        transfer.wait()
        assert_same(buffer, pattern(BIG) if verb == "read" else marked(BIG))
    owner.expect_marked()


@streams
def test_a_channel_goes_on_while_a_small_message_waits_for_the_device(here, spawn, transport):
    def post(site):
        site.dst = site.blank(SMALL)
        site.receiving = site.channel.start_recv(site.dst, tag="device")

    def finish(site):
        site.receiving.wait()
        site.expect(site.dst, pattern(SMALL))

    child = spawn(fresh=True, transports=[transport])
    channel = connect(here, child)
    child.call(post)
    with stalled(child):
        channel.send(pattern(SMALL), tag="device")
        await_stalled_copy(child)
        assert slow_calls_on_shared_threads(child) == 0
        channel.send(b"12345")
        assert child.call(lambda site: site.channel.recv(bytearray(9))) == 5
        assert not child.call(lambda site: site.receiving.done())
    child.call(finish)


def test_small_messages_behind_a_kernel_keep_their_order(here, spawn):
    def send(site):
        sources = [site.filled(SMALL), pattern(SMALL, 1), site.filled(SMALL, 2)]
        with driver_of(site.case.name).holding():
            sources[0].store_later(7, 0)
            site.sends = [site.channel.start_send(source) for source in sources]

    child = spawn(fresh=True)
    channel = connect(here, child)
    child.call(send)
    for expected in (bytearray([7] * SMALL), pattern(SMALL, 1), pattern(SMALL, 2)):
        channel.recv(dst := marked(SMALL))
        assert dst.tobytes() == bytes(expected)
    assert slow_calls_on_shared_threads(child) == 0


def test_a_send_that_has_begun_times_out_and_is_delivered_from_a_copy(spawn):
    def listen(site):
        site.listener = site.engine.listen_blocking()
        return site.listener.address

    def post(site):
        site.channel, site.dst = site.listener.accept(), site.blank(BIG)
        site.receiving = site.channel.start_recv(site.dst)

    def time_out(site):
        with pytest.raises(ferry.TransferTimeoutError):
            site.channel.start_send(source := site.filled(BIG), timeout=5 * BRIEF).wait()
        site.store(source, 0)
        # On a busy machine the first message may not have begun, and then this one is received.
        site.sending = site.channel.start_send(pattern(BIG))

    def finish(site):
        site.receiving.wait()
        site.expect(site.dst, pattern(BIG))

    sender, receiver = (spawn(fresh=True, transports=["ring"]) for _ in range(2))
    sender.call(connect_to, receiver.call(listen))
    receiver.call(post)
    with stalled(receiver):
        sender.call(time_out)
    receiver.call(finish)
    assert slow_calls_on_shared_threads(sender) == 0
