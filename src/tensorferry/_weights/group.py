"""Agreement among the ranks of a collective call, which fails on all of them or on none.

torch's group only introduces the ranks. Its collectives would hang on a rank that has raised, and
would interleave with the program's own when a prefetch runs in the background.
"""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tensorferry._engine import description
from tensorferry._engine.closing import Closing
from tensorferry._engine.engine import CoreEngine
from tensorferry._engine.stats import code_of
from tensorferry._engine.ticket import Ticket
from tensorferry._errors import (
    ERROR_TYPES,
    FerryError,
    InvalidArgumentError,
    PeerLostError,
    TransferTimeoutError,
)
from tensorferry._weights.board import Board
from tensorferry._weights.waiting import Waiter

# A rank that is alive may be this late, as one that writes a checkpoint is.
_LATE_SECONDS = 600.0
# A rank that leaves a call waits this long at most for the others to learn how it ended.
_LINGER_SECONDS = 1.0
# Rank 0 waits for one rank at a time, and looks this often whether another has failed.
_GLANCE_SECONDS = 0.2


class Group(Closing):
    """A group of one process."""

    rank = 0
    size = 1

    @contextlib.contextmanager
    def call(self, waiter: Waiter) -> Iterator[None]:
        """If this block raises, ``agree`` raises in the other ranks' blocks."""
        yield

    def agree(self, contribution: Any, decide: Callable[[list[Any]], Any]) -> Any:
        """Return what ``decide`` makes of all contributions on rank 0. Both are JSON values.

        Only a call's first step has a deadline. After it, each rank's own timeouts bound its work.
        """
        return decide([contribution])

    def barrier(self) -> None:
        self.agree(None, len)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """During this block, another rank's failure ends the waits of the call."""
        yield

    def close(self) -> None:
        pass


def join(engine: CoreEngine, group: Any) -> Group:
    return Group() if group is None or _checked(group).size() == 1 else _Ranks(engine, group)


def gather(text: str, group: Any) -> list[str]:
    """Each rank's text, by way of torch."""
    texts = [""] * _checked(group).size()
    try:
        sys.modules["torch.distributed"].all_gather_object(texts, text, group)
    except RuntimeError as error:
        raise PeerLostError(f"the group's ranks could not meet: {error}") from error
    return texts


def _checked(group: Any) -> Any:
    distributed: Any = sys.modules.get("torch.distributed")
    if distributed is None or not isinstance(group, distributed.ProcessGroup):
        raise TypeError(
            f"group is a torch.distributed process group of this rank, not {type(group).__name__}"
        )
    return group


class _Ranks(Group):
    """Rank 0 watches the board of each other rank, and they watch its board.

    A post has the rank's last step with its value, the last call that it has left, and the last
    call that failed. No step follows before all ranks have seen the one before.
    """

    def __init__(self, engine: CoreEngine, group: Any) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._engine = engine
        self._post: dict[str, Any] = {
            "step": [0, 0],
            "value": None,
            "left": 0,
            "failure": [0, 0, ""],
        }
        self._region = engine._register([], False, description.encode(**self._post))
        self._boards: dict[int, Board] = {}
        self._seen: dict[int, tuple[int, Any]] = {}
        self._calls = self._steps = 0
        self._waiter = Waiter()
        try:
            tickets = gather(str(self._region.ticket), group)
        except BaseException:
            self._region.close()
            raise
        others = range(1, self.size) if self.rank == 0 else [0]
        self._tickets = {rank: Ticket.parse(tickets[rank]) for rank in others}

    @contextlib.contextmanager
    def call(self, waiter: Waiter) -> Iterator[None]:
        self._calls, self._steps, self._waiter = self._calls + 1, 0, waiter
        try:
            yield
        except BaseException as error:
            cause = str(error)
            if not getattr(error, "_of_another_rank", False):
                cause = f"rank {self.rank} raised {type(error).__name__}: {error}"
            self._tell(left=self._calls, failure=[self._calls, code_of(error), cause])
            self._linger()
            raise
        self._tell(left=self._calls)
        if self.rank == 0:
            self._linger()

    def agree(self, contribution: Any, decide: Callable[[list[Any]], Any]) -> Any:
        self._steps += 1
        step = [self._calls, self._steps]
        if self.rank != 0:
            self._tell(step=step, value=contribution)
            return self._collect(step)[0]
        decision = decide([contribution, *self._collect(step)])
        self._tell(step=step, value=decision)
        return decision

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def glance() -> None:
            try:
                for rank in self._tickets:
                    if (post := self._post_of(rank, 0, Waiter()))["left"] >= self._calls:
                        raise self._failure_of(rank, post)
            except FerryError as error:
                self._waiter.cancel(error)

        with self._waiter.beating(glance):
            yield

    def close(self) -> None:
        self._region.close()
        for board in list(self._boards.values()):
            board.close()

    def _tell(self, **changes: Any) -> None:
        self._post |= changes
        self._region._native.post(description.encode(**self._post))

    def _collect(self, step: list[int]) -> list[Any]:
        limit = max(_LATE_SECONDS, self._engine._timeout) if self._steps == 1 else math.inf
        deadline = time.monotonic() + limit
        values: dict[int, Any] = {}
        glance = _GLANCE_SECONDS if len(self._tickets) > 1 else limit
        while late := [rank for rank in self._tickets if rank not in values]:
            if time.monotonic() > deadline:
                raise TransferTimeoutError(f"ranks {late} have not joined this call in {limit:g} s")
            for rank in late:
                post = self._post_of(rank)
                if post["step"] != step and post["left"] < self._calls:
                    post = self._post_of(rank, glance if rank == late[0] else 0)
                if post["step"] == step:
                    values[rank] = post["value"]
                elif post["left"] >= self._calls:
                    raise self._failure_of(rank, post)
        return [values[rank] for rank in self._tickets]

    def _post_of(
        self, rank: int, seconds: float | None = None, waiter: Waiter | None = None
    ) -> Any:
        """The rank's last post that was seen, after waiting up to that long for a new one."""
        try:
            if rank not in self._boards:
                self._boards[rank] = Board(self._engine, self._tickets[rank], self._engine._timeout)
            board = self._boards[rank]
            if seconds is not None:
                board.changes_within(seconds, waiter or self._waiter)
        except FerryError as error:
            self._waiter.check()
            cause = f"rank {rank} is lost: {error}"
            if rank not in self._boards:
                cause += (
                    "; ranks on several hosts need engines with addresses that the others reach"
                )
            raise _of_another_rank(type(error)(cause)) from None
        if self._seen.get(rank, (None,))[0] != board.sequence:
            with description.decoding(board.description, board.ticket.address) as post:
                self._seen[rank] = board.sequence, post
        return self._seen[rank][1]

    def _failure_of(self, rank: int, post: Any) -> Exception:
        call, code, cause = post["failure"]
        if call < self._calls:
            return InvalidArgumentError(
                f"rank {rank} has made another sequence of collective calls"
            )
        return _of_another_rank(ERROR_TYPES[code](cause))

    def _linger(self) -> None:
        """A process that exits right after a call must not look lost to one that is still in it."""
        deadline = time.monotonic() + _LINGER_SECONDS
        for rank in self._tickets:
            with contextlib.suppress(FerryError):
                post = self._post_of(rank)
                while post["left"] < self._calls and (left := deadline - time.monotonic()) > 0:
                    post = self._post_of(rank, left)


def _of_another_rank(error: Exception) -> Exception:
    error._of_another_rank = True  # type: ignore[attr-defined]
    return error
