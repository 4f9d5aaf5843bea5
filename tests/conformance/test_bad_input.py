"""A mistake raises before any byte moves, and the next transfer works."""

import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tensorferry as ferry
from tests.support import BIG, SMALL, assert_marked, pattern


@pytest.fixture(params=[SMALL, BIG])
def nbytes(request):
    return request.param


@pytest.fixture
def remote(here, owner, nbytes):
    return here.engine.open(owner.serve(nbytes))


@pytest.fixture
def buffer(here, nbytes):
    return here.blank(nbytes + 1)


@pytest.fixture
def refused(here, owner, remote, buffer):
    """Asserts that a verb raises in both forms, at the call, and leaves both ends unchanged."""

    def refused(error, verb, *args, match=None, **kwargs):
        for name in (verb, f"start_{verb}"):
            with pytest.raises(error, match=match):
                getattr(remote, name)(*args, **kwargs)
        assert_marked(here.load(buffer))
        owner.expect_pattern()
        here.expect(remote.read(here.blank(SMALL)), pattern(SMALL))

    return refused


def test_a_range_outside_the_region_is_refused(refused, buffer, nbytes, verb):
    refused(ferry.OutOfRangeError, verb, buffer)
    refused(ferry.OutOfRangeError, verb, buffer[:nbytes], 1)
    refused(ferry.OutOfRangeError, verb, [buffer[:10], buffer[10:]])
    refused(ferry.OutOfRangeError, verb, buffer[:0], nbytes + 1)
    for offset in (nbytes, -1, 2**63 - 1, 2**64 - 1, 2**64, -(2**64)):
        refused(ferry.OutOfRangeError, verb, buffer[:2], offset)


def test_one_bad_block_fails_the_whole_batch_and_is_named(refused, buffer, nbytes, verb):
    half = nbytes // 2
    for ours, theirs, length in [
        (half + 10, nbytes - 4, 5),
        (nbytes - 3, half + 10, 5),
        (-1, half + 10, 1),
        (half + 10, -1, 1),
        (half + 10, 2**63 - 1, 2**63 - 1),
    ]:
        batch = [0, half, ours], [0, half, theirs], [half, 10, length]
        refused(ferry.OutOfRangeError, f"{verb}_blocks", buffer, *batch, match="block 2")
    negative = [0, half, half + 20], [0, half, half + 20], [half, 10, -1]
    refused(ferry.FerryError, f"{verb}_blocks", buffer, *negative, match="block 2")


def test_offsets_that_wrap_around_are_refused(refused, buffer, verb):
    wrapping = np.array([0, 2**64 - 4], np.uint64)
    refused(ferry.OutOfRangeError, f"{verb}_blocks", buffer, [0, 8], wrapping, 8)
    refused(ferry.OutOfRangeError, f"{verb}_blocks", buffer, wrapping, [0, 8], 8)
    refused(ferry.OutOfRangeError, f"{verb}_blocks", buffer, [0, 8], [0, 2**64 + 8], 8)


def test_columns_of_unequal_length_are_refused(refused, buffer, verb):
    refused(ferry.InvalidArgumentError, f"{verb}_blocks", buffer, [0, 8], [0], 8)
    refused(ferry.InvalidArgumentError, f"{verb}_blocks", buffer, [0, 8], [0, 8], [8, 8, 8])


def test_destination_blocks_that_overlap_are_refused(refused, buffer):
    apart, overlapping = [0, 100, 200], [40, 300, 49]
    refused(ferry.InvalidArgumentError, "read_blocks", buffer, overlapping, apart, 10)
    refused(ferry.InvalidArgumentError, "write_blocks", buffer, apart, overlapping, 10)


def test_a_read_only_destination_is_refused(refused, buffer, nbytes):
    locked = buffer[10:nbytes]
    locked.flags.writeable = False
    refused(ferry.InvalidArgumentError, "read", locked)
    refused(ferry.InvalidArgumentError, "read", [buffer[:10], locked])
    refused(ferry.InvalidArgumentError, "read_blocks", locked, [0], [0], 10)
    refused(ferry.InvalidArgumentError, "read", bytes(10))


def test_a_destination_that_overlaps_itself_is_refused(refused, buffer):
    refused(ferry.InvalidArgumentError, "read", as_strided(buffer, (4, 10), (0, 1)))
    refused(ferry.InvalidArgumentError, "read", as_strided(buffer, (4, 10), (9, 1)))
    refused(ferry.InvalidArgumentError, "read", [buffer[:10], buffer[50:60], buffer[9:20]])


def test_strided_destinations_may_interleave_but_not_overlap(here, remote, refused, buffer):
    matrix = buffer[:100].reshape(10, 10)
    refused(ferry.InvalidArgumentError, "read", [matrix.T, matrix[3]])
    refused(ferry.InvalidArgumentError, "read", [buffer[0:100:2], buffer[2:100:2]])
    remote.read([buffer[0:100:2], buffer[1:100:2]])
    here.expect(buffer[:100], pattern(100).reshape(2, 50).T.ravel())


def test_arguments_of_the_wrong_kind_are_refused(refused, buffer, verb):
    refused(TypeError, verb, "text")
    refused(TypeError, verb, [buffer[:10], 5])
    refused(TypeError, verb, buffer[:10], 1.5)
    refused(TypeError, verb, buffer[:10], notify="text")
    refused(TypeError, f"{verb}_blocks", buffer, [0.5], [0], 8)
    refused(ferry.InvalidArgumentError, verb, np.array([None, "pointers"], object))
    refused(ferry.InvalidArgumentError, verb, buffer[:10], notify=bytes(65537))
    for timeout in (-1, math.nan):
        refused(ferry.InvalidArgumentError, verb, buffer[:10], timeout=timeout)


def test_a_read_only_region_refuses_writes(here, owner, perform, nbytes):
    remote = here.engine.open(owner.serve(nbytes, writable=False))
    with pytest.raises(ferry.AccessDeniedError):
        perform(remote, "write", here.blank(nbytes))
    with pytest.raises(ferry.AccessDeniedError):
        perform(remote, "write_blocks", here.blank(nbytes), [0], [0], nbytes)
    owner.expect_pattern()
    here.expect(remote.read(), pattern(nbytes))


def test_a_mangled_ticket_is_refused(here, owner):
    text = str(owner.serve())
    with pytest.raises(ferry.InvalidTicketError):
        here.engine.open(text[:-9] + ("a" if text[-9] != "a" else "b") + text[-8:])
    here.check_round_trip(here.engine.open(text))


def test_the_secret_of_one_region_does_not_open_another(here, owner):
    ours, theirs = owner.serve(), owner.serve()
    remote = here.engine.open(ours)
    forged = ferry.Ticket._make(theirs._address, theirs._owner, theirs._region, ours._secret)
    with pytest.raises(ferry.AccessDeniedError, match="secret"):
        here.engine.open(forged)
    here.check_round_trip(remote)


@pytest.mark.parametrize(("theirs", "ours"), [("right", "wrong"), ("right", None), (None, "right")])
def test_both_ends_must_have_the_same_key(spawn, new_site, theirs, ours):
    owner = spawn(key=theirs)
    ticket = owner.serve(BIG)
    with pytest.raises(ferry.AccessDeniedError, match="key"):
        new_site(key=ours).engine.open(ticket)
    owner.expect_pattern()
    friend = new_site(key=theirs)
    friend.check_round_trip(friend.engine.open(ticket))
