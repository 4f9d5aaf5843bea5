"""A member's channels. Sends and receives are cancelled at random, and no message may be lost."""

import collections
import contextlib
import time

import numpy as np

import tensorferry as ferry
from tests.soak import model
from tests.support import MARK, MiB, assert_marked, assert_same

HEADER = model.MESSAGE.size
# Bytes this far apart show whether a receive has changed its buffer past the message.
PROBE_STEP = 1 << 15


class Sender:
    def __init__(self, member, dice, seats):
        self._member, self._dice, self._seats = member, dice, seats
        self._channel = None
        self.counts = collections.Counter()

    def step(self):
        try:
            if self._channel is None and not self._connect():
                return time.sleep(0.01)
            self._send_some()
            if self._dice.random() < 0.01:
                self.close()
        except ferry.PeerLostError as error:
            if not self._member.directory.is_dead(self._peer["name"]):
                raise AssertionError("an error that no fault explains") from error
            self.close()

    def close(self):
        if self._channel is not None:
            self._channel.abort()
        self._channel = None

    def _connect(self):
        self._peer = self._member.directory.entry(self._dice.choice(self._seats))
        if self._peer is not None:
            self._channel = self._member.engine.connect_blocking(self._peer["listener"])
            self._number = self._last_whole = 0
        return self._channel is not None

    def _send_some(self):
        dice, sends = self._dice, []
        for _ in range(dice.randint(1, 64)):
            longest = dice.choices([256, 1 << 17, model.LONGEST_MESSAGE], [96, 3.9, 0.1])[0]
            start, nbytes = dice.randrange(MiB), dice.randrange(longest)
            self._number += 1
            header = model.MESSAGE.pack(self._number, self._last_whole, start, nbytes)
            if dice.random() < 0.5:
                message = [header, self._member.mappable_pool[start : start + nbytes]]
            else:
                message = np.concatenate(
                    [np.frombuffer(header, np.uint8), model.cut(start, nbytes)]
                )
            send = self._channel.start_send(message)
            cancels = dice.random() < 0.1
            if cancels and nbytes > MiB:
                time.sleep(dice.uniform(0, 0.002))
            if cancels and send.cancel():
                self.counts["cancels"] += 1
                if isinstance(message, np.ndarray):
                    message[:] = MARK
            else:
                self._last_whole = self._number
                sends.append(send)
        for send in sends:
            send.wait()


class Inbox:
    """One accepted channel, with its pending receive."""

    def __init__(self, channel):
        self.channel, self.last = channel, 0
        self.buffer = np.empty(HEADER + model.LONGEST_MESSAGE, np.uint8)
        self.receive = None

    def take(self, cancel):
        """Says whether a message was there."""
        if self.receive is None:
            self.buffer[::PROBE_STEP] = MARK
            self.receive = self.channel.start_recv(self.buffer)
        if cancel and self.receive.cancel():
            self.receive = None
            self.buffer[: 1 << 17] = MARK
            time.sleep(0)
            assert_marked(self.buffer[: 1 << 17])
        if not (self.receive and self.receive.done()):
            return False
        size, self.receive = self.receive.wait(), None
        assert_marked(self.buffer[size + -size % PROBE_STEP :: PROBE_STEP])
        number, last_whole, start, nbytes = model.MESSAGE.unpack_from(self.buffer)
        assert_same(self.buffer[HEADER:size], model.cut(start, nbytes))
        assert last_whole <= self.last < number, "a message was lost, repeated or overtaken"
        self.last = number
        return True


class Receiver:
    def __init__(self, member, dice):
        self._dice, self._inboxes = dice, []
        self.listener = member.engine.listen_blocking(f"{member.host}:0")
        self.counts = collections.Counter()

    def step(self):
        with contextlib.suppress(ferry.TransferTimeoutError):
            self._inboxes.append(Inbox(self.listener.accept(timeout=0.002)))
        for inbox in list(self._inboxes):
            try:
                for _ in range(64):
                    if not inbox.take(cancel=self._dice.random() < 0.02):
                        break
                    self.counts["messages"] += 1
            except ferry.PeerLostError:  # Its sender closes at will.
                inbox.channel.abort()
                self._inboxes.remove(inbox)

    def close(self):
        self.listener.close()
        while self._inboxes:
            self._inboxes.pop().channel.abort()
