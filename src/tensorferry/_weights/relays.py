"""Other subscribers, as sources of a version that they are still receiving."""

import time

import numpy as np

from tensorferry._engine import description
from tensorferry._engine.closing import Closing
from tensorferry._engine.engine import CoreEngine
from tensorferry._engine.ticket import Ticket
from tensorferry._errors import FerryError, PeerLostError, StaleTicketError, TransferTimeoutError
from tensorferry._plan import tables
from tensorferry._plan.moves import Needs
from tensorferry._plan.tables import Column, Runs
from tensorferry._weights.board import Board
from tensorferry._weights.catalog import Offer
from tensorferry._weights.waiting import Waiter

# A relay posts its progress several times in this time, even if it has made none.
STALL_SECONDS = 2.0
_CONNECT_SECONDS = 1.0
_SHUN_SECONDS = 60.0
_ROUND_BYTES = 256 << 10
_MAX_ROUNDS = 4096
_MAX_RUNS = 1 << 26
_KEPT_TABLES = 32


class Rounds:
    """The order in which every subscriber reads: round n has the nth fraction of each rank's bytes.

    It depends only on the manifest, so a count of rounds tells anyone what a relay has.
    """

    def __init__(self, needs: Needs) -> None:
        self.needs = needs
        self.count = min(max(int(needs.sizes.sum()) // _ROUND_BYTES, 1), _MAX_ROUNDS)
        self._steps = needs.sizes // self.count + 1
        offsets = np.minimum(self._steps[:, None] * np.arange(self.count), needs.sizes[:, None])
        runs = tables.cut(needs.runs, np.unique(offsets + needs.bases[:, None]))
        self.all = self.portion(runs[np.argsort(self.of(runs), kind="stable")])

    def of(self, runs: Runs) -> Column:
        ranks = self.needs.ranks_of(runs)
        return (runs[:, 0] - self.needs.bases[ranks]) // self._steps[ranks]

    def portion(self, runs: Runs) -> "Portion":
        return Portion(runs, self.of(runs))


class Portion:
    """Runs in the order of their rounds."""

    def __init__(self, runs: Runs, rounds: Column) -> None:
        self.runs = runs
        self.rounds = rounds

    def between(self, first: int, end: int) -> Runs:
        low, high = np.searchsorted(self.rounds, [first, end])
        return self.runs[low:high]

    def next_round(self, first: int) -> int | None:
        """The first round from that one on in which it has a run."""
        index = np.searchsorted(self.rounds, first)
        return int(self.rounds[index]) if index < len(self.rounds) else None


class Relay(Closing):
    def __init__(self, board: Board, offer: Offer, runs: Runs) -> None:
        self.board = board
        self.offer = offer
        self.runs = runs

    @property
    def progress(self) -> tuple[int, int]:
        """How many rounds it has, and how many relays they have passed through before it."""
        with description.decoding(self.board.description, self.board.ticket.address) as fields:
            return int(fields["rounds"]), min(max(int(fields["depth"]), 0), 1 << 10)

    def await_post(self, waiter: Waiter) -> None:
        if not self.board.changes_within(STALL_SECONDS, waiter):
            raise TransferTimeoutError(f"the relay at {self.board.ticket.address} is silent")

    def close(self) -> None:
        self.board.close()


class Relays:
    """What a subscription remembers of relays from one version to the next."""

    def __init__(self, engine: CoreEngine) -> None:
        self._engine = engine
        self._tables: dict[str, Runs] = {}
        self._shunned: dict[bytes, float] = {}

    def table_of(self, offer: Offer, needs: Needs) -> Runs | None:
        """The runs that it has, if they are known without asking it."""
        return needs.runs if offer.digest == needs.digest else self._tables.get(offer.digest)

    def is_within_reach(self, offer: Offer, host: str) -> bool:
        try:
            ticket = Ticket.parse(offer.ticket)
        except FerryError:
            return False
        now = time.monotonic()
        self._shunned = {owner: until for owner, until in self._shunned.items() if until > now}
        if ticket._owner in self._shunned:
            return False
        return offer.host == host or not ticket._address.is_loopback

    def open(self, offer: Offer, needs: Needs, waiter: Waiter) -> Relay:
        ticket = Ticket.parse(offer.ticket)
        try:
            board = Board(self._engine, ticket, _CONNECT_SECONDS)
        except FerryError as error:
            # One behind a firewall would otherwise cost that wait for every version.
            if not isinstance(error, StaleTicketError):
                self._shunned[ticket._owner] = time.monotonic() + _SHUN_SECONDS
            raise
        board.timeout = STALL_SECONDS
        runs = self.table_of(offer, needs)
        return Relay(board, offer, self._read_table(board, offer, waiter) if runs is None else runs)

    def _read_table(self, board: Board, offer: Offer, waiter: Waiter) -> Runs:
        nbytes = offer.runs * 3 * 8
        if not 0 < offer.runs <= _MAX_RUNS or nbytes > board.remote.nbytes:
            raise PeerLostError(f"the relay at {board.ticket.address} offers no table of runs")
        runs = np.empty((offer.runs, 3), np.int64)
        transfer = board.remote.start_read(
            runs, board.remote.nbytes - nbytes, timeout=STALL_SECONDS
        )
        waiter.ends_within(transfer._pending)
        transfer.wait()
        if tables.digest_of(runs) != offer.digest or runs.min() < 0 or runs.max() >> 61:
            raise PeerLostError(
                f"the relay at {board.ticket.address} has another table than it says"
            )
        self._tables = dict([*self._tables.items(), (offer.digest, runs)][-_KEPT_TABLES:])
        return runs
