"""Containers and tight limits: a transfer works by some path, or says what is missing."""

import contextlib
import os
import resource
import socket
import subprocess
import time

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import BIG, CASES, HUGE, SANITIZED, cpu_share, pattern, promptly
from tests.support.channels import check_delivery, join
from tests.support.relay import split_address

# The doubles of device drivers need a descriptor for each allocation.
every_case = pytest.mark.parametrize(
    "case", [case for case in CASES if case.on_host], ids=lambda case: case.name
)

unsanitized = pytest.mark.skipif(SANITIZED, reason="UBSan's own checks need spare descriptors")


def unshared(*options, setup="true"):
    """A launcher that runs a child in namespaces of its own."""
    launcher = ["unshare", *options, "sh", "-c", f'{setup} && exec "$@"', "sh"]
    try:
        subprocess.run([*launcher, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("making namespaces needs root and util-linux")
    return launcher


def use_up_descriptors(site, spare=0):
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    site.hoard = []
    with contextlib.suppress(OSError):
        while True:
            site.hoard.append(os.dup(0))
    for _ in range(spare):
        os.close(site.hoard.pop())


def free_descriptors(site):
    while site.hoard:
        os.close(site.hoard.pop())


@every_case
def test_no_transport_needs_dev_shm(case, spawn):
    launcher = unshared("--mount", setup="mount -t tmpfs -o ro,size=4k none /dev/shm")
    owner, peer = spawn(launcher=launcher), spawn(launcher=launcher)
    ticket = owner.serve(BIG)
    peer.call(lambda site: site.check_round_trip(site.engine.open(ticket)))
    join(peer, owner)
    check_delivery(peer, owner)


def test_peers_that_cannot_see_each_others_pids_use_memory_that_they_share(spawn):
    def use(site, ticket):
        remote = site.engine.open(ticket)
        site.expect(remote.read(), pattern(BIG))
        site.check_round_trip(remote)
        return remote.transport, remote.passed_over.get("cma")

    def serve_mappable(site):
        served = site.engine.empty(BIG, np.uint8)
        served[:] = pattern(BIG)
        return site.engine.register(served, writable=True).ticket

    # Each is pid 1, as in two containers of one pod.
    launcher = unshared("--pid", "--fork", "--kill-child")
    owner, user = spawn(launcher=launcher), spawn(launcher=launcher)
    transport, reason = user.call(use, owner.serve(BIG))
    assert transport == "ring"
    assert "pid" in reason
    assert user.call(use, owner.call(serve_mappable)) == ("mapped", None)


@every_case
def test_one_core_is_enough(case, spawn):
    def use(site, ticket):
        remote = site.engine.open(ticket)
        site.expect(remote.start_read(site.blank(HUGE)).wait(), pattern(HUGE))
        site.check_round_trip(remote)

    core = min(os.sched_getaffinity(0))
    owner, user = (spawn(fresh=True, engine=False) for _ in range(2))
    for child in (owner, user):
        child.call(lambda site: os.sched_setaffinity(0, {core}))
        child.start(case)
    user.call(use, owner.serve(HUGE))


@unsanitized
@every_case
def test_an_owner_out_of_descriptors_stays_calm_and_recovers(case, here, new_site, spawn):
    owner = spawn(fresh=True)
    ticket = owner.serve(BIG)
    remote = here.engine.open(ticket)
    owner.call(use_up_descriptors)
    with socket.create_connection(split_address(owner.address)):
        here.check_round_trip(remote)
        assert owner.call(lambda site: cpu_share(lambda: time.sleep(0.3))) < 0.1
    owner.call(free_descriptors)
    newcomer = new_site()
    with promptly():
        newcomer.check_round_trip(newcomer.engine.open(ticket))


@unsanitized
@every_case
def test_a_reader_short_of_descriptors_works_or_names_the_limit(case, spawn, owner):
    def use(site, spare):
        site.engine.close()
        site.start(case)
        dst = np.empty(BIG, np.uint8)
        use_up_descriptors(site, spare)
        try:
            site.engine.open(ticket).read(dst)
        except ferry.UnavailableError as error:
            return str(error)
        finally:
            free_descriptors(site)
            site.expect(site.engine.open(ticket).read(), pattern(BIG))
        return site.expect(dst, pattern(BIG))

    user, ticket = spawn(fresh=True), owner.serve(BIG)
    # UCX needs many more than the others do.
    for spare in [*range(5), *([20, 36, 44, 64] if case.transport == "ucx" else [])]:
        with promptly():
            complaint = user.call(use, spare)
        assert complaint is None or "ulimit" in complaint
    assert complaint is None
