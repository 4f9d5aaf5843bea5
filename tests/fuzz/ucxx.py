"""What the ucxx drop-in reads: worker addresses, and in wire mode the original's headers."""

from tensorferry._engine.address import Address
from tensorferry._ucxx_wire import protocol
from tensorferry.compat.ucxx._worker_address import WorkerAddress
from tensorferry.compat.ucxx.exceptions import UCXInvalidAddrError
from tests.fuzz.frames import TURN
from tests.fuzz.target import RefusedError, Target


class WorkerAddresses(Target):
    textual = True
    seeds = tuple(bytes(WorkerAddress(Address(host, 9), bytes(16))) for host in ("name", "::1"))

    def feed(self, data):
        try:
            address = WorkerAddress.parse(data)
        except UCXInvalidAddrError as error:
            raise RefusedError from error
        assert WorkerAddress.parse(bytes(address)) == address


class WireHeaders(Target):
    """An input is a greeting, the length of an obj, and the headers of a multi."""

    seeds = tuple(
        TURN.join([protocol.greeting(7), protocol.LENGTH.pack(9), *protocol.headers(range(count))])
        for count in (1, 150)
    )

    def feed(self, data):
        greeting, length, *headers = *data.split(TURN), b"", b""
        assert protocol.greeting(protocol.tag_in(greeting)) == greeting
        assert protocol.length_in(length) >= 0
        sizes, parts = [], iter(headers)
        while protocol.read_header(next(parts), sizes):
            pass
        assert all(size >= 0 for size in sizes)
