"""The `nanguard` command: picks the subcommand, and loads only that one."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

_COMMANDS = {
    "run": "run a training script or command, unmodified, under a guard",
    "scan": "look for NaN and Inf in checkpoints",
    "report": "write an HTML page about a run",
    "doctor": "test the scan on each device, and list what would be patched",
    "demo": "watch a small NumPy training run survive a NaN",
}


class _Version(argparse.Action):
    """Looks the version up only when it is asked for, since that is slow."""

    def __call__(self, parser: argparse.ArgumentParser, *args: object, **kwargs: object) -> None:
        print("nanguard", importlib.import_module("nanguard.cli.doctor").own_version())
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="nanguard",
        description="Keep NaN and Inf from ruining a training run, and say where they came from.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        # An abbreviation that works today would be a promise that the next flag breaks.
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        if arguments[:1] == [name]:
            module = importlib.import_module(f"nanguard.cli.{name}")
            module.configure(command)
            command.set_defaults(execute=module.execute, parser=command)
    args = parser.parse_args(arguments, argparse.Namespace(arguments=arguments))
    return int(args.execute(args))
