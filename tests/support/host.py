"""The program that a `Child` runs: it calls the functions that it is sent, on its `Site`."""

import faulthandler
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection

from tests.support.forker import PR_SET_PDEATHSIG, prctl
from tests.support.site import Site

# A global, so that whatever a test leaves open is still open when the interpreter exits.
site = Site()


def answer(request):
    try:
        function, args, kwargs = pickle.loads(request)
        return pickle.dumps((function(site, *args, **kwargs), None))
    except SystemExit:
        raise
    except BaseException as error:
        trace = "In the child process:\n" + traceback.format_exc()
        # Only ordinary exceptions may be raised in the test's process.
        failure = error if isinstance(error, Exception) else AssertionError(repr(error))
        failure.add_note(trace)
        return pickle.dumps((None, failure))


def main(descriptor):
    Site.pipe = descriptor
    # A frozen child would not notice that its pipe has closed.
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    faulthandler.enable()
    with Connection(descriptor) as pipe:
        while request := pipe.recv_bytes():
            pipe.send_bytes(answer(request))


if __name__ == "__main__":
    main(int(sys.argv[1]))
