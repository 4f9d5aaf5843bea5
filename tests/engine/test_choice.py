"""No silent slow path: the fastest transport is chosen, and the others say why not."""

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import BIG, SMALL, assert_same, pattern

ORDER = ["mapped", "cma", "ring", "tcp"]


def serve_mappable(site):
    site.served = site.engine.empty(BIG, np.uint8)
    site.served[:] = pattern(BIG)
    return site.engine.register(site.served, writable=True).ticket


def assert_chose(remote, transport):
    assert remote.transport == transport
    assert list(remote.passed_over) == ORDER[: ORDER.index(transport)]
    assert all(isinstance(reason, str) and reason for reason in remote.passed_over.values())
    assert_same(remote.read(), pattern(remote.nbytes))


def test_memory_from_empty_is_mapped(engine, owner):
    assert_chose(engine.open(owner.call(serve_mappable)), "mapped")


def test_ordinary_memory_is_copied_by_the_kernel_and_the_reason_gives_the_remedy(engine, owner):
    remote = engine.open(owner.serve())
    assert_chose(remote, "cma")
    assert "empty" in remote.passed_over["mapped"]


def test_each_region_of_an_owner_gets_its_own_choice(engine, owner):
    def serve_mixed(site):
        return site.engine.register([site.served[:100], pattern(200)[100:]]).ticket

    assert_chose(engine.open(owner.call(serve_mappable)), "mapped")
    assert_same(engine.open(owner.call(serve_mixed)).read(np.empty(200, np.uint8)), pattern(200))
    assert_chose(engine.open(owner.serve()), "cma")


@pytest.mark.parametrize("restricted", ["reader", "owner"])
@pytest.mark.parametrize("fastest", ORDER)
def test_either_end_can_rule_transports_out(spawn, new_site, restricted, fastest):
    # The list is a set: its order is not a preference.
    allowed = ORDER[ORDER.index(fastest) :][::-1]
    owner = spawn(transports=allowed if restricted == "owner" else None)
    here = new_site(transports=allowed if restricted == "reader" else None)
    remote = here.engine.open(owner.call(serve_mappable))
    assert_chose(remote, fastest)
    here.check_round_trip(remote)


def test_requiring_a_transport_that_cannot_work_raises_with_the_reason(new_site, owner):
    engine = new_site(transports=["mapped"]).engine
    with pytest.raises(ferry.UnavailableError, match=r"mapped.*empty"):
        engine.open(owner.serve())
    assert_chose(engine.open(owner.call(serve_mappable)), "mapped")


@pytest.mark.parametrize(("ours", "theirs"), [("tcp", "cma"), ("cma", "tcp"), ("ring", "cma")])
def test_ends_with_no_transport_in_common_raise(spawn, new_site, ours, theirs):
    ticket = spawn(transports=[theirs]).serve()
    with pytest.raises(ferry.UnavailableError, match=ours):
        new_site(transports=[ours]).engine.open(ticket)


def test_a_write_picks_its_own_transport(engine, owner):
    def transport_of(src):
        transfer = remote.start_write(src)
        transfer.wait()
        return transfer.transport

    remote = engine.open(owner.serve(BIG))
    mappable = engine.empty(BIG, np.uint8)
    mappable[:] = pattern(BIG, seed=1)
    assert transport_of(pattern(8)) == "ring"
    assert transport_of(pattern(BIG)) == "cma"
    assert transport_of(mappable) == "mapped"
    owner.expect_pattern(seed=1)


@pytest.mark.parametrize("transports", [[], ["carrier pigeon"], ["tcp", "TCP/IP"]], ids=str)
def test_a_bad_list_of_transports_is_refused(transports):
    with pytest.raises(ferry.InvalidArgumentError):
        ferry.Engine(transports=transports)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("tcp", "tcp"), ("tcp,ring", "ring"), (" ring, tcp ", "ring"), ("", "cma")],
)
def test_the_environment_gives_the_default_transports(
    monkeypatch, new_site, owner, setting, expected
):
    monkeypatch.setenv("TENSORFERRY_TRANSPORTS", setting)
    assert_chose(new_site().engine.open(owner.serve(SMALL)), expected)


def test_an_argument_overrides_the_environment(monkeypatch, new_site, owner):
    monkeypatch.setenv("TENSORFERRY_TRANSPORTS", "tcp")
    assert_chose(new_site(transports=["ring"]).engine.open(owner.serve()), "ring")


def test_an_unknown_transport_in_the_environment_is_named(monkeypatch):
    monkeypatch.setenv("TENSORFERRY_TRANSPORTS", "tcp,smoke")
    with pytest.raises(ferry.InvalidArgumentError, match="smoke"):
        ferry.Engine()
