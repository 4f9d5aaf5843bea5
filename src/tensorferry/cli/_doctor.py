"""Show which transports work here, why the others do not, and what to do about it."""

import argparse
import contextlib
import os
import platform
import resource
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tensorferry as ferry
from tensorferry import _native, _rdma, _ucx
from tensorferry._engine import key_file
from tensorferry._engine.settings import choose_key, choose_security, choose_transports
from tensorferry._engine.transports import TRANSPORTS
from tensorferry.cli import _doctor_devices
from tensorferry.cli._child import in_child

_WORDS = 1 << 17

_SANDBOX = "let this sandbox use memfd_create and abstract Unix sockets"
_REMEDIES = {
    "mapped": _SANDBOX,
    "ring": _SANDBOX,
    "rdma": "see RDMA below",
    "ucx": "check UCX_TLS and UCX_NET_DEVICES; `ucx_info -d` lists what UCX finds",
    "tcp": "bring the loopback interface up, and let the firewall pass the engine's port",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    # A bad setting would otherwise show as the failure of every transport, with the wrong remedies.
    keyed, security = choose_key(None) is not None, choose_security(None).name
    _rdma.choose_devices(None)
    _rdma.choose_traffic_class()
    print(
        f"tensorferry {ferry.__version__}, Python {platform.python_version()}, "
        f"Linux {platform.release()}, {len(os.sched_getaffinity(0))} cores"
    )
    print("\nTransports, each tried between two processes:")
    allowed = choose_transports(None)
    usable = 0
    with in_child(_own) as tickets:
        for name, ticket in tickets.items():
            failure = _try(name, ticket)
            usable += not failure and name in allowed
            state, advice = _verdict(name, failure, name in allowed)
            print(f"  {name:<7} {state}" + (f"\n{'':10}{advice}" if advice else ""))
    print("\nDevices:")
    for line in _doctor_devices.report():
        print(f"  {line}")
    print("\nRDMA:")
    for line in _fabric():
        print(f"  {line}")
    print("\nSecurity:")
    for line in _security(keyed, security):
        print(f"  {line}")
    print("\nSettings:")
    for line in _settings():
        print(f"  {line}")
    return 0 if usable else 1


@contextlib.contextmanager
def _own() -> Iterator[dict[str, ferry.Ticket | str]]:
    """A ticket on each transport, or the reason why there is none."""
    with contextlib.ExitStack() as engines:
        tickets: dict[str, ferry.Ticket | str] = {}
        for name in TRANSPORTS:
            try:
                engine = engines.enter_context(ferry.Engine(transports=[name]))
                words = engine.empty(_WORDS, np.int64)
                words[:] = np.arange(_WORDS)
                tickets[name] = engine.register(words).ticket
            except ferry.FerryError as error:
                tickets[name] = str(error)
        yield tickets


def _try(name: str, ticket: ferry.Ticket | str) -> str | None:
    if isinstance(ticket, str):
        return ticket
    try:
        with ferry.Engine(transports=[name], timeout=5) as engine:
            words = engine.open(ticket).read()
    except ferry.FerryError as error:
        return str(error)
    return None if np.array_equal(words, np.arange(_WORDS)) else "it delivered wrong bytes"


def _verdict(name: str, failure: str | None, allowed: bool) -> tuple[str, str]:
    if failure:
        cause = failure.removesuffix(f": {_ucx.REMEDY}")
        return (
            f"unavailable: {cause}",
            f"remedy: {_ucx.REMEDY if cause != failure else _remedy(name)}",
        )
    if name == "ucx":
        return "works on this host; it has never been tried on RDMA hardware", ""
    if not allowed:
        return "works, but off", "remedy: add it to TENSORFERRY_TRANSPORTS"
    return "works", ""


def _setting(path: str) -> str | None:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return None


def _remedy(name: str) -> str:
    if name != "cma":
        return _REMEDIES[name]
    scope = _setting("/proc/sys/kernel/yama/ptrace_scope")
    cause = (
        f"kernel.yama.ptrace_scope is {scope}, and cma needs 0 or CAP_SYS_PTRACE"
        if scope not in (None, "0")
        else "cma needs process_vm_readv, which in Docker takes --cap-add SYS_PTRACE"
    )
    return f"allocate with engine.empty, which is faster and needs no rights; {cause}"


def _fabric() -> Iterator[str]:
    try:
        usable, unusable = _rdma.ports(_rdma.choose_devices(None))
    except ferry.UnavailableError as error:
        yield str(error)
        return
    for port in usable:
        state = "active" if port.active else "down"
        yield f"{port.name}: {state}, {port.kind}, GID {port.gid_index} ({port.gid})"
    for name, why in unusable.items():
        yield f"{name}: not used, since {why}"
    if not usable:
        yield "no usable device, so rdma and ucx would gain nothing"
        return
    limit = _native.locked_memory_limit()
    if limit >= 1 << 63:
        yield "locked memory: unlimited"
    else:
        yield (
            f"locked memory: {limit >> 10} KiB, and what does not fit in half of that is staged; "
            "set `ulimit -l unlimited`, or in Docker --ulimit memlock=-1"
        )
    yield "to use them, set TENSORFERRY_TRANSPORTS=mapped,cma,ring,rdma,tcp on both hosts"


def _security(keyed: bool, security: str) -> Iterator[str]:
    yield f"TENSORFERRY_SECURITY: {security}"
    yield f"TENSORFERRY_KEY: {'set' if keyed else 'not set, so the key file is used'}"
    try:
        state = "private" if key_file.read() else "to be made on first need"
        yield f"key file: {key_file.path()}, {state}"
    except ferry.FerryError as error:
        yield f"key file: {error}"
    try:
        yield f"TLS: {_native.openssl_version()}"
    except ferry.UnavailableError as error:
        yield f"TLS: {error}"


def _settings() -> Iterator[str]:
    yield f"TENSORFERRY_TRANSPORTS: {os.environ.get('TENSORFERRY_TRANSPORTS') or 'not set'}"
    huge = _setting("/sys/kernel/mm/transparent_hugepage/enabled") or "[never]"
    if "[never]" in huge:
        yield "huge pages: off, which slows large transfers; set transparent_hugepage to madvise"
    else:
        yield "huge pages: on"
    with open(__file__, "rb") as source, ferry.File(source.fileno(), __file__) as file:
        refusal = file.passed_over.get("io_uring")
    yield f"io_uring: off, so files use a thread pool; {refusal}" if refusal else "io_uring: on"
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield f"open files: {files} (one for each connection, and each engine.empty array from 4 MiB)"
    scope = _setting("/proc/sys/kernel/yama/ptrace_scope")
    if scope == "1":
        yield "kernel.yama.ptrace_scope: 1, so cma reaches only a process's own descendants"
