import contextlib
import os
import subprocess
from dataclasses import dataclass

import pytest

import tensorferry as ferry
from tensorferry import _native
from tests.storage.faults import Stall, mount
from tests.support import BIG, pattern


@dataclass(frozen=True)
class Way:
    direct: bool | None
    ring: bool = True
    chunk_bytes: int | None = None


WAYS = {
    "automatic": Way(None),
    "cached": Way(False),
    "direct": Way(True),
    "direct-threads": Way(True, ring=False),
    "direct-tiny-chunks": Way(True, chunk_bytes=12_345),
    "cached-tiny-chunks": Way(False, chunk_bytes=12_345),
}


@pytest.fixture
def path(tmp_path):
    """A file of `pattern(BIG)`."""
    pattern(BIG).tofile(tmp_path / "data")
    return tmp_path / "data"


@pytest.fixture
def real_disk(engine, path):
    with engine.open_file(path) as file:
        if file.passed_over:
            pytest.skip(
                f"needs direct I/O and io_uring in the temporary folder: {file.passed_over}"
            )


@pytest.fixture(params=WAYS)
def file(request, path):
    """`path`, open to read and write in each way that there is."""
    way, limits = WAYS[request.param], _native.DiskLimits()
    limits.use_ring, limits.chunk_bytes = way.ring, way.chunk_bytes or limits.chunk_bytes
    with open(path, "r+b") as plain:
        try:
            file = ferry.File(plain.fileno(), str(path), direct=way.direct, limits=limits)
        except ferry.UnavailableError as error:
            pytest.skip(str(error))
    with file:
        yield file


@pytest.fixture
def stall():
    """Makes `Stall`s. Ask for it last, so that they are released before files close."""
    with contextlib.ExitStack() as cleanup:

        def stall(nbytes):
            try:
                made = Stall(nbytes)
            except PermissionError as error:
                pytest.skip(f"needs userfaultfd: {error}")
            cleanup.callback(made.release)
            return made

        yield stall


@pytest.fixture
def mounted(spawn, tmp_path):
    """Makes a child that alone sees a new file system, and returns both it and the folder."""

    def mounted(kind, options="defaults"):
        folder, private = tmp_path / kind, ["unshare", "--mount"]
        folder.mkdir()
        trial = [*private, "mount", "-t", kind, kind, folder]
        if os.geteuid() != 0 or subprocess.run(trial, capture_output=True).returncode:
            pytest.skip(f"needs the right to mount {kind}")
        child = spawn(launcher=private)
        child.call(lambda site: mount(kind, folder, options))
        return child, folder

    return mounted


@pytest.fixture
def become_nobody():
    """A function for a fresh child."""
    if os.geteuid() != 0:
        pytest.skip("changing user needs root")
    return lambda site: (os.setgroups([]), os.setgid(65534), os.setuid(65534))
