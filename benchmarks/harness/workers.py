"""An object that lives in another process, possibly under another interpreter."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

REPOSITORY = Path(__file__).resolve().parents[2]

_REPLY_TIMEOUT_SECONDS = 120.0
_LOG_LINES_IN_ERRORS = 10


class WorkerError(Exception):
    """A worker could not start, raised, exited or stopped answering."""


class Worker:
    """Builds `factory` ("module:name") in a new process and calls its methods.

    Arguments and results are pickled. The worker's output is shown only when it fails, because
    some libraries log every step. A `launcher` is a command that executes the interpreter.
    """

    def __init__(
        self,
        python: str,
        factory: str,
        *arguments: object,
        environment: Mapping[str, str] | None = None,
        launcher: Sequence[str] = (),
    ) -> None:
        self._factory = factory
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by close)
        self._connection, theirs = Pipe()
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [*launcher, python, "-m", "benchmarks.harness.serve", str(theirs.fileno())],
                    cwd=REPOSITORY,
                    env=environment,
                    pass_fds=[theirs.fileno()],
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                )
            except OSError as error:
                self._connection.close()
                self._log.close()
                raise WorkerError(f"cannot run {python}: {error.strerror}") from error
        try:
            self.call(factory, *arguments)
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    def call(self, method: str, *arguments: object) -> Any:
        self.submit(method, *arguments)
        return self.result()

    def submit(self, method: str, *arguments: object) -> None:
        """Starts a call. `result` must follow before the next one."""
        try:
            self._connection.send((method, arguments))
        except OSError:
            raise self._failure("exited") from None

    def result(self) -> Any:
        if not self._connection.poll(_REPLY_TIMEOUT_SECONDS):
            raise self._failure(f"gave no answer in {_REPLY_TIMEOUT_SECONDS:.0f} s")
        try:
            succeeded, value = self._connection.recv()
        except (EOFError, OSError):
            raise self._failure(f"exited with status {self._process.wait()}") from None
        if not succeeded:
            raise self._failure(f"raised {value}")
        return value

    def pause(self) -> None:
        """Stops every thread, so that one that polls takes no core from another contestant."""
        self._process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        # Killed, not asked: a worker may be paused, and some libraries hang or crash at exit.
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._log.close()

    def _failure(self, what: str) -> WorkerError:
        log = self._log.fileno()
        output = os.pread(log, os.fstat(log).st_size, 0).decode(errors="replace")
        last_lines = output.splitlines()[-_LOG_LINES_IN_ERRORS:]
        return WorkerError("\n".join([f"{self._factory} {what}", *last_lines]))
