"""Tickets, and the JSON in which an owner describes a region or a share."""

import base64
import json
import struct
import zlib
from collections import OrderedDict

import numpy as np

import tensorferry as ferry
from tests.fuzz.target import Target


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


class Manifests(Described):
    """The region and secret of the tensors are random, so inputs hold DATA in their place."""

    def __init__(self, folder):
        super().__init__(folder)
        whole = np.arange(12, dtype=np.int32).reshape(3, 4)
        self.tree = {
            "whole": whole,
            "views": [whole, whole.T, whole[1, ::-2]],
            3: OrderedDict(other=np.zeros(2), empty=np.zeros((0, 2)), plain=(1.5, "text", None)),
        }
        self.share = self.engine.share(self.tree)
        described = self.engine.open(self.share.ticket)._native.description
        fields = json.loads(described)
        self.data = b'"region":%d,"secret":"%s"' % (fields["region"], fields["secret"].encode())
        self.seeds = [described.replace(self.data, b"DATA")]

    def feed(self, data):
        with self.engine._register([], False, data.replace(b"DATA", self.data)) as head:
            fetched = self.engine.fetch(head.ticket)
            self.engine.fetch(head.ticket, into=fetched)
            self.engine.fetch(head.ticket, into=self.engine.fetch(self.share.ticket))
            self.engine.fetch(head.ticket, names=["views.1"])
