"""Where a snapshot is, and the ways to it. The node workers import this, so it needs no torch."""

from dataclasses import dataclass

from tensorferry._engine.ticket import Ticket
from tensorferry.integrations.ray._slabs import SlabName


@dataclass(frozen=True, slots=True)
class Source:
    node: str
    host: str
    ticket: Ticket
    slab: SlabName | None
    why_not_shared: str | None  # The producer's reason why no consumer may map it.
