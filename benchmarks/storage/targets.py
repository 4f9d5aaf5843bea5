"""A measured ratio beside the one that tensorferry aims for."""

from collections.abc import Iterable
from dataclasses import dataclass

from benchmarks.harness.tables import markdown_table


@dataclass(frozen=True)
class Target:
    measure: str
    value: float
    goal: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.value < self.goal if self.at_most else self.value >= self.goal


def as_table(targets: Iterable[Target]) -> str:
    rows = (
        [
            each.measure,
            f"{each.value:.2f}",
            f"{'<' if each.at_most else '>='} {each.goal:g}",
            "met" if each.met else "missed",
        ]
        for each in targets
    )
    return markdown_table(["", "value", "target", "result"], rows)
