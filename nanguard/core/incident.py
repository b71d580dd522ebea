"""What nanguard tells its users: incidents, their diagnoses, and the error that stops a run."""

from __future__ import annotations

import linecache
import re
from dataclasses import asdict, dataclass, field, fields
from typing import Any

LOG_VERSION = 1


class TensorCounts(dict[str, Any]):
    """One entry of `Incident.tensors`: the log's object, also readable by attribute."""

    name = property(lambda self: self["name"])
    nan = property(lambda self: self["nan"])
    posinf = property(lambda self: self["posinf"])
    neginf = property(lambda self: self["neginf"])


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """Why a step went bad. A field that could not be established is None."""

    cause: str | None = None
    phase: str | None = None
    op: str | None = None
    file: str | None = None
    line: int | None = None
    module: str | None = None
    rows: list[int] | None = None
    detail: str | None = None
    fix: str | None = None
    source: str | None = None
    batch_size: int | None = None
    surfaced: str | None = None
    samples: list[int] | None = None
    origin: str | None = None
    patch: str | None = None

    def __str__(self) -> str:
        return "\n".join(describe_diagnosis(self))


@dataclass(frozen=True, kw_only=True)
class Incident:
    """One step that a guard objected to, and what it did about it."""

    version: int = LOG_VERSION
    step: int
    rank: int = 0
    framework: str
    kind: str
    action: str
    tensors: list[TensorCounts] = field(default_factory=list)
    diagnosis: Diagnosis | None = None
    found: str = ""
    run: str = ""
    batch: str | None = None
    growth: dict[str, list[float]] = field(default_factory=dict)


class NonFiniteError(FloatingPointError):
    """A check failed, or a guard stopped the run. `incident` is None for a plain check."""

    def __init__(self, message: str, incident: Incident | None = None) -> None:
        super().__init__(message)
        self.incident = incident


def to_record(incident: Incident) -> dict[str, Any]:
    """The incident as a line of the log holds it."""
    record = dict(vars(incident))
    record["tensors"] = [dict(entry) for entry in incident.tensors]
    record["diagnosis"] = incident.diagnosis and asdict(incident.diagnosis)
    return record


def from_record(record: dict[str, Any]) -> Incident:
    """The inverse of `to_record`. Fields that this release does not know are passed over."""
    values = _known_fields(Incident, record)
    values["tensors"] = [TensorCounts(entry) for entry in record.get("tensors") or []]
    if record.get("diagnosis") is not None:
        values["diagnosis"] = Diagnosis(**_known_fields(Diagnosis, record["diagnosis"]))
    return Incident(**values)


def _known_fields(kind: type, record: dict[str, Any]) -> dict[str, Any]:
    return {each.name: record[each.name] for each in fields(kind) if each.name in record}


def labelled(label: str, text: str) -> str:
    """One line of a message. Control characters in users' text must not drive the terminal."""
    return f"  {label:<7} {printable(text)}"


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def describe_diagnosis(diagnosis: Diagnosis) -> list[str]:
    """The lines of a message that say where and why."""
    lines = []
    place = f"{short_path(diagnosis.file)}:{diagnosis.line}" if diagnosis.file else None
    module = f"in module {diagnosis.module}" if diagnosis.module else None
    if place or diagnosis.op:
        where = (place, diagnosis.phase, diagnosis.op, module)
        lines.append(labelled("where", ", ".join(filter(None, where))))
    if diagnosis.source:
        lines.append(labelled("", f"    {diagnosis.source}"))
    if diagnosis.origin:
        lines.append(labelled("inside", short_path(diagnosis.origin)))
        path, _, number = diagnosis.origin.rpartition(":")
        if number.isdecimal() and (source := linecache.getline(path, int(number)).strip()):
            lines.append(labelled("", f"    {source}"))
    if diagnosis.cause or diagnosis.detail:
        lines.append(
            labelled("cause", ": ".join(filter(None, (diagnosis.cause, diagnosis.detail))))
        )
    if diagnosis.surfaced:
        lines.append(labelled("then", diagnosis.surfaced))
    if diagnosis.rows:
        lines.append(labelled("rows", _describe_rows(diagnosis.rows, diagnosis.batch_size)))
    if diagnosis.samples:
        label = "sample" if len(diagnosis.samples) == 1 else "samples"
        lines.append(labelled(label, f"{_describe_rows(diagnosis.samples, None)} of the data set"))
    if diagnosis.fix:
        lines.append(labelled("fix", diagnosis.fix))
    if diagnosis.patch:
        lines.append(labelled("patch", "this was tried on the failed step, and cured it"))
        changes = re.findall(r"^(?!--- |\+\+\+ )[-+].*", diagnosis.patch, re.MULTILINE)
        lines += [labelled("", each.rstrip().expandtabs(4)) for each in changes]
    return lines


def short_path(path: str) -> str:
    """A path inside an installed package, from the package's name on."""
    return re.sub(r"^.*\b(site|dist)-packages[/\\]", "", path)


def _describe_rows(rows: list[int], batch_size: int | None, most: int = 12) -> str:
    if len(rows) == batch_size:
        return f"all {batch_size}"
    text = ", ".join(map(str, rows[:most]))
    if len(rows) > most:
        text += f" and {len(rows) - most} more"
    return f"{text} (of {batch_size})" if batch_size else text
