"""Makes children by forking a process that has done their imports, which take most of their time.

Each is then the caller's own child, as if the caller had started it.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36

_turn = threading.Lock()


def prctl(option, value):
    ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


class Forked:
    """The part of `subprocess.Popen` that a `Child` uses."""

    def __init__(self, pid):
        self.pid, self._status = pid, None

    def send_signal(self, number):
        if self._status is None:
            os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def wait(self, timeout=None):
        # It polls, since the sandboxes of some GPU hosts have no pidfd_open.
        began = time.monotonic()
        while self._status is None:
            ended, status = os.waitpid(self.pid, 0 if timeout is None else os.WNOHANG)
            if ended:
                self._status = os.waitstatus_to_exitcode(status)
            elif time.monotonic() - began > timeout:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            else:
                time.sleep(0.002)
        return self._status


@functools.cache
def _template(modules, folder, startup):
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(theirs.fileno()), *modules],
            cwd=folder,
            env=dict(startup),
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    atexit.register(lambda: (ours.close(), process.kill(), process.wait()))
    return ours


def _read_at_startup(name):
    return name.startswith(("LD_", "PYTHON", "OMP_", "OPENBLAS_", "TEST_")) or name.endswith(
        ("SAN_OPTIONS", "_SANITIZED")
    )


def fork(modules, folder, environment, pipe, log):
    """A process that has imported `modules`, and runs `main(pipe)` of the first."""
    startup = tuple(item for item in environment.items() if _read_at_startup(item[0]))
    with _turn:
        template = _template(modules, folder, startup)
        # The template's child forks again and exits, which leaves its orphan to us.
        prctl(PR_SET_CHILD_SUBREAPER, 1)
        try:
            socket.send_fds(template, [pickle.dumps(environment)], [pipe, log])
            return Forked(int(template.recv(32)))
        finally:
            prctl(PR_SET_CHILD_SUBREAPER, 0)


def _serve(requests):
    """Returns only in a new child, with its pipe."""
    caller = os.getppid()
    while True:
        environment, descriptors, _, _ = socket.recv_fds(requests, 1 << 20, 2)
        if not environment:
            os._exit(0)
        pids, tell_pid = os.pipe()
        if (middle := os.fork()) == 0:
            if (child := os.fork()) == 0:
                break
            os.write(tell_pid, b"%d" % child)
            os._exit(0)
        os.waitpid(middle, 0)
        requests.send(os.read(pids, 32))
        for descriptor in (pids, tell_pid, *descriptors):
            os.close(descriptor)
    pipe, log = descriptors
    os.setsid()
    os.dup2(log, 2)
    for descriptor in (pids, tell_pid, log):
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(pickle.loads(environment))
    while os.getppid() not in (caller, 1):
        time.sleep(0.0005)
    return pipe


if __name__ == "__main__":
    program, *_ = map(importlib.import_module, sys.argv[2:])
    gc.freeze()
    with contextlib.closing(socket.socket(fileno=int(sys.argv[1]))) as requests:
        pipe = _serve(requests)
    program.main(pipe)
