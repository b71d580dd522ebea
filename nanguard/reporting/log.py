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

_SEARCHED = 4 << 20  # bytes at the end, for a line that is to be replaced
_LOG_NAME = re.compile(r"incidents(?:\.rank(\d+))?\.jsonl")


def log_path(folder: Path, rank: int) -> Path:
    return folder / (f"incidents.rank{rank}.jsonl" if rank else "incidents.jsonl")


def rank_of_log(path: Path) -> int | None:
    """The rank that writes this file, or None if it is not named like a log."""
    match = _LOG_NAME.fullmatch(path.name)
    return int(match[1] or 0) if match else None


def append_incident(
    folder: Path, rank: int, incident: Incident, replacing: Incident | None = None
) -> int:
    """Add a whole line to the log of `rank`, or raise OSError and leave the log as it was.

    `replacing` is an earlier account of the same incident. Returns the length of the line.
    """
    line = _encode(incident)
    folder.mkdir(parents=True, exist_ok=True)
    with log_path(folder, rank).open("a+b", buffering=0) as log:
        _lock(log)
        size = log.seek(0, os.SEEK_END)
        log.seek(max(size - (_SEARCHED if replacing else 1), 0))
        tail = log.read(size - log.tell())
        found = tail.rfind(_encode(replacing)) if replacing else -1
        removed = tail[found:] if found >= 0 else b""
        later = removed.partition(b"\n")[2]  # what other processes have added since
        if not removed and tail[-1:] not in (b"", b"\n"):  # A kill cut the line before this one.
            line = b"\n" + line
        start = size - len(removed)
        try:
            if removed:
                log.truncate(start)
            _write(log, line + later)
        except OSError:
            with contextlib.suppress(OSError):
                log.truncate(start)
                _write(log, removed)
            raise
    return len(line)


def _encode(incident: Incident) -> bytes:
    return json.dumps(_plain(to_record(incident)), allow_nan=False).encode() + b"\n"


def _write(log: FileIO, data: bytes) -> None:
    while data:
        data = data[log.write(data) :]


def _lock(log: FileIO) -> None:
    """Hold the file until it is closed. Without locks, appending in one write has to do."""
    if sys.platform != "win32":
        import fcntl

        with contextlib.suppress(OSError):  # Some cluster file systems have none.
            fcntl.flock(log, fcntl.LOCK_EX)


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
