"""The incident log: one line of strict JSON for each incident, and one file for each rank."""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import sys
from io import FileIO
from pathlib import Path
from typing import Any

from nanguard.core.incident import Incident, to_record

_LOG_NAME = re.compile(r"incidents(?:\.rank(\d+))?\.jsonl")


def log_path(folder: Path, rank: int) -> Path:
    return folder / (f"incidents.rank{rank}.jsonl" if rank else "incidents.jsonl")


def rank_of_log(path: Path) -> int | None:
    """The rank that writes this file, or None if it is not named like a log."""
    match = _LOG_NAME.fullmatch(path.name)
    return int(match[1] or 0) if match else None


def append_incident(folder: Path, rank: int, incident: Incident) -> None:
    """Add a whole line to the log of `rank`, or raise OSError and leave the log as it was."""
    line = json.dumps(_plain(to_record(incident)), allow_nan=False).encode() + b"\n"
    folder.mkdir(parents=True, exist_ok=True)
    with log_path(folder, rank).open("a+b", buffering=0) as log:
        _lock(log)
        size = log.seek(0, os.SEEK_END)
        if size and _last_byte(log) != b"\n":  # A kill cut the line before this one.
            line = b"\n" + line
        try:
            while line:
                line = line[log.write(line) :]
        except OSError:
            with contextlib.suppress(OSError):
                log.truncate(size)
            raise


def _lock(log: FileIO) -> None:
    """Hold the file until it is closed. Without locks, appending in one write has to do."""
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):  # Some cluster file systems have none.
            fcntl.flock(log, fcntl.LOCK_EX)


def _last_byte(log: FileIO) -> bytes:
    log.seek(-1, os.SEEK_END)
    return log.read(1)


def _plain(value: Any) -> Any:
    """`value` in the types of strict JSON, where a non-finite number is null."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    return _plain(value.tolist()) if hasattr(value, "tolist") else str(value)
