"""`nanguard scan`: which checkpoints hold NaN or Inf, and which is the last clean one."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Look for NaN and Inf in saved checkpoints, and name the last clean one. Formats are told "
        "from content: safetensors, PyTorch (also distributed), pickles of arrays, NumPy, Keras, "
        "TensorFlow, Flax, Orbax and DyNet. No code in a file is run."
    )
    parser.epilog = "Exit status: 0 all clean, 1 NaN or Inf found, 2 something could not be read."
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a checkpoint, or a folder of them"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")


def execute(args: argparse.Namespace) -> int:
    from nanguard.checkpoints import output
    from nanguard.checkpoints.discovery import Discovery
    from nanguard.checkpoints.progress import Progress
    from nanguard.checkpoints.saves import group
    from nanguard.checkpoints.verdicts import examine

    found = Discovery(args.paths)
    progress = Progress(len(found.checkpoints), sys.stderr)
    verdicts = []
    for checkpoint in found.checkpoints:
        with progress.on(checkpoint.path):
            verdicts.append(examine(checkpoint, progress.update))
        if not args.json:
            output.show(output.describe(verdicts[-1]))
    saves = group(found.checkpoints, verdicts)
    if args.json:
        output.show(output.as_json(verdicts, saves, found.passed_over).splitlines())
    elif len(verdicts) > 1 or any(path.is_dir() for path in args.paths):
        output.show(output.summarise(verdicts, saves, found.passed_over))
    if any(verdict.problems for verdict in verdicts):
        return 2
    return 1 if any(verdict.bad for verdict in verdicts) else 0
