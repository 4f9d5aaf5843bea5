"""What is moved, and from where to where."""

from dataclasses import dataclass, replace

import numpy as np

from benchmarks.harness.pattern import Indices

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

BLOCK_BYTES = 16 * KIB
REGION_BYTES = 256 * MIB
LARGE_REGION_BYTES = 2 * GIB

_GUARD_BYTES = 4 * KIB


@dataclass(frozen=True)
class Workload:
    """`nbytes` from the start of the region, or in scattered blocks of `BLOCK_BYTES`."""

    name: str
    title: str
    nbytes: int
    scattered: bool = False
    write: bool = False
    reposted: bool = False  # One prepared request is posted again and again.

    def as_write(self) -> "Workload":
        return replace(self, name=f"{self.name}-write", title=f"{self.title} write", write=True)

    def extent(self, region_bytes: int) -> int:
        """How much of each buffer to prepare and check: enough to show an overrun."""
        return region_bytes if self.scattered else min(region_bytes, self.nbytes + _GUARD_BYTES)

    def block_numbers(self, region_bytes: int) -> tuple[Indices, Indices]:
        """The initiator's blocks and the owner's, the same for every contestant."""
        count, available = self.nbytes // BLOCK_BYTES, region_bytes // BLOCK_BYTES
        return _non_adjacent(count, available, seed=1), _non_adjacent(count, available, seed=2)

    def ranges(self, region_bytes: int) -> tuple[Indices, Indices, int]:
        """Offsets in the destination, offsets in the source, and the length at each."""
        if not self.scattered:
            start = np.zeros(1, np.int64)
            return start, start, self.nbytes
        local, remote = self.block_numbers(region_bytes)
        destination, source = (remote, local) if self.write else (local, remote)
        return destination * BLOCK_BYTES, source * BLOCK_BYTES, BLOCK_BYTES


def batch_of(blocks: int, name: str) -> Workload:
    return Workload(name, f"{blocks} blocks", blocks * BLOCK_BYTES, scattered=True)


def _non_adjacent(count: int, available: int, seed: int) -> Indices:
    """Random blocks in random order, with gaps, so that no library can merge two of them."""
    # RandomState's stream is fixed across NumPy versions, and peers have their own NumPy.
    random = np.random.RandomState(seed)
    packed = np.sort(random.choice(available - count + 1, count, replace=False))
    return random.permutation(packed + np.arange(count)).astype(np.int64)


SMALL = Workload("64B", "64 B", 64)
SMALL_REPOSTED = replace(SMALL, name="64B-reposted", reposted=True)
MEDIUM = Workload("1MiB", "1 MiB", MIB)
LARGE = Workload("256MiB", "256 MiB", REGION_BYTES)
BATCH = batch_of(4096, "blocks")

READS = (SMALL, MEDIUM, LARGE, BATCH)
READS_ALSO_WRITTEN = (LARGE, BATCH)
WRITES = tuple(read.as_write() for read in READS_ALSO_WRITTEN)

# These need the large region.
HUGE = Workload("2GiB", "2 GiB", LARGE_REGION_BYTES)
TENFOLD_BATCH = batch_of(10 * 4096, "tenfold-blocks")
