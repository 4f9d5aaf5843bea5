"""Bugs to plant in the members, to show that a soak catches them."""

import itertools
import os

import tensorferry as ferry


def replace(kind, name, buggy):
    correct = getattr(kind, name)
    setattr(kind, name, lambda *args, **kwargs: buggy(correct, *args, **kwargs))


def lost_write(site):
    calls = itertools.count(1)
    replace(
        ferry.Remote,
        "write",
        lambda write, *args, **kwargs: write(*args, **kwargs) if next(calls) % 50 else None,
    )


def early_notification(site):
    def write(write, remote, source, offset, notify=None):
        if notify:
            remote.notify(notify)
            remote.read()
        write(remote, source, offset)

    replace(ferry.Remote, "write", write)


def late_close(site):
    """A region is closed only when the next one is."""
    earlier = []

    def close(close, region):
        while earlier:
            close(earlier.pop())
        earlier.append(region)

    replace(ferry.Region, "close", close)


def idle_cancel(site):
    replace(ferry.Transfer, "cancel", lambda cancel, transfer: not transfer.done())


def late_cancel(site):
    """A cancelled write goes on reading its source, as a socket with its pages would."""

    def cancel(cancel, transfer):
        return not transfer.done() if transfer._result is None else cancel(transfer)

    replace(ferry.Transfer, "cancel", cancel)


def leaked_descriptor(site):
    replace(ferry.Remote, "close", lambda close, remote: (os.dup(0), close(remote)))


PLANTS = {
    bug.__name__.replace("_", "-"): bug
    for bug in (
        lost_write,
        early_notification,
        late_close,
        idle_cancel,
        late_cancel,
        leaked_descriptor,
    )
}
