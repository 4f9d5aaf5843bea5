"""ray_ascend's "YR" and "HCCL" tensor transports, the node workers and their directories."""

import contextlib
import json
import os
import re
import signal
import socket
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import ray
import torch

import tensorferry as ferry
from tensorferry._engine.address import Address
from tensorferry.compat import ray_ascend
from tensorferry.compat.ray_ascend.utils import cleanup_yr_resources
from tensorferry.integrations import ray as ferry_ray
from tests.cluster.peers import LARGE, numbers, shipment_of, slabs_of
from tests.cluster.versions import puts_in_the_driver
from tests.docs.pages import blocks, promised_output
from tests.support import PATIENCE, eventually, listening_ports
from tests.support.etcd import LOGIN, guarded_etcd, running_etcd
from tests.support.outside import ROOT
from tests.support.resources import descriptors

HOSTS = ["127.0.0.1", "127.0.0.2"]
DEVICES = ["npu", "cpu"]
ETCD = {"YR_DS_INIT_MODE": "etcd", "YR_DS_ETCD_ADDRESS": "http://127.0.0.1:9"}


def register_in_actor(_):
    import ray_ascend

    ray_ascend.register_yr_tensor_transport(["npu", "cpu"])


def yr_actors():
    named = ray.util.list_named_actors(all_namespaces=True)
    return sorted(actor["name"] for actor in named if actor["namespace"] == "yr_backend")


def worker_on(host):
    (name,) = [name for name in yr_actors() if f"-{host}-" in name]
    return ray.get_actor(name, "yr_backend")


def worker_pid(host):
    return ray.get(worker_on(host).__ray_call__.remote(lambda _: os.getpid()))


def entry_of(host, directory_address):
    """Asks the directory at this address, so that it must be the one in use."""
    coordinator = ray.get_actor("YRBackendCoordinator", "yr_backend")
    started = ray.get(coordinator.start.remote())
    key, directory = started.key_of(host), started.directory
    addresses = getattr(directory, "members", None) or [directory.address]
    assert addresses == [Address.parse(directory_address)]
    return lambda: json.loads(directory.get(key) or "null")


def is_taken(host, port):
    try:
        socket.create_server((host, port)).close()
    except OSError:
        return True
    return False


def sockets(_):
    """The local and the remote address of each of this process's IPv4 sockets."""

    def address(text):
        ip, port = text.split(":")
        return socket.inet_ntoa(bytes.fromhex(ip)[::-1]), int(port, 16)

    ours = set(descriptors())
    rows = [row.split() for row in Path("/proc/self/net/tcp").read_text().splitlines()[1:]]
    return {(address(row[1]), address(row[2])) for row in rows if f"socket:[{row[9]}]" in ours}


@contextlib.contextmanager
def variables_for_yr(**more):
    """Gives the worker's port and the metastore's, and cleans up afterwards."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("YR_DS_")]:
            patch.delenv(name)
        # Below the ports that the kernel hands out, which other tests may take at any time.
        free = (port for port in range(20000 + os.getpid() % 9000, 30000) if not is_taken("", port))
        ports = next(free), next(free)
        patch.setenv("YR_DS_WORKER_PORT", str(ports[0]))
        if "YR_DS_INIT_MODE" not in more:
            patch.setenv("YR_DS_METASTORE_PORT", str(ports[1]))
        for name, value in more.items():
            patch.setenv(name, value)
        try:
            yield ports
        finally:
            cleanup_yr_resources()


@pytest.fixture(scope="class")
def ports(cluster, _peers):
    with variables_for_yr(YR_DS_WORKER_ARGS="--shared_memory_size_mb 8") as ports:
        ray_ascend.register_yr_tensor_transport(DEVICES)
        for peer in _peers:
            peer.call(register_in_actor)
        yield ports


@pytest.mark.usefixtures("ports")
class TestMetastore:
    def test_each_node_has_one_worker_in_the_directory(self, ports):
        actors = yr_actors()
        ray_ascend.register_yr_tensor_transport(DEVICES)
        assert yr_actors() == actors
        entries = [entry_of(host, f"{HOSTS[0]}:{ports[1]}")() for host in HOSTS]
        assert [entry["address"] for entry in entries] == [f"{host}:{ports[0]}" for host in HOSTS]
        assert actors == ["YRBackendCoordinator", *(entry["actor"] for entry in entries)]

    @pytest.mark.parametrize("device", ["cpu", "npu:1"])
    def test_other_nodes_pull_from_the_workers_port_alone(self, ports, producer, near, far, device):
        ref = producer.offer_numbers(device=device, transport="yr")
        assert (near.expect(ref, transport="YR") == "shared") == (device == "cpu")
        assert far.expect(ref, transport="YR") == "tcp"
        assert far.call(lambda _, got: str(got.device), ref) == device

        def own_port(_):
            from tensorferry.integrations.ray._yr.transport import YrTransportState

            return Address.parse(YrTransportState.current()._engine().address)

        reached = {remote for _, remote in far.call(sockets)}
        assert (HOSTS[0], ports[0]) in reached
        assert producer.call(own_port) not in reached
        assert far.call(own_port).host == "127.0.0.1"

    def test_a_worker_holds_a_snapshot_only_during_the_pull(self, producer, far):
        ref = producer.offer_numbers(transport="YR")
        far.expect(ref, transport="YR")
        maps = Path(f"/proc/{worker_pid(HOSTS[0])}/maps")
        # A second loan, to a consumer that never comes.
        ray.get(
            worker_on(HOSTS[0]).lend.remote(shipment_of(ref).packed_buffers["cpu"].contents, 0.5)
        )
        held = re.compile("rw-p .*memfd:tensorferry ")
        eventually(lambda: not held.search(maps.read_text()))

    def test_the_worker_arguments_cap_the_pool(self, producer):
        refs = [producer.offer_numbers(transport="YR") for _ in range(5)]
        del refs
        eventually(lambda: producer.stats("YR")["objects"] == 0)
        assert LARGE <= producer.stats("YR")["pool_bytes"] <= 8 << 20

    def test_only_the_registered_devices_travel(self, producer):
        def make(_):
            ray_ascend.register_yr_tensor_transport(["CPU"])
            return torch.zeros(3, device="npu")

        with pytest.raises(ValueError, match=r"registered for cpu, and .* on npu"):
            ray.get(producer.offer(make, transport="YR"))
        producer.call(register_in_actor)

    def test_other_settings_than_the_running_ones_are_refused(self, near, monkeypatch):
        monkeypatch.setenv("YR_DS_WORKER_PORT", "9")
        with pytest.raises(RuntimeError, match="already run with another YR_DS_WORKER_PORT"):
            ray_ascend.register_yr_tensor_transport(DEVICES)

        def register_with_the_nodes_variables(_):
            with (
                mock.patch.dict(os.environ, YR_DS_WORKER_PORT="9"),
                warnings.catch_warnings(record=True) as caught,
            ):
                register_in_actor(None)
            return str(caught[-1].message)

        assert "YR_DS_WORKER_PORT" in near.call(register_with_the_nodes_variables)

    def test_a_killed_worker_is_replaced(self, producer, far):
        ref = producer.offer_numbers(transport="YR")
        os.kill(pid := worker_pid(HOSTS[0]), signal.SIGKILL)
        far.expect(ref, transport="YR")
        assert worker_pid(HOSTS[0]) != pid

    def test_a_node_that_joins_later_gets_a_worker(self, cluster, ports, start_actor):
        late = "127.0.0.3"

        @ray.remote
        class Joiner:
            def join(self):
                from tensorferry.integrations.ray._yr import control

                control.start()

        entry = entry_of(late, f"{HOSTS[0]}:{ports[1]}")
        with socket.create_server((late, ports[0])):
            node = cluster.add_node(late)
            cluster.add_node(late)  # Nodes on one address share a worker.
            with pytest.raises(RuntimeError, match=f"{late}.*set YR_DS_WORKER_PORT to a free port"):
                ray.get(start_actor(node, Joiner).join.remote())
        eventually(entry, PATIENCE)
        assert entry()["address"] == f"{late}:{ports[0]}"
        for node in cluster.nodes[2:]:
            cluster.remove_node(node)
        eventually(lambda: not any(late in name for name in yr_actors()), PATIENCE)

    @puts_in_the_driver
    def test_cleanup_leaves_no_actor_port_or_memory(self, ports, producer, near, far):
        def holdings(_):
            return len(slabs_of(os.getpid())), len(listening_ports())

        ray.get(own := ray.put(numbers(), _tensor_transport="YR"))
        ref = producer.offer_numbers(transport="YR")
        near.call(lambda kept, got: kept.update(got=got), ref)
        here, there = holdings(None), producer.call(holdings)
        workers = [Path(f"/proc/{worker_pid(host)}/fd/0") for host in HOSTS]

        cleanup_yr_resources()
        assert yr_actors() == []
        assert not any(is_taken(host, port) for host in HOSTS for port in ports)
        # The slab of an earlier test may go meanwhile.
        slabs, ports_here = holdings(None)
        assert slabs < here[0] and ports_here == here[1] - 1
        eventually(lambda: not any(worker.exists() for worker in workers))
        eventually(lambda: all(map(int.__lt__, producer.call(holdings), there)))
        assert near.call(lambda kept: torch.equal(kept["got"], numbers()))
        for stale in (own, ref, producer.offer_numbers(transport="YR")):
            with pytest.raises(RuntimeError, match="call register_yr_tensor_transport"):
                far.call(lambda _, got: None, stale)
        cleanup_yr_resources()


def test_with_etcd_the_workers_hold_leases_there(producer, far):
    with (
        running_etcd() as etcd,
        variables_for_yr(YR_DS_INIT_MODE="ETCD", YR_DS_ETCD_ADDRESS=f"http://{etcd}") as ports,
    ):
        ray_ascend.register_yr_tensor_transport(DEVICES)
        producer.call(register_in_actor)
        far.call(register_in_actor)
        assert far.expect(producer.offer_numbers(transport="YR"), transport="YR") == "tcp"
        entries = [entry_of(host, etcd) for host in HOSTS]
        assert [entry()["address"] for entry in entries] == [f"{host}:{ports[0]}" for host in HOSTS]

        ref = producer.offer_numbers(transport="YR")
        os.kill(producer.pid, signal.SIGKILL)
        producer.wait_for_restart()
        with pytest.raises(ferry.PeerLostError, match="receiving Ray object"):
            far.call(lambda _, got: None, ref)

        # Nothing is told, so only the end of their leases can remove the entries.
        ray.kill(ray.get_actor("YRBackendCoordinator", "yr_backend"))
        eventually(lambda: not any(entry() for entry in entries), PATIENCE)
        assert yr_actors() == []


def test_an_etcd_with_tls_and_a_login_serves_too(producer, far, tmp_path):
    with guarded_etcd(tmp_path) as (etcd, tls):
        variables = ETCD | {
            "YR_DS_ETCD_ADDRESS": f"https://{etcd}",
            "TENSORFERRY_ETCD_CACERT": tls.ca,
            "TENSORFERRY_ETCD_CERT": tls.certificate,
            "TENSORFERRY_ETCD_KEY": tls.key,
            "TENSORFERRY_ETCD_USER": LOGIN.user,
        }
        with (
            variables_for_yr(**variables, TENSORFERRY_ETCD_PASSWORD="guess"),
            pytest.raises(RuntimeError, match=r"refused the user.*TENSORFERRY_ETCD_PASSWORD"),
        ):
            ray_ascend.register_yr_tensor_transport(DEVICES)
        with variables_for_yr(**variables, TENSORFERRY_ETCD_PASSWORD=LOGIN.password):
            ray_ascend.register_yr_tensor_transport(DEVICES)
            producer.call(register_in_actor)
            far.call(register_in_actor)
            assert far.expect(producer.offer_numbers(transport="YR"), transport="YR") == "tcp"


@pytest.mark.parametrize(
    ("host", "which", "variable"),
    [(HOSTS[1], 0, "YR_DS_WORKER_PORT"), (HOSTS[0], 1, "YR_DS_METASTORE_PORT")],
)
def test_a_port_in_use_names_its_variable_and_leaves_nothing(cluster, host, which, variable):
    with variables_for_yr() as ports:
        with (
            socket.create_server((host, ports[which])),
            pytest.raises(RuntimeError, match=f"{host}:{ports[which]}.*in use.*{variable}"),
        ):
            ray_ascend.register_yr_tensor_transport(DEVICES)
        assert yr_actors() == []
        assert not any(is_taken(host, port) for host in HOSTS for port in ports)


def test_an_unreachable_etcd_names_its_variable(cluster):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*refusing.getsockname())
        with variables_for_yr(YR_DS_INIT_MODE="etcd", YR_DS_ETCD_ADDRESS=address):
            with pytest.raises(RuntimeError, match=f"{address}.*refused.*YR_DS_ETCD_ADDRESS"):
                ray_ascend.register_yr_tensor_transport(DEVICES)
            assert yr_actors() == []


@pytest.mark.parametrize(
    ("variables", "named"),
    [
        ({"YR_DS_INIT_MODE": "zookeeper"}, "YR_DS_INIT_MODE is 'zookeeper'"),
        ({"YR_DS_INIT_MODE": "etcd"}, "set YR_DS_ETCD_ADDRESS"),
        ({"YR_DS_INIT_MODE": "etcd", "YR_DS_ETCD_ADDRESS": "ftp://127.0.0.1:9"}, "ETCD_ADDRESS"),
        (ETCD | {"TENSORFERRY_ETCD_CACERT": "ca.pem"}, "write https:// throughout"),
        (ETCD | {"TENSORFERRY_ETCD_KEY": "client.key"}, "set TENSORFERRY_ETCD_CERT"),
        (ETCD | {"TENSORFERRY_ETCD_USER": "root"}, "both .* and TENSORFERRY_ETCD_PASSWORD"),
        ({"YR_DS_WORKER_PORT": "65536"}, "YR_DS_WORKER_PORT is '65536'"),
        ({"YR_DS_METASTORE_PORT": "http"}, "YR_DS_METASTORE_PORT is 'http'"),
        ({"YR_DS_WORKER_ARGS": "--enable_urma true"}, "YR_DS_WORKER_ARGS is"),
        ({"RAY_ASCEND_LOGGING_LEVEL": "loud"}, "RAY_ASCEND_LOGGING_LEVEL is 'loud'"),
    ],
)
def test_a_bad_variable_is_named(cluster, variables, named):
    with variables_for_yr(**variables), pytest.raises(RuntimeError, match=named):
        ray_ascend.register_yr_tensor_transport(DEVICES)


def test_a_variable_of_the_other_mode_is_not_ignored_in_silence(cluster):
    with (
        variables_for_yr(YR_DS_ETCD_ADDRESS="127.0.0.1:9", YR_DS_WORKER_PORT="0"),
        pytest.warns(RuntimeWarning, match="YR_DS_ETCD_ADDRESS is set, but has no use"),
        pytest.raises(RuntimeError, match="YR_DS_WORKER_PORT"),
    ):
        ray_ascend.register_yr_tensor_transport(DEVICES)


@pytest.mark.parametrize("devices", [None, [], "npu", ["gpu"]])
def test_devices_must_be_a_list_of_device_types(devices):
    with pytest.raises(ValueError, match="Specify a list of device types"):
        ray_ascend.register_yr_tensor_transport(devices)


def test_without_ray_the_extra_is_named(spawn):
    def register(_):
        sys.modules["ray"] = None
        from tensorferry.compat.ray_ascend import register_yr_tensor_transport

        register_yr_tensor_transport(["cpu"])

    with pytest.raises(ImportError, match=r"requires the \[yr\] extra"):
        spawn(fresh=True, engine=False).call(register)


@pytest.mark.parametrize("name", ["collective_backend", "tensor_transport"])
def test_hccl_refuses_an_old_ray(monkeypatch, name):
    monkeypatch.setattr(ray, "__version__", "2.55.1")
    with pytest.raises(RuntimeError, match=r"pip install 'ray>=2\.56'"):
        getattr(ray_ascend, f"register_hccl_{name}")()


def test_yr_and_ferry_refuse_an_old_ray(monkeypatch):
    monkeypatch.setattr(ray, "__version__", "2.54.1")
    with pytest.raises(ImportError, match=r"this is 2\.54\.1.*pip install 'ray>=2\.55'"):
        ray_ascend.register_yr_tensor_transport(["cpu"])
    monkeypatch.setattr(ray, "__version__", "2.55.1")
    with pytest.raises(ferry.UnavailableError, match=r"pip install 'ray>=2\.56'"):
        ferry_ray.register()


def test_hccl_moves_tensors_with_no_group_and_no_worker(producer, far):
    def register(_=None):
        ray_ascend.register_hccl_tensor_transport()
        ray_ascend.register_hccl_collective_backend()
        ray_ascend.register_hccl_tensor_transport()

    register()
    for peer in (producer, far):
        peer.call(register)
    ref = producer.offer_numbers(device="npu:1", transport="hccl")
    assert far.expect(ref, transport="HCCL") == "tcp"
    assert far.call(lambda _, got: str(got.device), ref) == "npu:1"
    assert yr_actors() == []


@pytest.mark.parametrize("page", ["guides/ray.md", "drop-ins/ray-ascend.md"])
def test_the_manuals_example(cluster, capsys, monkeypatch, page):
    (block,) = blocks((ROOT / "docs" / page).read_text())
    # This cluster has no CPU to give.
    monkeypatch.setattr(ray, "remote", lambda kind, remote=ray.remote: remote(num_cpus=0)(kind))
    with variables_for_yr():
        exec(block.code, {"__name__": "__main__"})
    printed = capsys.readouterr().out.splitlines()
    assert set(promised_output(block.code)) <= set(printed)
