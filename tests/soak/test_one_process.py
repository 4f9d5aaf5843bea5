"""The soak's members in one process, where ThreadSanitizer sees both ends of every transfer."""

import contextlib
import itertools
import time

import tensorferry as ferry
from tests.soak.member import Member
from tests.soak.model import Directory
from tests.support import SANITIZED, verbs

TRANSPORTS = [None, None, ["ring", "tcp"], ["tcp"]]
WANTED = {"reads by ring", "reads by tcp"}
if verbs.KIND:
    TRANSPORTS, WANTED = [["rdma"]] * 3, {"reads by rdma"}
SECONDS = 10 if SANITIZED else 1


def test_engines_that_come_and_go_match_the_model(tmp_path):
    directory, serial = Directory(tmp_path), itertools.count()

    def join(seat):
        engine = ferry.Engine(transports=TRANSPORTS[seat])
        return Member(engine, directory, seat, f"member-{next(serial)}", seed=0)

    def leave(member):
        directory.announce_death(member.name)
        member.engine.abort()
        member.abandon()

    members = [join(seat) for seat in range(len(TRANSPORTS))]
    deadline, reads = time.monotonic() + SECONDS, set()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(lambda: [leave(member) for member in members])
        for seat in itertools.cycle(range(len(members))):
            for member in members:
                reads |= {name for name in member.check(rounds=3) if name.startswith("reads")}
            if time.monotonic() > deadline and reads >= WANTED:
                break
            leave(members[seat])
            members[seat] = join(seat)
