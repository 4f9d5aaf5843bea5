"""What a test does to its own process."""

import os
import signal
import threading
import traceback


def interrupted(action):
    """Whether Ctrl-C, pressed a moment after `action` begins, ends it."""
    timer = threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT))
    try:
        timer.start()
        action()
    except KeyboardInterrupt:
        return True
    finally:
        timer.cancel()
    return False


def in_fork(work):
    """Run `work` in a forked process and return its exit status."""
    pid = os.fork()
    if pid == 0:
        try:
            signal.alarm(30)
            work()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
