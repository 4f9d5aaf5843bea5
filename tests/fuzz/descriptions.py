"""Tickets, and the JSON in which an owner describes a region or a share."""

import base64
import functools
import struct
import zlib
from collections import OrderedDict

import numpy as np

import tensorferry as ferry
from tensorferry._weights.board import Board
from tensorferry._weights.catalog import Catalog, Note, Offer, digest_of
from tensorferry._weights.waiting import Waiter
from tests.fuzz.target import RefusedError, Target
from tests.support import PATIENCE


class Tickets(Target):
    """The input is tried as text, and as the fields of a ticket whose checksum is right."""

    seeds = tuple(b"f" * 40 + address for address in (b"host:1", b"[::1%lo]:65535", b"1.2.3.4:5"))

    def feed(self, data):
        try:
            self.parse(data.decode(errors="surrogateescape"))
        except ferry.InvalidTicketError:
            packed = base64.urlsafe_b64encode(data + struct.pack("<I", zlib.crc32(data)))
            self.parse("ferry1-" + packed.decode().rstrip("="))

    def parse(self, text):
        ticket = ferry.Ticket.parse(text)
        assert str(ticket) in text
        assert ferry.Ticket.parse(str(ticket)) == ticket


class Described(Target):
    textual = True

    def __init__(self, folder):
        super().__init__(folder)
        self.engine = self.enter_context(ferry.Engine())


class Regions(Described):
    def __init__(self, folder):
        super().__init__(folder)
        record = np.dtype([("a", ">i2", (3,)), (("title", "b"), [("c", "S6")])])
        arrays = [np.zeros((2, 3), np.float32), np.zeros(2, record), [b"12345678", np.zeros(2)]]
        remotes = [self.engine.open(self.engine.register(array).ticket) for array in arrays]
        self.seeds = [remote._native.description for remote in remotes]

    def feed(self, data):
        with self.engine._register(bytes(24), False, data) as region:
            remote = self.engine.open(region.ticket)
            assert isinstance(remote.shape, tuple)
            assert remote.dtype is not None
            remote.read()


class Shares(Described):
    def __init__(self, folder):
        super().__init__(folder)
        whole = np.arange(12, dtype=np.int32).reshape(3, 4)
        self.tree = {
            "whole": whole,
            "views": [whole, whole.T, whole[1, ::-2]],
            3: OrderedDict(other=np.zeros(2), empty=np.zeros((0, 2)), plain=(1.5, "text", None)),
        }
        self.share = self.engine.share(self.tree)
        self.catalog = self.description_of(self.share.ticket)
        (self.version,) = Catalog.decode(self.catalog, self.share.ticket).versions

    def description_of(self, ticket):
        return self.engine.open(ticket)._native.description

    def fetch_from(self, catalog):
        with self.engine._register([], False, catalog) as head:
            fetch = functools.partial(self.engine.fetch, head.ticket, timeout=self.patience + 0.1)
            fetch(into=fetch())
            fetch(into=self.engine.fetch(self.share.ticket))
            fetch(names=["views.1"])


class Manifests(Shares):
    def __init__(self, folder):
        super().__init__(folder)
        self.seeds = [self.description_of(self.version.manifest)]

    def feed(self, data):
        with self.engine._register([], False, data) as manifest:
            version = self.version._replace(manifest=manifest.ticket, digest=digest_of(data))
            self.fetch_from(Catalog([version]).encode())


class Catalogs(Shares):
    """Tickets are random, so inputs hold MANIFEST and DATA in their place."""

    def __init__(self, folder):
        super().__init__(folder)
        tickets = {b"MANIFEST": self.version.manifest, b"DATA": self.version.ranks[0]}
        self.tickets = {mark: str(ticket).encode() for mark, ticket in tickets.items()}
        seed = self.catalog
        for mark, ticket in self.tickets.items():
            seed = seed.replace(ticket, mark)
        self.seeds = [seed]

    def feed(self, data):
        for mark, ticket in self.tickets.items():
            data = data.replace(mark, ticket)
        self.fetch_from(data)


class Notes(Shares):
    """A share leaves out a note that makes no sense, and goes on publishing."""

    seeds = (
        Note("host:1", 3, 0, 5.0, Offer(0, "ticket", "digest", 7, "host")).encode(),
        Note("host:2").encode(),
    )

    def feed(self, data):
        with Board(self.engine, self.share.ticket, PATIENCE) as board:
            board.leave_note(data, Waiter())
            self.share.publish()
            if not self.share.readers():
                raise RefusedError
