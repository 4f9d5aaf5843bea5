"""Real processes that host an engine, run functions on command and can be mistreated."""

import contextlib
import ctypes
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import cloudpickle

from tests.support import forker
from tests.support.data import assert_marked, pattern
from tests.support.site import Site
from tests.support.timing import PATIENCE

ROOT = Path(__file__).parents[2]
HOST = "tests.support.host"


def child_environment():
    """Ours, without the thread pools of numerical libraries, which would blur the counts."""
    return {**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


class Child:
    """A process with a `Site`.

    `launcher` is a command that executes a new interpreter. Without one the child is forked, and
    the modules in `imports` cost it no time.
    """

    address = None

    def __init__(self, launcher=(), imports=()):
        ours, theirs = socket.socketpair()
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        with theirs:
            pipe, log = theirs.fileno(), self._log.fileno()
            if launcher:
                self._process = subprocess.Popen(
                    [*launcher, sys.executable, "-m", HOST, str(pipe)],
                    cwd=ROOT,
                    env=child_environment(),
                    stdin=subprocess.DEVNULL,
                    stderr=log,
                    pass_fds=[pipe],
                    start_new_session=True,
                )
            else:
                modules = (HOST, "asyncio", "cloudpickle", "pytest", *imports)
                self._process = forker.fork(modules, ROOT, child_environment(), pipe, log)
        self._pipe = Connection(ours.detach())
        self.pid = self._process.pid
        self.busy = False
        self.ended = False

    def call(self, function, *args, **kwargs):
        """Run `function(site, *args, **kwargs)` there, and return or raise what it does."""
        __tracebackhide__ = True
        self.begin(function, *args, **kwargs)
        return self.result()

    def begin(self, function, *args, **kwargs):
        """Like `call`, without waiting: `result` does that."""
        self._pipe.send_bytes(cloudpickle.dumps((function, args, kwargs)))
        self.busy = True

    def result(self, limit=PATIENCE):
        __tracebackhide__ = True
        if not self._pipe.poll(limit):
            # The child's fault handler answers with the stack of every thread.
            self._process.send_signal(signal.SIGABRT)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            self.kill()
            raise AssertionError(f"the child hung for {limit} s\n{self.stderr()}")
        try:
            value, error = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            self.ended = True
            status = self._process.wait(PATIENCE)
            raise AssertionError(f"the child died with status {status}\n{self.stderr()}") from None
        self.busy = False
        if error is not None:
            raise error
        return value

    def stderr(self):
        self._log.seek(0)
        return self._log.read()

    # The engine and its region

    def start(self, case, **options):
        self.address = self.call(Site.start, case, **options)

    def serve(self, *args, **kwargs):
        return self.call(Site.serve, *args, **kwargs)

    def contents(self):
        return self.call(lambda site: site.load(site.served))

    def expect_pattern(self, seed=0):
        self.call(lambda site: site.expect(site.served, pattern(len(site.served), seed)))

    def expect_marked(self):
        self.call(lambda site: assert_marked(site.load(site.served)))

    def revoke(self):
        self.call(Site.revoke)

    def connect(self, ticket):
        self.call(Site.connect, ticket)

    def check_round_trip(self):
        self.call(lambda site: site.check_round_trip(site.remote))

    def keep_moving(self, *args, **kwargs):
        self.call(Site.keep_moving, *args, **kwargs)

    # Faults

    def kill(self):
        self.ended = True
        self._process.kill()
        self._process.wait()

    def exit(self, limit=PATIENCE):
        """Let the interpreter end as a script does, with nothing closed; return its status."""
        self._pipe.send_bytes(b"")
        self.ended = True
        return self._process.wait(limit)

    def freeze(self):
        """Returns once every thread has stopped."""
        self._process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def frozen(self):
        self.freeze()
        try:
            yield
        finally:
            self.thaw()

    @contextlib.contextmanager
    def holding_the_gil(self):
        def hold(site):
            libc = ctypes.PyDLL(None)  # Unlike CDLL, it keeps the GIL during a call.
            byte = ctypes.create_string_buffer(1)
            libc.write(site.pipe, byte, 1)
            libc.read(site.pipe, byte, 1)

        self.begin(hold)
        os.read(self._pipe.fileno(), 1)
        try:
            yield
        finally:
            os.write(self._pipe.fileno(), b".")
            self.result()

    def discard(self):
        """End the process and whatever it forked."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.kill()
        self._pipe.close()
        self._log.close()


class Nursery:
    """Hands out children, and reuses those that came to no harm."""

    def __init__(self):
        self._used = []

    def take(self, fresh=False):
        return self._used.pop() if self._used and not fresh else Child()

    def give_back(self, child, reusable):
        """Close the child's engine, which fails if the child has crashed or hangs."""
        try:
            if not child.ended and not child.busy:
                child.thaw()
                child.call(Site.stop)
        except BaseException:
            child.discard()
            raise
        log = child.stderr()
        sys.stderr.write(log)
        if reusable and not (child.ended or child.busy or log):
            self._used.append(child)
        else:
            child.discard()
        if "Sanitizer" in log or "runtime error:" in log:
            raise AssertionError(f"a sanitizer reported an error in a child:\n{log}")

    def close(self):
        for child in self._used:
            child.discard()
