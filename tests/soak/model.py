"""What every byte of a soak must be, and the directory from which members learn of each other."""

import json
import os
import struct

from tests.support import KiB, MiB, pattern

# All data is cut from this, so making it costs nothing.
POOL = pattern(7 * MiB)
# A region is a body that its one client reads and writes at will, and then a journal. Each slot of
# the journal is written once, with a notification, and its owner checks it.
SLOTS, SLOT_BYTES = 64, 2 * KiB
JOURNAL_BYTES = SLOTS * SLOT_BYTES
# What is stored in memory after a cancel or a close, and must reach no peer. The pool never has it.
PRIVATE = 0xDD
# A message starts with its number, the number of the last one known to have been sent whole, and
# where the rest of it lies in the pool.
MESSAGE = struct.Struct("<4Q")
LONGEST_MESSAGE = 5 * MiB


def cut(start, nbytes):
    return POOL[start : start + nbytes]


def slot_contents(slot):
    return cut(3 + 1001 * slot, SLOT_BYTES)


def tensors_of(version):
    sizes = {"small": 100, "large": 300 * KiB}
    return {name: cut(version * 7919 % MiB + size, size) for name, size in sizes.items()}


def assert_private(array):
    assert (array == PRIVATE).all(), "bytes differ in memory that was no longer served"


class Directory:
    """Files that say who holds each seat, what it serves, and who has been killed."""

    def __init__(self, folder):
        self._folder = folder

    def publish(self, seat, entry):
        draft = self._folder / f"{entry['name']}.draft"
        draft.write_text(json.dumps(entry))
        os.replace(draft, self._folder / f"{seat}.json")

    def entry(self, seat):
        """None unless a living member has published one."""
        try:
            entry = json.loads((self._folder / f"{seat}.json").read_text())
        except FileNotFoundError:
            return None
        return None if self.is_dead(entry["name"]) else entry

    def announce_death(self, name):
        (self._folder / f"{name}.dead").touch()

    def is_dead(self, name):
        return (self._folder / f"{name}.dead").exists()
