"""Tickets and keys."""

import copy
import pickle

import numpy as np
import pytest

import tensorferry as ferry
from tests.support import BIG, SMALL, assert_same, pattern


def test_a_ticket_survives_pickling_and_text(engine, owner):
    ticket = owner.serve()
    for twin in (
        pickle.loads(pickle.dumps(ticket)),
        copy.copy(ticket),
        ferry.Ticket.parse(str(ticket)),
    ):
        assert twin == ticket
        assert hash(twin) == hash(ticket)
        assert_same(engine.open(twin).read(), pattern(SMALL))


def test_a_ticket_is_one_short_word_whatever_it_describes(engine):
    pieces = [np.zeros(3) for _ in range(2000)]
    for ticket in (engine.register(pieces).ticket, engine.share(pieces).ticket):
        text = str(ticket)
        assert text.isascii()
        assert text.split() == [text]
        assert len(text) < 256
        assert len(pickle.dumps(ticket)) < 512


def test_each_registration_has_its_own_ticket(engine):
    array = np.zeros(3)
    assert len({str(engine.register(array).ticket) for _ in range(100)}) == 100


def test_a_repr_shows_the_owner_and_hides_the_secret(engine):
    region = engine.register(np.zeros(3))
    text = str(region.ticket)
    assert engine.address in repr(region.ticket)
    secret_part = text.replace(engine.address, "")[-40:]
    for thing in (region.ticket, region, engine.open(text)):
        assert not any(secret_part[at : at + 16] in repr(thing) for at in range(25))


def test_any_changed_or_missing_character_is_noticed(engine):
    text = str(engine.register(np.zeros(3)).ticket)
    for at, character in enumerate(text):
        for replacement in ("", "0" if character != "0" else "1", "é"):
            with pytest.raises(ferry.InvalidTicketError):
                ferry.Ticket.parse(text[:at] + replacement + text[at + 1 :])
        with pytest.raises(ferry.InvalidTicketError):
            ferry.Ticket.parse(text[:at])


@pytest.mark.parametrize("thing", [None, 5, ["ticket"]])
def test_only_a_ticket_or_its_text_can_be_opened(engine, thing):
    with pytest.raises(TypeError):
        engine.open(thing)


def test_the_ticket_of_a_plain_region_cannot_be_fetched(engine, owner):
    with pytest.raises(ferry.InvalidArgumentError):
        engine.fetch(owner.serve(BIG))


@pytest.mark.parametrize("transport", ["cma", "tcp"])
def test_a_key_is_text_or_the_same_bytes(spawn, new_site, transport):
    ticket = spawn(key="sésame" * 50).serve()
    here = new_site(key=("sésame" * 50).encode(), transports=[transport])
    here.check_round_trip(here.engine.open(ticket))
    with pytest.raises(ferry.AccessDeniedError):
        new_site(key="sésame" * 50 + "!", transports=[transport]).engine.open(ticket)


def test_the_environment_gives_the_default_key(monkeypatch, spawn, new_site):
    ticket = spawn(key="from the environment").serve()
    monkeypatch.setenv("TENSORFERRY_KEY", "from the environment")
    assert_same(new_site().engine.open(ticket).read(), pattern(SMALL))
    with pytest.raises(ferry.AccessDeniedError):
        new_site(key="from an argument").engine.open(ticket)


def test_an_empty_key_does_not_pass_for_protection():
    with pytest.raises(ferry.InvalidArgumentError):
        ferry.Engine(key="")


def test_an_empty_variable_does_not_pass_for_protection(monkeypatch):
    monkeypatch.setenv("TENSORFERRY_KEY", "")
    with pytest.raises(ferry.InvalidArgumentError, match="TENSORFERRY_KEY is empty"):
        ferry.Engine()
    ferry.Engine(key="from an argument").close()


def test_a_key_shows_up_in_no_description(spawn, new_site):
    here = new_site(key="hunter2")
    with pytest.raises(ferry.AccessDeniedError) as caught:
        here.engine.open(spawn(key="other").serve())
    assert "hunter2" not in f"{caught.value} {here.engine!r} {here.engine.stats()} {here.serve()}"
