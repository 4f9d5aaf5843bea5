"""One version of a share, as something to read ranges from."""

import contextlib
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np

from tensorferry import _native
from tensorferry._engine import description
from tensorferry._engine.engine import CoreEngine
from tensorferry._engine.remote import Remote
from tensorferry._engine.transports import TRANSPORTS
from tensorferry._errors import FerryError, InvalidArgumentError, PeerLostError
from tensorferry._plan.destination import copying
from tensorferry._plan.manifest import Manifest
from tensorferry._plan.moves import Read, read_from
from tensorferry._plan.plan import Carry, Plan
from tensorferry._weights.catalog import Version, digest_of
from tensorferry._weights.waiting import Waiter

_KEPT_MANIFESTS = 4
_GIVE_BACK_SECONDS = 30.0


class Identity(NamedTuple):
    """Tells a version from one with the same number that a restarted trainer has published."""

    share: str
    number: int


class Manifests:
    """The manifests that an engine has read. Equal ones are one object, by which plans are kept."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._known: weakref.WeakValueDictionary[str, Manifest] = weakref.WeakValueDictionary()
        self._recent: list[Manifest] = []

    def of(self, version: Version, engine: CoreEngine, timeout: float) -> Manifest:
        if manifest := self._known.get(version.digest):
            return manifest
        with Remote(engine, version.manifest, timeout) as remote:
            encoded = remote._native.description
        with description.decoding(encoded, remote.peer) as fields:
            if digest_of(encoded) != version.digest:
                raise ValueError("the manifest does not have its digest")
            manifest = Manifest.from_json(fields)
        with self._lock:
            self._recent = [manifest, *self._recent][:_KEPT_MANIFESTS]
            return self._known.setdefault(version.digest, manifest)


class Source:
    """It opens a rank's bytes when they are first needed."""

    def __init__(
        self,
        engine: CoreEngine,
        identity: Identity,
        version: Version,
        manifests: Manifests,
        timeout: float,
        waiter: Waiter,
    ) -> None:
        self.identity = identity
        self.manifest = manifests.of(version, engine, timeout)
        self.waiter = waiter
        self.transport = ""
        self.nbytes = 0  # How much has been read.
        self._engine = engine
        self._version = version
        self._timeout = timeout
        self._remotes: dict[int, Remote] = {}
        try:
            if len(version.ranks) != len(self.manifest.sizes):
                raise ValueError("the ranks do not fit the manifest")
            self.values = self.manifest.checked_values(version.values)
        except description.MALFORMED as error:
            peer = version.manifest.address
            raise PeerLostError(f"{peer} sent a version that makes no sense: {error}") from None

    def read(self, reads: list[Read]) -> None:
        read_from(self._remote, reads, self.waiter.ends_within, timeout=self._timeout)
        self.nbytes += sum(int(runs[:, 1].sum()) for _, _, runs in reads)

    def lease(self, ranks: list[int]) -> "Lease | None":
        """None unless this process can map the snapshots of all of these ranks."""
        mappings = {}
        for rank in ranks:
            if not self._version.leasable[rank]:
                return None
            mappings[rank] = _native.mapping_of(self._remote(rank)._native)
            if mappings[rank] is None:
                return None
        lease = Lease(self, mappings)
        for remote in map(self._remote, ranks):
            request = _native.lease(remote._native, True, self._timeout)
            self.waiter.ends_within(request)
            request.wait(None)
            lease.taken.append(remote._native)
        return lease

    def is_local(self, rank: int) -> bool:
        return TRANSPORTS[self._remote(rank).transport].kind in ("copy", "host")

    def count(self, plan: Plan) -> None:
        """Count what a plan copies from leased memory as read."""
        for rank, nbytes in plan.bytes_by_rank.items():
            _native.count_read(self._remotes[rank]._native, nbytes)

    def _remote(self, rank: int) -> Remote:
        if rank not in self._remotes:
            self.waiter.check()
            remote = Remote(self._engine, self._version.ranks[rank], self._timeout)
            if remote.nbytes != self.manifest.sizes[rank]:
                raise PeerLostError(f"the manifest of {remote.peer} does not fit its tensors")
            self._remotes[rank], self.transport = remote, remote.transport
        return self._remotes[rank]


class Lease:
    """Mapped snapshots, which keep their bytes while this lives, even if their owner dies."""

    def __init__(self, source: Source, mappings: dict[int, Any]) -> None:
        self.taken: list[_native.Remote] = []
        self._source = source
        self._mappings = mappings
        weakref.finalize(self, _give_back, self.taken).atexit = False

    def carry_for(self, plan: Plan) -> Carry:
        if not plan.bytes_by_rank.keys() <= self._mappings.keys():
            raise changed_since_prefetch()
        self._source.count(plan)
        nothing, ranks = np.empty(0, np.uint8), range(len(self._source.manifest.sizes))
        return copying([self._mappings.get(rank, nothing) for rank in ranks])


def _give_back(remotes: list[_native.Remote]) -> None:
    for remote in remotes:
        # A lease that is not given back only keeps the owner from using that memory again.
        with contextlib.suppress(FerryError):
            _native.lease(remote, False, _GIVE_BACK_SECONDS)


def changed_since_prefetch() -> Exception:
    return InvalidArgumentError("`into` now needs other bytes than were prefetched: prefetch again")
