"""Reads the command line, and runs one command."""

import argparse
import sys
from collections.abc import Sequence

from .. import _core
from . import check, info
from .bench import command as bench
from .errors import CommandError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m maskwise")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the version, the CPU and the frameworks found")
    commands.add_parser("check", help="compare every kernel with float64 math")
    bench.add_arguments(commands.add_parser("bench", help="time attention beside PyTorch's"))
    arguments = parser.parse_args(argv)
    try:
        _refuse_unknown_instruction_set()
        if arguments.command == "info":
            info.run()
        elif arguments.command == "check":
            check.run()
        else:
            bench.run(arguments)
    except CommandError as error:
        print(f"maskwise: {error}", file=sys.stderr)
        return 1
    return 0


def _refuse_unknown_instruction_set() -> None:
    try:
        _core.instruction_set()
    except ValueError as error:
        raise CommandError(error) from error
