"""Print this user's key, for hosts that do not share the home folder."""

import argparse
import sys

from tensorferry._engine import key_file
from tensorferry._engine.settings import choose_key


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    sys.stdout.buffer.write((choose_key(None) or key_file.read_or_make()) + b"\n")
    return 0
