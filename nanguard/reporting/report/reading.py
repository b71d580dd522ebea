"""Reads the logs and histories in an output folder, as a kill or an editor may have left them."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nanguard.core.incident import LOG_VERSION, Incident, TensorCounts, from_record
from nanguard.reporting.history import HISTORY_VERSION, SERIES
from nanguard.reporting.log import rank_of_log
from nanguard.reporting.text import open_text

_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_DIAGNOSIS_TYPES: dict[str, Any] = {
    "line": int,
    "batch_size": int,
    "rows": lambda rows: [int(row) for row in rows],
}


class ReportError(Exception):
    """No honest report can be made. The message names the file and the cause."""


class Curve(NamedTuple):
    """One figure over buckets of steps. NaN stands for no value."""

    first: np.ndarray
    last: np.ndarray
    low: np.ndarray
    mean: np.ndarray
    high: np.ndarray


@dataclass
class Recording:
    """All that one guard in one process stored."""

    run: str
    rank: int
    framework: str = ""
    incidents: list[Incident] = field(default_factory=list)
    curves: dict[str, Curve] = field(default_factory=dict)
    recent: dict[str, Curve] = field(default_factory=dict)


class Folder:
    """An output folder's `recordings`, and `notes` on what had to be left out."""

    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            cause = "not a folder" if path.exists() else "no such folder"
            raise ReportError(f"{path}: {cause}; give the one that was passed to --out or out=")
        self.notes: list[str] = []
        self._recordings: dict[tuple[str, int], Recording] = {}
        logs = {file: rank for file in path.iterdir() if (rank := rank_of_log(file)) is not None}
        histories = sorted(path.glob("history/*.json"))
        if not logs and not histories:
            raise ReportError(
                f"{path}: no incident log or history here; `nanguard run --out DIR` and "
                "`Guard(out=DIR)` write them"
            )
        for file, rank in sorted(logs.items()):
            self._read_log(file, rank)
        for file in histories:
            self._read_history(file)
        self.recordings = list(self._recordings.values())
        if self.notes and not self.recordings:
            raise ReportError(f"{path}: nothing can be read. {self.notes[0]}")

    def _recording(self, run: str, rank: int, framework: str) -> Recording:
        return self._recordings.setdefault((run, rank), Recording(run, rank, framework))

    def _read_log(self, file: Path, rank: int) -> None:
        damaged = []
        with open_text(file) as lines:
            for number, line in enumerate(lines, 1):
                if line.isspace():
                    continue
                try:
                    # Logs that were joined may each bring a byte order mark.
                    record = json.loads(line.lstrip("\ufeff"))
                    _check_version(record, LOG_VERSION, f"{file}, line {number}")
                    incident = _checked(from_record(record))
                except _MALFORMED:
                    damaged.append(number)
                else:
                    self._recording(incident.run, rank, incident.framework).incidents += [incident]
        if damaged:
            others = f" and {len(damaged) - 1} more" if damaged[1:] else ""
            self.notes.append(
                f"Left out, as cut or damaged: line {damaged[0]}{others} of {file.name}."
            )

    def _read_history(self, file: Path) -> None:
        try:
            record = json.loads(file.read_bytes())
            _check_version(record, HISTORY_VERSION, str(file))
            curves, recent = _curves(record["buckets"]), _curves(record["recent"])
            owner = self._recording(
                str(record["run"]), int(record["rank"]), str(record["framework"])
            )
        except _MALFORMED:
            self.notes.append(f"Left out, as cut or damaged: history/{file.name}.")
        else:
            owner.curves, owner.recent = curves, recent


def _check_version(record: dict[str, Any], known: int, place: str) -> None:
    if record["version"] > known:
        raise ReportError(
            f"{place}: this is version {record['version']} of the format, and this nanguard reads "
            f"up to version {known}. Upgrade to a newer nanguard"
        )


def _checked(incident: Incident) -> Incident:
    """The incident with each field of its stated type, or an error if one cannot be."""
    diagnosis = incident.diagnosis
    if diagnosis is not None:
        values = {key: value for key, value in vars(diagnosis).items() if value is not None}
        typed = {key: _DIAGNOSIS_TYPES.get(key, str)(value) for key, value in values.items()}
        diagnosis = replace(diagnosis, **typed)
    texts = ("framework", "kind", "action", "found", "run", "batch")
    changes: dict[str, Any] = {key: str(getattr(incident, key) or "") for key in texts}
    return replace(
        incident,
        step=int(np.int64(incident.step)),
        rank=int(incident.rank or 0),
        diagnosis=diagnosis,
        tensors=[_counts(entry) for entry in incident.tensors],
        growth={name: _floats(norms).tolist() for name, norms in (incident.growth or {}).items()},
        **changes,
    )


def _counts(entry: TensorCounts) -> TensorCounts:
    counts = {key: int(entry.get(key, 0)) for key in ("nan", "posinf", "neginf")}
    return TensorCounts(name=str(entry["name"]), **counts)


def _floats(values: Sequence[float | None]) -> np.ndarray:
    array = np.array(values, np.float64).reshape(len(values))
    return np.where(np.isfinite(array), array, np.nan)


def _curves(buckets: dict[str, Any]) -> dict[str, Curve]:
    steps = [np.array(buckets[key], np.int64) for key in ("first", "last")]
    curves = {
        name: Curve(*steps, *(_floats(buckets[name][key]) for key in ("low", "mean", "high")))
        for name in SERIES
    }
    if len({column.shape for curve in curves.values() for column in curve}) > 1 or not len(
        steps[0]
    ):
        raise ValueError("the columns are empty, or differ in length")
    return curves
