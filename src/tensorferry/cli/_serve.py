"""Hold a safetensors checkpoint in memory, print its ticket, and serve it until stopped."""

import argparse
import math
import signal
import sys

import tensorferry as ferry
from tensorferry._storage.paths import printable
from tensorferry._storage.serving import ServedCheckpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="a file, a sharded index or a model's folder, or its s3:// URL",
    )
    parser.add_argument(
        "--address",
        default="127.0.0.1:0",
        metavar="HOST:PORT",
        help="where to listen; 0.0.0.0:0 lets other hosts in (default: %(default)s)",
    )
    parser.add_argument(
        "--advertise",
        action="append",
        metavar="HOST[:PORT]",
        help="the address for the ticket, where other hosts know this one by another; "
        "give it once for each link",
    )


def run(arguments: argparse.Namespace) -> int:
    with ferry.Engine(arguments.address, advertise=arguments.advertise) as engine:
        served = ServedCheckpoint(engine, arguments.checkpoint)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            # Alone on standard output, so that a script can take it.
            print(served.ticket, flush=True)
            print(
                f"Serving {served.count} tensors ({served.nbytes / 1e6:.1f} MB) "
                f"at {engine.address} until Ctrl-C. To copy them: tensorferry pull -o PATH",
                file=sys.stderr,
            )
            if served.others:
                print(f"With them: {printable(', '.join(served.others))}", file=sys.stderr)
            while True:
                engine.notifications(timeout=math.inf)
        except KeyboardInterrupt:
            return 0
