"""The side of a member that uses one peer, and holds the model of its region there."""

import collections
import contextlib
import time
from dataclasses import dataclass

import numpy as np

import tensorferry as ferry
from tests.soak import model
from tests.support import MARK, MiB, assert_marked, assert_same, marked

GUARD = 8
# So short that a transfer to a frozen or cut-off peer runs out.
HASTY = 0.01


@dataclass
class Move:
    transfer: ferry.Transfer
    places: list[tuple[int, int, int]]  # Local offset, remote offset and length.
    local: np.ndarray
    may_fail: bool


@contextlib.contextmanager
def nothing_private_in(local):
    try:
        yield
    except ferry.StaleTicketError:
        assert model.PRIVATE not in local, "a read got bytes that were stored after the close"
        raise


class Client:
    def __init__(self, member, dice, seat):
        self._member, self._engine, self._dice, self._seat = member, member.engine, dice, seat
        self._peer = self._remote = self._ticket = None
        self._abandoned = collections.deque()
        self._replica = {name: values.copy() for name, values in model.tensors_of(0).items()}
        self.counts = collections.Counter()

    def step(self):
        try:
            if self._remote is None and not self._open():
                return time.sleep(0.01)
            actions = {
                self._read: 30,
                self._write: 20,
                self._many_reads: 20,
                self._many_writes: 20,
                self._journal: 4,
                self._fetch: 1,
                self._reopen: 0.5,
            }
            self._dice.choices(list(actions), list(actions.values()))[0]()
        except (ferry.PeerLostError, ferry.StaleTicketError, ferry.OutOfRangeError) as error:
            self._require_a_cause(error)
            self.close()

    def close(self):
        if self._remote is not None:
            self._remote.abort()
        self._remote = None
        while self._abandoned:
            assert_marked(self._abandoned.pop())

    def _require_a_cause(self, error):
        if self._member.directory.is_dead(self._peer["name"]):
            self.counts["failures from a kill"] += 1
            return
        offered, _ = self._offer(self._member.directory.entry(self._seat))
        if isinstance(error, ferry.PeerLostError) or offered == self._ticket:
            raise AssertionError("an error that no fault explains") from error
        self.counts["failures from a close"] += 1

    def _offer(self, entry):
        return (entry["regions"] if entry else {}).get(self._member.name, (None, None))

    def _open(self):
        self._peer = self._member.directory.entry(self._seat)
        self._ticket, start = self._offer(self._peer)
        if self._ticket is None:
            return False
        self._remote = self._engine.open(self._ticket)
        self._body = model.cut(start, self._remote.nbytes - model.JOURNAL_BYTES).copy()
        self._slots = list(range(model.SLOTS))
        self._version = 0
        return True

    def _size(self):
        """Mostly small, so that there are many, and sometimes all of the body."""
        bits = self._dice.choices([8, 13, 17, 23], [88, 10, 1.9, 0.1])[0]
        return min(self._dice.randrange(1 << bits), self._body.size)

    def _range(self):
        nbytes = self._size()
        return self._dice.randint(0, self._body.size - nbytes), nbytes

    def _places(self):
        offset, nbytes = self._range()
        if nbytes < 64 or self._dice.random() < 0.8:
            return [(0, offset, nbytes)]
        count = self._dice.randint(2, 16)
        length = nbytes // count
        cells = self._dice.sample(range(min(self._body.size // length, 1000)), count)
        return [(index * length, cell * length, length) for index, cell in enumerate(cells)]

    def _source(self, nbytes):
        start = self._dice.randrange(MiB)
        return self._dice.choice([model.POOL, self._member.mappable_pool])[start : start + nbytes]

    def _read(self):
        offset, nbytes = self._range()
        local = marked(nbytes + 2 * GUARD)
        with nothing_private_in(local):
            self._remote.read(local[GUARD:-GUARD], offset)
        self._check_read(local, [(0, offset, nbytes)])

    def _write(self):
        offset, nbytes = self._range()
        source = self._source(nbytes)
        self._remote.write(source, offset)
        self._body[offset : offset + nbytes] = source
        self.counts["writes"] += 1

    def _check_read(self, local, places):
        assert local[:GUARD].tobytes() == local[-GUARD:].tobytes() == bytes([MARK] * GUARD)
        for here, there, length in places:
            assert_same(local[GUARD + here :][:length], self._body[there : there + length])
        self.counts[f"reads by {self._remote.transport}"] += 1

    def _start(self, verb):
        places = self._places()
        nbytes = sum(length for _, _, length in places)
        local = marked(nbytes + 2 * GUARD) if verb == "read" else self._source(nbytes)
        cancels = self._dice.random() < (0.3 if nbytes > MiB // 16 else 0.01)
        buffer = local[GUARD:-GUARD] if verb == "read" else local
        if cancels and verb == "write":
            buffer = self._dice.choice([np.empty, self._engine.empty])(nbytes, np.uint8)
            buffer[:] = local
        timeout = HASTY if self._dice.random() < 0.01 else None
        if len(places) == 1:
            start, arguments = getattr(self._remote, f"start_{verb}"), [places[0][1]]
        else:
            start, arguments = (
                getattr(self._remote, f"start_{verb}_blocks"),
                zip(*places, strict=True),
            )
        move = Move(start(buffer, *arguments, timeout=timeout), places, local, timeout is not None)
        if cancels:
            time.sleep(self._dice.choice([0, nbytes / 4e9]))
        if cancels and move.transfer.cancel():
            move.may_fail = True
            buffer[:] = MARK if verb == "read" else model.PRIVATE
        return move

    def _succeeds(self, move):
        try:
            move.transfer.wait()
        except (ferry.TransferCancelledError, ferry.TransferTimeoutError) as error:
            if not move.may_fail:
                raise
            self.counts["timeouts" if isinstance(error, TimeoutError) else "cancels"] += 1
            return False
        return True

    def _start_many(self, verb):
        # A start that has to reconnect first can time out too.
        moves = []
        with contextlib.suppress(ferry.TransferTimeoutError):
            for _ in range(self._dice.randint(1, 100)):
                moves.append(self._start(verb))
        return moves

    def _many_reads(self):
        for move in self._start_many("read"):
            with nothing_private_in(move.local):
                succeeded = self._succeeds(move)
            if succeeded:
                self._check_read(move.local, move.places)
                continue
            move.local[:] = MARK
            self._abandoned.append(move.local)
            if len(self._abandoned) > 8:
                assert_marked(self._abandoned.popleft())

    def _many_writes(self):
        """They must land in the order of their starts, and a failed one leaves bytes old or new."""
        pieces = [
            (landed, slice(there, there + length), move.local[here : here + length])
            for move in self._start_many("write")
            for landed in [self._succeeds(move)]
            for here, there, length in move.places
        ]
        self.counts["writes"] += sum(landed for landed, _, _ in pieces)
        if all(landed for landed, _, _ in pieces):
            for _, place, values in pieces:
                self._body[place] = values
            return
        # No failed write lands after a later one that succeeds.
        self._remote.write(self._body[:1])
        pieces.append((True, slice(0, 1), self._body[:1].copy()))
        actual = self._remote.read(np.empty_like(self._body))
        for landed, place, values in pieces:
            taken = True if landed else actual[place] == values
            np.copyto(self._body[place], values, where=taken)
        assert_same(actual, self._body)

    def _journal(self):
        if not self._slots:
            return
        slot = self._slots.pop()
        arguments = model.slot_contents(slot), self._body.size + slot * model.SLOT_BYTES
        if (way := self._dice.random()) < 0.4:
            self._remote.write(*arguments, notify=bytes([slot]))
        elif way < 0.6:
            # Nobody waits for this write, so the notification must not go if it has failed.
            with contextlib.suppress(ferry.TransferTimeoutError):
                write = self._remote.start_write(*arguments, timeout=HASTY)
                while not write.done():
                    time.sleep(0)
                self._remote.notify(bytes([slot]))
        else:
            write = self._remote.start_write(*arguments)
            self._remote.notify(bytes([slot]))
            assert write.done()
        self.counts["notifications"] += 1

    def _fetch(self):
        into = self._dice.choice([None, self._replica])
        tree, version = self._engine.fetch_versioned(self._peer["share"], into=into)
        assert version >= self._version
        self._version = version
        for name, values in model.tensors_of(version).items():
            assert_same(tree[name], values)
        self.counts["fetches"] += 1

    def _reopen(self):
        """Closing a remote cancels its reads."""
        local = marked(self._body.size)
        read = self._remote.start_read(local)
        self._remote.close()
        assert read.done()
        local[:] = MARK
        self._abandoned.append(local)
        self._remote = self._engine.open(self._ticket)
        self.counts["remote closes"] += 1
