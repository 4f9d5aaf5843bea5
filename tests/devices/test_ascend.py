"""Rules and releases of Huawei's CANN."""

import numpy as np
import pytest

import tensorferry as ferry
from tensorferry.compat.yr import TransferEngine
from tests.devices.counts import count_there
from tests.support import BIG, SMALL, assert_same, eventually, marked, pattern
from tests.support.drivers import driver_of


@pytest.fixture
def kind():
    return "npu"


@pytest.mark.parametrize("end", ["thaw", "kill"])
def test_an_exporter_closes_its_key_after_the_importers(spawn, double, end):
    owner, reader = spawn(fresh=True), spawn(fresh=True)
    reader.connect(owner.serve(BIG))
    reader.freeze()
    owner.revoke()
    assert count_there(owner, "open exports") == 1
    getattr(reader, end)()
    eventually(lambda: count_there(owner, "open exports") == 0)
    assert count_there(owner, "keys closed while imported") == 0


def test_our_own_array_is_freed_after_its_key_is_closed(spawn, double):
    def serve(site):
        site.region = site.engine.register(site.engine.empty(BIG, "u1", device="npu:0"))
        return site.region.ticket

    owner, reader = spawn(fresh=True), spawn(fresh=True)
    reader.connect(owner.call(serve))
    with reader.frozen():
        owner.call(lambda site: vars(site).pop("region").close())
        assert count_there(owner, "aclrtFree") == 0
    eventually(lambda: count_there(owner, "aclrtFree") == 1)
    assert count_there(owner, "freed while exported") == 0


@pytest.mark.parametrize("skip", [0, 3])
def test_memory_of_another_device_is_copied_asynchronously(spawn, owner, double, skip):
    def read(site, ticket):
        with driver_of("npu").on(1):
            remote = site.engine.open(ticket)
            for dst in (marked(BIG - skip), site.engine.empty(BIG - skip, "u1", device="npu:1")):
                remote.read(dst, skip)
                assert_same(
                    dst if isinstance(dst, np.ndarray) else dst.to_numpy(), pattern(BIG)[skip:]
                )
        assert remote.transport == "mapped"

    spawn(fresh=True).call(read, owner.serve(BIG))


@pytest.mark.parametrize(("release", "transport"), [("8.2", "ring"), ("8.3", "mapped")])
def test_older_releases_work(spawn, case, double, release, transport):
    def serve(site):
        assert not hasattr(driver_of("npu").library, "aclrtMemGetAddressRange")
        site.yr, site.served = TransferEngine(), site.filled(BIG)
        assert site.yr.initialize("127.0.0.1:0", "ascend", "npu:0").is_ok()
        assert site.yr.register_memory(site.served.address, BIG).is_ok()
        # Each of these starts on the page on which the one before it ends.
        parts = [site.served[:5000], site.served[5000:9000], site.served[9000:]]
        ticket = site.engine.register(parts, writable=True).ticket
        return ticket, f"127.0.0.1:{site.yr.get_rpc_port()}", site.served.address

    def use(site, ticket, target, address):
        yr, dst = TransferEngine(), site.blank(SMALL)
        assert yr.initialize("127.0.0.1:0", "ascend", "npu:0").is_ok()
        assert yr.transfer_sync_read(target, dst.address, address + 1, SMALL).is_ok()
        site.expect(dst, pattern(SMALL + 1)[1:])
        site.check_round_trip(remote := site.engine.open(ticket))
        with pytest.raises(ferry.OutOfRangeError, match="not memory of npu:0"):
            site.engine.register(ferry.Buffer(marked(SMALL).ctypes.data, SMALL, "npu:0"))
        return remote.transport

    owner, reader = (spawn(launcher=["env", f"TEST_CANN={release}"]) for _ in range(2))
    assert reader.call(use, *owner.call(serve)) == transport
