"""Progress and tables."""

import sys
from collections.abc import Sequence
from typing import Self

_BAR_WIDTH = 24


class Progress:
    """A bar on standard error, shown only on a terminal and erased at the end."""

    def __init__(self, label: str, total: float) -> None:
        self._label = label
        self._total = total
        self._done = 0.0
        self._shown = ""

    def __enter__(self) -> Self:
        self.advance(0)
        return self

    def __exit__(self, *exception: object) -> None:
        self._show("")

    def advance(self, amount: float = 1) -> None:
        self.reach(self._done + amount)

    def reach(self, done: float) -> None:
        self._done = done
        share = min(self._done / self._total, 1) if self._total else 1
        bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
        self._show(f"{self._label} [{bar}] {share:4.0%}")

    def note(self, text: str) -> None:
        self._show("")
        print(text, file=sys.stderr)

    def _show(self, line: str) -> None:
        if line != self._shown and sys.stderr.isatty():
            self._shown = line
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """The first column is aligned left and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for first, *rest in rows:
        cells = [cell.rjust(width) for cell, width in zip(rest, widths[1:], strict=True)]
        print("  ".join([first.ljust(widths[0]), *cells]))
