"""`nanguard demo`: a small real training run that hits a NaN and survives it."""

from __future__ import annotations

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="write the incident log and history here")


def execute(args: argparse.Namespace) -> int:
    from nanguard.cli.demo_train import main

    return 0 if main(args.out) else 1
