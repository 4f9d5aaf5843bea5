"""Memory that is a mapped file, which may shrink at any time."""

import mmap
import os

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import BIG, SMALL, assert_same, pattern
from tests.support.channels import connected

pytestmark = pytest.mark.needs(serves_any_address=True, on_host=True)
sizes = pytest.mark.parametrize("nbytes", [SMALL, BIG])


def map_pattern(path, nbytes):
    pattern(nbytes).tofile(path)
    with open(path, "r+b") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)


@sizes
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
def test_the_owner_of_a_file_that_shrank_lives_and_its_peer_gets_an_error(
    here, owner, tmp_path, nbytes, step
):
    def serve(site, path):
        return site.engine.register(map_pattern(path, nbytes)[::step], writable=True).ticket

    remote = here.engine.open(owner.call(serve, path := tmp_path / "weights"))
    assert_same(remote.read(), pattern(nbytes)[::step])
    here.check_round_trip(remote)
    os.truncate(path, 0)
    for verb in (remote.read, remote.write):
        with pytest.raises(ferry.OutOfRangeError, match="shrunk"):
            verb(here.blank(remote.nbytes))
    here.check_round_trip(here.engine.open(owner.serve()))


@sizes
def test_a_buffer_in_a_file_that_shrank_fails_its_own_call(owner, spawn, tmp_path, nbytes):
    def use(site, ticket, path):
        buffer, remote = map_pattern(path, nbytes), site.engine.open(ticket)
        file = site.engine.open_file(path.with_name("other"), "w")
        file.write(buffer)
        ours, theirs = connected(site, site)
        theirs.start_recv(bytearray(nbytes))
        os.truncate(path, 0)
        for call in (remote.read, remote.write, file.read, file.write, ours.send):
            with pytest.raises(ferry.OutOfRangeError, match="shrunk"):
                call(buffer)
        site.check_round_trip(remote)

    spawn().call(use, owner.serve(nbytes), tmp_path / "weights")
