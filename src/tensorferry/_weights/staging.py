"""Bringing a whole version within reach before any byte of ``into`` changes."""

from typing import Any, NamedTuple, Protocol

from tensorferry._buffers.spec import Bytes, private_bytes
from tensorferry._plan.manifest import Manifest
from tensorferry._plan.moves import Needs
from tensorferry._plan.plan import Carry, Plan
from tensorferry._plan.trees import hold
from tensorferry._weights.source import Identity, Source, changed_since_prefetch


class Payload(Protocol):
    """A version's bytes, from which a copy depends on no other process."""

    def carry_for(self, plan: Plan) -> Carry: ...


class Arrival(NamedTuple):
    identity: Identity
    manifest: Manifest
    values: list[Any]
    payload: Payload

    @classmethod
    def of(cls, source: Source, payload: Payload) -> "Arrival":
        return cls(source.identity, source.manifest, source.values, payload)


class StagingBuffer:
    def __init__(self, needs: Needs, memory: Bytes) -> None:
        self.needs = needs
        self.memory = memory

    def carry_for(self, plan: Plan) -> Carry:
        needs, src = plan.needs, hold([self.memory])
        if needs is not self.needs and needs.digest != self.needs.digest:
            raise changed_since_prefetch()
        return lambda moves, dst, copied: moves.copy(dst, src, needs.staged[moves], copied)

    def read_from(self, source: Source) -> None:
        needs = self.needs
        source.read([(rank, self.memory, runs) for rank, runs in needs.by_rank(needs.runs)])


def lease_for(source: Source, plan: Plan) -> Payload | None:
    if lease := source.lease(list(plan.bytes_by_rank)):
        source.nbytes += sum(plan.bytes_by_rank.values())
    return lease


def stage(source: Source, plan: Plan) -> Payload:
    if lease := lease_for(source, plan):
        return lease
    buffer = StagingBuffer(plan.needs, private_bytes(plan.needs.nbytes))
    buffer.read_from(source)
    return buffer
