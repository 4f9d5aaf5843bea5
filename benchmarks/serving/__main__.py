"""Times reads of 16 KiB pages with the same client code on NIXL, Mooncake and their drop-ins.

The exit status is 1 if a contestant is missing, fails or reads wrong bytes. A missed target does
not change it.
"""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Sequence

from benchmarks.engine.contestants import CONTESTANTS
from benchmarks.harness import machine, peers
from benchmarks.harness.tables import figure, markdown_table
from benchmarks.harness.timing import alternate
from benchmarks.harness.workers import Worker, WorkerError
from benchmarks.serving.sides import PAGES

COUNTS = (1, PAGES)
# How many times as fast as the original, for each count of pages.
TARGETS = {"nixl": (1.5, 2.0), "mooncake": (2.0, 5.0)}

_SETTINGS = {each.name: each.settings for each in CONTESTANTS}
_OURS = {"local": {}, "tcp": {"TENSORFERRY_TRANSPORTS": "tcp"}}


def _time(library: str, path: str, drop_in: bool, options: argparse.Namespace) -> list[float]:
    """The two processes live only for their turn, since some of the originals' threads poll."""
    # Mooncake has only tcp for host memory.
    settings = _SETTINGS.get(f"{library}-{path}") or _SETTINGS[f"{library}-tcp"]
    python = sys.executable if drop_in else options.peer_python
    if drop_in:
        settings = {"TENSORFERRY_SECURITY": "authenticate", "TENSORFERRY_HOST": "127.0.0.1"}
        settings |= _OURS[path]
    factory = f"benchmarks.serving.sides:{library.title()}Side"
    with contextlib.ExitStack() as cleanup:
        owner, reader = (
            cleanup.enter_context(
                contextlib.closing(
                    Worker(
                        python,
                        factory,
                        name,
                        drop_in,
                        environment=peers.environment_with(settings),
                    )
                )
            )
            for name in ("owner", "reader")
        )
        reader.call("connect", *owner.call("expose"))
        return [reader.call("time", count, options.duration) for count in COUNTS]


def report(seconds: dict[tuple[str, str, bool], list[float]]) -> str:
    rows = []
    for (library, path, drop_in), ours in seconds.items():
        columns = zip(COUNTS, seconds[library, path, False], ours, TARGETS[library], strict=True)
        for count, original, own, goal in columns if drop_in else ():
            figures = map(figure, (original * 1e6, own * 1e6, original / own))
            verdict = "met" if original / own >= goal else "MISSED"
            rows.append([library, path, str(count), *figures, f"{goal:g}", verdict])
    titles = ["", "path", "pages", "original, µs", "drop-in, µs", "times as fast", "target", ""]
    return f"{machine.describe()}\n\n{markdown_table(titles, rows)}"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("-l", "--libraries", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("-p", "--paths", nargs="+", choices=_OURS, default=list(_OURS))
    parser.add_argument("-r", "--rounds", type=int, default=3)
    parser.add_argument("--duration", type=float, default=0.3, help="seconds a size, in each turn")
    peers.add_options(parser)
    options = parser.parse_args(arguments)
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    peers.check_ready(parser, options)
    samples: dict[tuple[str, str, bool], list[list[float]]] = {
        (library, path, drop_in): []
        for library in options.libraries
        for path in options.paths
        for drop_in in (False, True)
    }
    try:
        for contestant in alternate(list(samples), options.rounds):
            samples[contestant].append(_time(*contestant, options))
    except WorkerError as error:
        print(error, file=sys.stderr)
        return 1
    medians = {
        contestant: [statistics.median(column) for column in zip(*rounds, strict=True)]
        for contestant, rounds in samples.items()
    }
    print(report(medians))
    return 0


if __name__ == "__main__":
    sys.exit(main())
