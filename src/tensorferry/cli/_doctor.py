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
from tensorferry import _native
from tensorferry._engine.settings import choose_transports
from tensorferry.cli._child import in_child

_WORDS = 1 << 17

_SANDBOX = "let this sandbox use memfd_create and abstract Unix sockets"
_REMEDIES = {
    "mapped": _SANDBOX,
    "ring": _SANDBOX,
    "tcp": "bring the loopback interface up, and let the firewall pass the engine's port",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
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
            if failure:
                print(f"  {name:<7} unavailable: {failure}\n{'':10}remedy: {_remedy(name)}")
            elif name not in allowed:
                print(
                    f"  {name:<7} works, but off\n{'':10}remedy: add it to TENSORFERRY_TRANSPORTS"
                )
            else:
                print(f"  {name:<7} works")
                usable += 1
    print("\nSettings:")
    for line in _settings():
        print(f"  {line}")
    return 0 if usable else 1


@contextlib.contextmanager
def _own() -> Iterator[dict[str, ferry.Ticket | str]]:
    """A ticket on each transport, or the reason why there is none."""
    with contextlib.ExitStack() as engines:
        tickets: dict[str, ferry.Ticket | str] = {}
        for name in _native.TRANSPORTS:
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


def _settings() -> Iterator[str]:
    keyed = (
        "set" if os.environ.get("TENSORFERRY_KEY") else "not set, so tickets alone guard regions"
    )
    yield f"TENSORFERRY_KEY: {keyed}"
    yield f"TENSORFERRY_TRANSPORTS: {os.environ.get('TENSORFERRY_TRANSPORTS') or 'not set'}"
    huge = _setting("/sys/kernel/mm/transparent_hugepage/enabled") or "[never]"
    if "[never]" in huge:
        yield "huge pages: off, which slows large transfers; set transparent_hugepage to madvise"
    else:
        yield "huge pages: on"
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    yield f"open files: {files} (one for each connection, and each engine.empty array from 4 MiB)"
    scope = _setting("/proc/sys/kernel/yama/ptrace_scope")
    if scope == "1":
        yield "kernel.yama.ptrace_scope: 1, so cma reaches only a process's own descendants"
