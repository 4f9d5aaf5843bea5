"""The nixl and mooncake.engine drop-ins use rdma where their originals would."""

import numpy as np
import pytest

from tensorferry import _rdma
from tensorferry._engine import settings
from tensorferry.compat import nixl
from tensorferry.compat.mooncake.engine import TransferEngine
from tests.support import PATIENCE, MiB, eventually, pattern, verbs

pytestmark = verbs.needs("double", "guest", "card")


@pytest.fixture(autouse=True)
def _as_between_hosts(monkeypatch):
    monkeypatch.setattr(settings, "_AUTOMATIC", ["tcp"])
    monkeypatch.setenv("TENSORFERRY_HOST", "127.0.0.1")
    for name in ("TENSORFERRY_TRANSPORTS", "UCX_NET_DEVICES", "MC_FORCE_TCP"):
        monkeypatch.delenv(name, raising=False)


def devices():
    return ", ".join(port.split(":")[0] for port in _rdma.devices())


def transports_of(engine):
    rows = engine.stats()["operations"]
    return {row["transport"] for row in rows if row["operation"] in ("read", "write")}


@pytest.mark.parametrize(
    ("device_list", "variables", "transport"),
    [
        ("", {}, "rdma"),
        ("", {"UCX_NET_DEVICES": "all"}, "rdma"),
        ("", {"UCX_NET_DEVICES": "^absent_0:1"}, "rdma"),
        ("{}", {"UCX_NET_DEVICES": "lo"}, "rdma"),
        ("", {"UCX_NET_DEVICES": "lo"}, "tcp"),
        ("^{}", {}, "tcp"),
        ("", {"TENSORFERRY_TRANSPORTS": "tcp"}, "tcp"),
    ],
)
def test_nixl(monkeypatch, device_list, variables, transport):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    arrays = np.zeros(MiB, np.uint8), pattern(MiB).copy()
    agents = [nixl.nixl_agent(name, nixl.nixl_agent_config(backends=[])) for name in "ab"]
    for agent, array in zip(agents, arrays, strict=True):
        agent.create_backend("UCX", {"device_list": device_list.format(devices())})
        agent.register_memory([(array.ctypes.data, MiB, 0, "")], "DRAM")
    agent = agents[0]
    agent.add_remote_agent(agents[1].get_agent_metadata())

    def complete(operation, nbytes):
        sides = [agent.get_xfer_descs([(each.ctypes.data, nbytes, 0)], "DRAM") for each in arrays]
        agent.transfer(request := agent.initialize_xfer(operation, *sides, "b", b"note"))
        eventually(lambda: agent.check_xfer_state(request) == "DONE", PATIENCE)

    complete("READ", MiB)
    assert np.array_equal(arrays[0], pattern(MiB))
    arrays[0][:] = 1
    complete("WRITE", MiB)
    arrays[0][:] = 0
    complete("READ", 100)
    assert (arrays[1] == 1).all()
    assert arrays[0].sum() == 100
    assert agents[1].get_new_notifs() == {"a": [b"note"] * 3}
    assert transports_of(agent._agent._engine) == {transport}


@pytest.mark.parametrize(
    ("protocol", "device_name", "variables", "transport"),
    [
        ("rdma", "", {}, "rdma"),
        ("rdma", "{}", {}, "rdma"),
        ("rdma", "absent_0", {}, "tcp"),
        ("rdma", "", {"MC_FORCE_TCP": "1"}, "tcp"),
        ("rdma", "", {"TENSORFERRY_TRANSPORTS": "tcp"}, "tcp"),
        ("tcp", "{}", {}, "tcp"),
    ],
)
def test_mooncake(monkeypatch, protocol, device_name, variables, transport):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    engine, owner = TransferEngine(), TransferEngine()
    local, served = np.zeros(MiB, np.uint8), pattern(MiB).copy()
    for each, array in ((engine, local), (owner, served)):
        names = device_name.format(devices())
        assert each.initialize("127.0.0.1", "P2PHANDSHAKE", protocol, names) == 0
        assert each.register_memory(array.ctypes.data, MiB) == 0
    block = f"127.0.0.1:{owner.get_rpc_port()}", local.ctypes.data, served.ctypes.data, MiB
    assert engine.transfer_sync_read(*block) == 0
    assert np.array_equal(local, pattern(MiB))
    local[:] = 1
    assert engine.transfer_sync_write(*block) == 0
    assert (served == 1).all()
    assert transports_of(engine._engine) == {transport}
