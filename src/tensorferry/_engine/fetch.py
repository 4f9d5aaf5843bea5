"""Reading one whole version of a share."""

import operator
import secrets
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tensorferry._engine import description
from tensorferry._engine.fetch_plan import FetchPlan
from tensorferry._engine.manifest import Manifest
from tensorferry._engine.remote import Remote
from tensorferry._engine.stats import code_of
from tensorferry._engine.ticket import Ticket
from tensorferry._errors import (
    InvalidArgumentError,
    PeerLostError,
    StaleTicketError,
    TransferTimeoutError,
)

if TYPE_CHECKING:
    from tensorferry._engine.engine import CoreEngine

_RENEW_HOLD_SECONDS = 0.2
_MIN_POLL_SECONDS = 0.0002
_MAX_POLL_SECONDS = 0.025


class Fetch:
    """The owner's sequence number is odd during an update, and twice the version otherwise.

    A read between two sightings of the same even number saw one version. The first try takes its
    chance, which costs the owner nothing. Later ones take a hold, for which updates wait.
    """

    def __init__(self, engine: "CoreEngine", ticket: Ticket, timeout: float) -> None:
        self._engine = engine
        self._ticket = ticket
        self._timeout = timeout
        self._reader = secrets.randbits(64)
        self._holding = False
        self._transport = ""
        self._nbytes = 0

    def run(
        self, into: Any, names: Iterable[str] | None, min_version: int, stream: object
    ) -> tuple[Any, int]:
        started, code = time.perf_counter(), 0
        try:
            return self._run(into, names, min_version, stream)
        except BaseException as error:
            code = code_of(error)
            raise
        finally:
            labels = "fetch", self._transport, self._ticket.address
            self._engine._count(labels, code, self._nbytes, time.perf_counter() - started)

    def _run(
        self, into: Any, names: Iterable[str] | None, min_version: int, stream: object
    ) -> tuple[Any, int]:
        min_version = operator.index(min_version)
        names = names if names is None or isinstance(names, str) else list(names)
        head = Remote(self._engine, self._ticket, self._timeout)
        try:
            while True:
                sequence = head._native.sequence
                manifest, data_ticket = self._read_manifest(head)
                if sequence % 2 == 0 and sequence // 2 >= min_version:
                    plan = FetchPlan(manifest, names, into, stream)
                    if self._read_one_version(head, manifest, data_ticket, plan):
                        return plan.finish(), sequence // 2
                self._wait_for_version(head, min_version)
                head = Remote(self._engine, self._ticket, self._timeout)
        finally:
            if self._holding:
                head._native.release(self._reader)

    def _read_manifest(self, head: Remote) -> tuple[Manifest, Ticket]:
        with description.decoding(head._native.description, head.peer) as fields:
            if "tree" not in fields:
                raise InvalidArgumentError("this is the ticket of a region: use engine.open")
            region, secret = int(fields["region"]) % (1 << 64), bytes.fromhex(fields["secret"])
            ticket = Ticket._make(self._ticket._address, self._ticket._owner, region, secret)
            return Manifest.from_json(fields), ticket

    def _read_one_version(
        self, head: Remote, manifest: Manifest, data_ticket: Ticket, plan: FetchPlan
    ) -> bool:
        sequence = head._native.sequence
        try:
            with Remote(self._engine, data_ticket, self._timeout) as data:
                if data.nbytes != sum(part.nbytes for part in manifest.parts):
                    raise PeerLostError(f"the manifest of {head.peer} does not fit its tensors")
                self._read(head, data, plan)
        except StaleTicketError:
            # An update that replaces tensors closes their region.
            if head._native.check(self._timeout) == sequence:
                raise
            return False
        return head._native.check(self._timeout) == sequence

    def _read(self, head: Remote, data: Remote, plan: FetchPlan) -> None:
        blocks = plan.blocks()
        self._transport, self._nbytes = data.transport, sum(blocks[-1])
        if not self._holding:
            data.read_blocks(*blocks, timeout=self._timeout)
            return
        transfer = data.start_read_blocks(*blocks, timeout=self._timeout)
        while not transfer._pending.ends_within(_RENEW_HOLD_SECONDS):
            head._native.hold(self._reader, self._timeout)
        transfer.wait()

    def _wait_for_version(self, head: Remote, min_version: int) -> None:
        """Return with a hold on a whole version that is new enough."""
        sequence, since = head._native.sequence, time.monotonic()
        while True:
            # Holding any earlier would keep the owner from ever reaching that version.
            self._holding |= (sequence + 1) // 2 >= min_version
            if self._holding:
                seen = head._native.hold(self._reader, self._timeout)
                if seen % 2 == 0:
                    return
            else:
                seen = head._native.check(self._timeout)
            if seen != sequence:
                sequence, since = seen, time.monotonic()
                continue
            waited = time.monotonic() - since
            if waited >= self._timeout:
                raise TransferTimeoutError(self._why_no_version(sequence, min_version))
            time.sleep(min(max(waited / 16, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))

    def _why_no_version(self, sequence: int, min_version: int) -> str:
        cause = (
            "an update() is still running, or raised and left the tensors half changed"
            if sequence % 2
            else f"the share is at version {sequence // 2}, and min_version is {min_version}"
        )
        return f"fetch from {self._ticket.address} timed out after {self._timeout:g} s: {cause}"
