"""The ucx transport on real verbs. `make test-rdma` runs this in a guest with soft-RoCE."""

import ctypes
import resource

import pytest

import tensorferry as ferry
from tests.support import AUTOMATIC, SMALL, eventually, verbs
from tests.support.hosts import IPV4

pytestmark = [
    # The tests cut the cable, so a host's own devices must never be used.
    verbs.needs("guest"),
    pytest.mark.timeout(900),
]

# An emulated machine starts UCX sooner with short queues.
SHORT_QUEUES = [f"UCX_IB_{name}=256" for name in ("RX_QUEUE_LEN", "RX_BUFS_GROW", "TX_BUFS_GROW")]
LIMIT = 300


@pytest.fixture
def spawn_on(spawn):
    """Makes a child on one of the two devices, without the capability to lock any memory."""

    def spawn_on(device, transports=("ucx", "tcp"), locked_bytes=resource.RLIM_INFINITY):
        def start(site):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (locked_bytes, locked_bytes))
            site.start(AUTOMATIC, address=f"{IPV4[device]}:0", transports=transports, timeout=LIMIT)

        fabric = ["UCX_TLS=rc_verbs,ud_verbs", f"UCX_NET_DEVICES=rxe{device}:1", *SHORT_QUEUES]
        launcher = ["setpriv", "--bounding-set", "-ipc_lock", "env", *fabric]
        call(child := spawn(launcher=launcher, engine=False), start)
        return child

    return spawn_on


def call(child, function, *arguments):
    child.begin(function, *arguments)
    return child.result(LIMIT)


def use(site, ticket):
    with site.engine.open(ticket) as remote:
        site.check_round_trip(remote)
        return remote.transport, remote.passed_over.get("ucx")


def test_a_dead_fabric_gives_way_to_tcp_and_is_used_once_it_is_back(spawn_on):
    owner, reader = spawn_on(0), spawn_on(1)
    ticket = owner.serve(SMALL)
    with verbs.dropping(0):
        transport, reason = call(reader, use, ticket)
    assert transport == "tcp"
    assert "nothing came from it through UCX" in reason
    eventually(lambda: call(reader, use, ticket) == ("ucx", None), LIMIT)
    assert (reader.exit(), owner.exit()) == (0, 0)


def test_unanswered_connections_crash_nobody_and_an_old_ucx_stops_trying(spawn_on):
    def give_up_often(site, ticket):
        errors = []
        for _ in range(5):
            with (
                ferry.Engine(transports=["ucx"], timeout=LIMIT) as engine,
                pytest.raises(ferry.UnavailableError) as caught,
            ):
                engine.open(ticket)
            errors.append(str(caught.value))
        return errors, _ucx_version()

    owner, reader = spawn_on(0), spawn_on(1)
    ticket = owner.serve(SMALL)
    with verbs.dropping(0):
        errors, version = call(reader, give_up_often, ticket)
    assert ("install UCX 1.14" in errors[-1]) == (version < (1, 14))
    assert (reader.exit(), owner.exit()) == (0, 0)


def _ucx_version():
    numbers = [ctypes.c_uint() for _ in range(3)]
    ctypes.CDLL("libucp.so.0").ucp_get_version(*map(ctypes.byref, numbers))
    return tuple(number.value for number in numbers)


@pytest.mark.parametrize("limited", [0, 1], ids=["owner", "reader"])
def test_too_little_locked_memory_is_named_and_tcp_serves(spawn_on, limited):
    owner, reader = (
        spawn_on(end, locked_bytes=(8 if end == limited else 256) << 20) for end in range(2)
    )
    transport, reason = call(reader, use, owner.serve(SMALL))
    assert transport == "tcp"
    assert "ulimit -l" in reason
    assert ("the peer could not start" in reason) == (limited == 0)
