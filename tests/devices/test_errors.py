"""A driver's failure names the library, the call and the remedy, and the next transfer works."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import BIG, SMALL, assert_same, marked, pattern
from tests.support.drivers import driver_of

CALLS = {
    "cuda": {
        "up": "cuMemcpyHtoDAsync_v2",
        "down": "cuMemcpyDtoHAsync_v2",
        "wait": "cuStreamSynchronize",
    },
    "npu": {"up": "aclrtMemcpyAsync", "down": "aclrtMemcpyAsync", "wait": "aclrtSynchronizeStream"},
}
FAULT = {"cuda": 700, "npu": 507011}


def test_a_missing_driver_is_named(kind):
    library = {"cuda": "libcuda.so.1", "npu": "libascendcl.so"}[kind]
    program = f"""if True:
        import ctypes, tensorferry as ferry
        try:
            ctypes.CDLL("{library}")
            print("installed")
        except OSError:
            ferry.Engine().empty(8, device="{kind}:0")
    """
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    if run.stdout:
        pytest.skip(f"{library} is installed")
    assert f"UnavailableError: dlopen could not load {library}" in run.stderr
    assert "; install " in run.stderr


def test_a_reader_without_the_driver_is_served_by_the_owner(owner, double):
    program = """if True:
        import sys, numpy as np, tensorferry as ferry
        remote = ferry.Engine().open(sys.argv[1])
        print(remote.transport, remote.passed_over["mapped"], remote.read(np.empty(4, "u1")))
        remote.read()
    """
    command = [sys.executable, "-c", program, str(owner.serve())]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.stdout.startswith("ring the device memory cannot be opened here")
    assert run.stdout.endswith(f"{pattern(4)}\n")
    assert "UnavailableError" in run.stderr


def test_a_device_that_does_not_exist_is_refused(engine, driver):
    expected = f"there is no {driver.kind}:99: {driver.soname}'s .*Count.*VISIBLE_DEVICES"
    with pytest.raises(ferry.UnavailableError, match=expected):
        engine.empty(8, device=f"{driver.kind}:99")
    with pytest.raises(ferry.UnavailableError, match=expected):
        engine.register(ferry.Buffer(4096, 8, f"{driver.kind}:99"))
    with pytest.raises(ferry.InvalidArgumentError, match="a device is"):
        engine.empty(8, device="gpu")


def test_a_failed_allocation_is_a_memory_error(engine, driver):
    with pytest.raises(MemoryError, match=f"{driver.soname}'s .*lloc.* failed.*; free some"):
        engine.empty(1 << 46, "u1", device=driver.kind)


def test_an_address_is_never_taken_for_another_kind_of_memory(here, owner, kind):
    remote = here.engine.open(owner.serve())
    on_device, on_host = here.blank(SMALL), marked(SMALL)
    for buffer in (
        ferry.Buffer(on_device.address, SMALL),
        ferry.Buffer(on_host.ctypes.data, SMALL, f"{kind}:0"),
        ferry.Buffer(on_device.address, 1 << 44, f"{kind}:0"),
    ):
        for verb in (remote.read, remote.write):
            with pytest.raises(ferry.OutOfRangeError):
                verb(buffer)
    assert_same(on_host, marked(SMALL))
    remote.write(pattern(SMALL, seed=1))
    remote.read(ferry.Buffer(on_device.address, SMALL, kind))
    here.expect(on_device, pattern(SMALL, seed=1))


@pytest.mark.parametrize("transport", ["ring", "tcp"])
@pytest.mark.parametrize(
    ("verb", "call"), [("read", "up"), ("write", "down"), ("read", "wait"), ("write", "wait")]
)
@pytest.mark.parametrize("after", [0, 2])
def test_a_failed_copy_fails_its_transfer_alone(
    new_site, spawn, double, transport, verb, call, after
):
    here, name = new_site(transports=[transport]), CALLS[double.kind][call]
    remote, buffer = here.engine.open(spawn().serve(BIG)), here.blank(BIG)
    with (
        double.failing(name, FAULT[double.kind], after),
        pytest.raises(ferry.UnavailableError, match=f"{double.soname}'s {name} failed: .*; check"),
    ):
        getattr(remote, verb)(buffer)
    here.check_round_trip(remote)


@pytest.mark.parametrize(("verb", "call"), [("read", "down"), ("write", "up")])
def test_the_owners_failure_reaches_its_peer(new_site, spawn, double, verb, call):
    def set_fault(site, name, result):
        driver_of(site.case.name).library.double_fail(name.encode(), result, ctypes.c_long(1))

    here, owner, name = new_site(transports=["tcp"]), spawn(fresh=True), CALLS[double.kind][call]
    remote = here.engine.open(owner.serve(BIG))
    owner.call(set_fault, name, FAULT[double.kind])
    with pytest.raises(ferry.UnavailableError, match=f"{name} failed"):
        getattr(remote, verb)(marked(BIG))
    owner.call(set_fault, name, 0)
    here.check_round_trip(remote)


def test_a_failed_import_is_staged_and_spoils_no_later_one(here, owner, double):
    name = {"cuda": "cuIpcOpenMemHandle_v2", "npu": "aclrtIpcMemImportByKey"}[double.kind]
    ticket = owner.serve(BIG)
    with double.failing(name, FAULT[double.kind]):
        staged = here.engine.open(ticket)
    assert f"{name} failed" in staged.passed_over["mapped"]
    for remote, transport in (staged, "ring"), (here.engine.open(ticket), "mapped"):
        assert remote.transport == transport
        here.expect(remote.read(), pattern(BIG))


def test_transfers_go_on_without_pinned_memory(spawn, owner, double):
    def round_trip(site):
        name = {"cuda": "cuMemHostAlloc", "npu": "aclrtMallocHost"}[site.case.name]
        with driver_of(site.case.name).failing(name, 2):
            site.check_round_trip(site.remote)
        return driver_of(site.case.name).count("pinned bytes")

    user = spawn(fresh=True, transports=["tcp"])
    user.connect(owner.serve(BIG))
    assert user.call(round_trip) == 0


def test_a_forked_child_is_told_why_it_has_no_device(spawn, owner, kind):
    def in_fork(site, ticket):
        inherited = site.engine.empty(8, device=site.case.name)
        if pid := os.fork():
            return os.waitpid(pid, 0)[1]
        try:
            del inherited
            engine = ferry.Engine()
            assert_same(engine.open(ticket).read(np.empty(SMALL, "u1")), pattern(SMALL))
            engine.empty(8, device=site.case.name)
        except ferry.UnavailableError as error:
            os._exit(0 if "fork" in str(error) else 2)
        finally:
            os._exit(1)

    assert spawn(fresh=True).call(in_fork, owner.serve()) == 0
