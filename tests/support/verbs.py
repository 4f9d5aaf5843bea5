"""The RDMA devices of a run. `TEST_RDMA` says which they are, and makes the cases those of rdma.

A process can have only one libibverbs, so the double gets a run of its own.
"""

import contextlib
import fcntl
import os
import socket
import struct
import subprocess
from pathlib import Path

import pytest

from tests.support import doubles

# "double", "guest" for the soft-RoCE of scripts/rdma-vm, or "card" for this host's own devices.
KIND = os.environ.get("TEST_RDMA")


def needs(*kinds):
    return pytest.mark.skipif(KIND not in kinds, reason=f"needs TEST_RDMA={' or '.join(kinds)}")


def load_double():
    """For this process and all that it starts."""
    library = doubles.built("verbs.cpp", "libibverbs.so.1")
    doubles.loaded("verbs.cpp", library.name)
    folders = [str(library.parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(folders)


def link(number):
    """The devices at the two ends of a link that the tests may cut."""
    if KIND == "double":
        return f"double{number}", f"double{number}"
    return f"rxe{2 * number}", f"rxe{2 * number + 1}"


def _set_up(interface, up):
    """Starting `ip` takes an emulated machine longer than a transfer does."""
    set_flags = 0x8914
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", interface.encode(), up))


@contextlib.contextmanager
def cut(*numbers):
    """Takes links down. The tcp between the two ends goes another way."""
    with contextlib.ExitStack() as mend:
        for number in numbers:
            if KIND == "double":
                marker = Path(os.environ["DOUBLE_RDMA_FOLDER"], link(number)[0])
                marker.touch()
                mend.callback(marker.unlink)
            else:
                _set_up(f"wire{2 * number}", False)
                mend.callback(_set_up, f"wire{2 * number}", True)
        yield


@contextlib.contextmanager
def dropping(number):
    """The link stays up and lets tcp pass, but drops RoCE."""
    with contextlib.ExitStack() as mend:
        if KIND == "double":
            marker = Path(os.environ["DOUBLE_RDMA_FOLDER"], link(number)[0] + "-drops")
            marker.touch()
            mend.callback(marker.unlink)
        else:
            for wire in (f"wire{2 * number}", f"wire{2 * number + 1}"):
                subprocess.run(["tc", "qdisc", "add", "dev", wire, "clsact"], check=True)
                mend.callback(subprocess.run, ["tc", "qdisc", "del", "dev", wire, "clsact"])
                rule = "ingress protocol ip u32 match ip dport 4791 0xffff action drop"
                subprocess.run(["tc", "filter", "add", "dev", wire, *rule.split()], check=True)
        yield
