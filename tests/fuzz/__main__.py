"""Fuzzes each target with libFuzzer, guided by the coverage of our Python and our C++."""

import argparse
import contextlib
import io
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

# It would name every module.
with contextlib.redirect_stderr(io.StringIO()), atheris.instrument_imports(include=["tensorferry"]):
    from tests.fuzz.mutate import mutate
    from tests.fuzz.targets import TARGETS
    from tests.support import verbs

WORK = Path("build/fuzz")


def fuzz(name, seconds):
    """Never returns: libFuzzer ends the process."""
    corpus, scratch = WORK / "corpus" / name, WORK / "scratch"
    for folder in (corpus, scratch):
        folder.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=scratch)).absolute()
    os.environ["XDG_CONFIG_HOME"] = str(folder)  # The user's key file stays out of it.
    if verbs.KIND == "double":
        verbs.load_double()
    target = TARGETS[name](folder)
    for number, seed in enumerate(target.seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def mutator(data, max_size, seed):
        if seed % 2:
            return atheris.Mutate(data, max_size)
        return mutate(data, random.Random(seed), target.textual)[:max_size]

    options = {
        "max_total_time": seconds,
        "max_len": 16384,
        "timeout": 20,
        "artifact_prefix": f"{WORK}/{name}-",
        "print_final_stats": 1,
        "verbosity": 0,
        "detect_leaks": 0,
        "rss_limit_mb": 3000,
    }
    flags = [f"-{option}={value}" for option, value in options.items()]
    atheris.Setup([name, str(corpus), *flags], target.accepts, custom_mutator=mutator)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(prog="make fuzz ARGS=", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"any of {', '.join(TARGETS)} (default: all)")
    parser.add_argument("--seconds", type=int, default=60, help="for each (default: %(default)s)")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"there is no target {', '.join(sorted(unknown))}")
    if len(arguments.targets) == 1:
        fuzz(arguments.targets[0], arguments.seconds)
    failed = []
    for name in arguments.targets or TARGETS:
        print(f"== {name}", flush=True)
        command = [sys.executable, "-m", "tests.fuzz", name, f"--seconds={arguments.seconds}"]
        if subprocess.run(command).returncode != 0:
            failed.append(name)
    if failed:
        sys.exit(f"findings in {', '.join(failed)}: their inputs are in {WORK}/")


if __name__ == "__main__":
    main()
