"""Where the ranks of torch.distributed listen, on one host and on two."""

import contextlib
import itertools
import os
import signal
import threading
from datetime import timedelta
from unittest import mock

import pytest

import tensorferry as ferry
from tests.collectives.ranks import Ranks
from tests.support import PATIENCE, Child, promptly
from tests.support.hosts import IPV4, NoNamespacesError, launcher, two_hosts

# Each group has a port of its own, since the store of the one before may still be closing.
PORTS = itertools.count(29500)


@pytest.fixture(scope="module")
def children():
    """Two on the first host and one on the second, kept since importing torch is slow."""

    def load(site):
        import tensorferry.integrations.torch  # noqa: F401

    with contextlib.ExitStack() as cleanup:
        try:
            first, second = cleanup.enter_context(two_hosts())
        except NoNamespacesError as error:
            pytest.skip(str(error))
        children = Ranks(Child(launcher(host)) for host in (first, first, second))
        for child in children:
            cleanup.callback(child.discard)
            child.begin(load)
        assert children.outcomes() == [None] * 3
        yield children


def join(site, rank, size, master, host=None, port=None, timeout=PATIENCE):
    """The address that the rank listened on. The master is a host, or the path of a file."""
    import torch
    import torch.distributed as dist

    from tensorferry.integrations.torch._process_group import ProcessGroup

    if isinstance(master, str):
        store = dist.TCPStore(master, port, size, rank == 0, timedelta(seconds=PATIENCE))
    else:
        store = dist.FileStore(str(master))
    with mock.patch.dict(os.environ, {"TENSORFERRY_HOST": host} if host else {}):
        group = ProcessGroup(store, rank, size, timedelta(seconds=timeout))
    group.allreduce([total := torch.ones(1)]).wait()
    assert total == size
    address = store.get(f"ferry/{rank}").decode().split(":")[0]
    group.barrier().wait()
    group.shutdown()
    return address


def form(children, masters, hosts=(None,) * 3):
    port = next(PORTS)
    for rank, (child, master) in enumerate(zip(children, masters, strict=True)):
        child.begin(join, rank, len(children), master, hosts[rank], port)
    return Ranks(children).outcomes()


def test_a_master_whose_name_means_loopback_on_its_own_host(children):
    assert form(children, ["127.0.1.1", "127.0.1.1", IPV4[0]]) == [IPV4[0], IPV4[0], IPV4[1]]


def test_ranks_of_one_host_stay_on_loopback(children, tmp_path):
    for master in ("127.0.1.1", tmp_path / "store"):
        assert form(children[:2], [master] * 2) == ["127.0.0.1"] * 2


def assert_all_refuse(children, *arguments):
    with promptly():
        outcomes = form(children, *arguments)
    for error in outcomes:
        assert isinstance(error, ferry.InvalidArgumentError) and "TENSORFERRY_HOST" in str(error)


def test_hosts_that_share_a_file_store_are_told_the_remedy_and_it_works(children, tmp_path):
    masters = [tmp_path / "store"] * 3
    assert_all_refuse(children, masters)
    assert form(children, masters, [None, None, IPV4[1]]) == [IPV4[0], IPV4[0], IPV4[1]]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_rank_that_is_held_to_loopback_fails_every_rank(children, host):
    assert_all_refuse(children, [IPV4[0]] * 3, [None, host, None])


def test_ranks_that_disagree_on_the_size_are_told_at_once(children, tmp_path):
    for rank in range(2):
        children[rank].begin(join, rank, 2 + rank, tmp_path / "store")
    with promptly():
        outcomes = children.without(2).outcomes()
    assert all("the group has" in str(error) for error in outcomes), outcomes


def test_the_wait_for_a_missing_rank_ends_at_the_timeout_or_at_ctrl_c(children, tmp_path):
    def interrupted(site):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            join(site, 0, 2, tmp_path / "store")

    with pytest.raises(ferry.TransferTimeoutError, match=r"rank 1 did not join the group in 0.2 s"):
        children[0].call(join, 0, 2, tmp_path / "store", timeout=0.2)
    with promptly():
        children[0].call(interrupted)
