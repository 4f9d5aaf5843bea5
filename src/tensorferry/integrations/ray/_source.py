"""Where a snapshot is, and the ways to it. The node workers import this, so it needs no torch."""

from dataclasses import dataclass

from tensorferry._engine.ticket import Ticket
from tensorferry.integrations.ray._slabs import SlabName


@dataclass(frozen=True, slots=True)
class Source:
    node: str
    host: str
    ticket: Ticket
    slab: SlabName | None  # None on a device.
    mappable: bool  # Whether the producer's transports let consumers map the slab.
