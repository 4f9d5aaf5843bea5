"""The program that mpiexec starts. It prints the seconds for each size as JSON."""

import json
import sys
from collections.abc import Callable

from mpi4py import MPI

from benchmarks.collectives.ranks import Floats, Rank


class MpiRank(Rank):
    def allreduce_of(self, array: Floats) -> Callable[[], object]:
        return lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, array)


if __name__ == "__main__":
    duration, *sizes = sys.argv[1:]
    rank = MpiRank(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size)
    seconds = [rank.time(int(nbytes), float(duration)) for nbytes in sizes]
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps(seconds))
