"""`nanguard report`: one HTML page about the runs in an output folder."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Write DIR/report.html: loss and gradient norm over each run, and its incidents by origin."
    )
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="the folder that was passed to --out or out="
    )


def execute(args: argparse.Namespace) -> int:
    from nanguard.reporting.atomic import replacing
    from nanguard.reporting.report.jobs import group_into_jobs
    from nanguard.reporting.report.page import render
    from nanguard.reporting.report.reading import Folder, ReportError

    path = args.folder / "report.html"
    try:
        folder = Folder(args.folder)
        page = render(args.folder.resolve().name, group_into_jobs(folder.recordings), folder.notes)
        with replacing(path) as file:
            file.write(page.encode())
    except ReportError as error:
        print(f"nanguard report: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"nanguard report: cannot make {path}: {error}", file=sys.stderr)
        return 2
    for note in folder.notes:
        print(f"nanguard report: {note}", file=sys.stderr)
    print(path)
    return 0
