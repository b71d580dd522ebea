"""From a trace to a diagnosis."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from nanguard.core.incident import Diagnosis, short_path
from nanguard.core.measurements import Role
from nanguard.core.sites import Site
from nanguard.diagnosis import masks, vocabulary
from nanguard.diagnosis.blame import Link, find_origins, looks_deliberate
from nanguard.diagnosis.causes import expression, find_cause, find_clamped_inf
from nanguard.diagnosis.fixes import fix_for
from nanguard.diagnosis.marks import NAN
from nanguard.diagnosis.rows import find_rows
from nanguard.diagnosis.trace import Finding, Record, Trace

# A bad loss makes the gradients bad, and those the update: start from the first that is.
_PRECEDENCE = (Role.LOSS, Role.GRADIENT, Role.BUFFER, Role.CHECK, Role.RATE, Role.RESULT)
_MOST_NAMED = 8
_UNNAMED = {"input": "the input", "state": "a buffer"}


def diagnose(trace: Trace) -> Diagnosis | None:
    """None if all the trace's targets are finite."""
    for role in _PRECEDENCE:
        bad = [value for its, value in trace.targets if its is role and value.marks is not None]
        if bad:
            origins = find_origins(bad)
            return _explain(trace, role, origins) if origins else Diagnosis(cause="unknown")
    return None


def compose(
    framework: str, finding: Finding, *, phase: str | None = None, site: Site | None = None
) -> Diagnosis:
    return Diagnosis(
        cause=finding.cause,
        phase=phase,
        file=site and site.short_file,
        line=site and site.line,
        source=site and site.source,
        origin=f"{site.inside.short_file}:{site.inside.line}" if site and site.inside else None,
        rows=finding.rows,
        batch_size=finding.batch_size,
        detail=finding.detail,
        fix=fix_for(framework, finding.remedy or finding.cause),
    )


def _explain(trace: Trace, role: Role, origins: list[Link]) -> Diagnosis:
    origin = origins[0]
    clamped_inf = origin.value.producer and find_clamped_inf(origin.value.producer)
    if clamped_inf and (earlier := find_origins([clamped_inf])):
        return _explain(trace, role, earlier)
    culprit, finding, phase = _blame(origin)
    suspects = [each for each in origins if _same_fault(each, origin)]
    misuse = masks.find_misuse(origin) if looks_deliberate(origin) else None
    hiding = masks.find_hiding(trace, origin) if _only_the_derivative(origin, role) else None
    if misuse is not None:
        (culprit, finding), phase = misuse, misuse[0].phase
        suspects = [link for link in origin.path() if link.value.producer is culprit]
    elif hiding is not None:
        detail = f"{finding.detail}; {_name_at(hiding)} hides the value but not its derivative"
        finding, phase = Finding("masked-branch", detail), "backward"
        culprit = hiding if origin.value.producer is None else culprit
    elif phase == "forward" and role is not Role.LOSS:
        phase = {Role.GRADIENT: "backward", Role.RESULT: "update"}.get(role, phase)

    if finding.rows is None and finding.cause != "bad-parameter":
        rows, batch_size = find_rows(trace, suspects) or (None, None)
        finding = finding._replace(rows=rows, batch_size=batch_size)
    if finding.cause == "bad-input" and finding.remedy is None:
        finding = finding._replace(remedy=_unless_a_sample(finding))
    if culprit is None:
        return compose(trace.framework, finding, phase=phase)
    if culprit.context:
        finding = finding._replace(detail=f"{finding.detail}, {culprit.context}")
    shown = _as_written(culprit)
    return replace(
        compose(trace.framework, finding, phase=phase, site=_site_of(culprit)),
        op=shown.name,
        module=shown.module or culprit.module,
        surfaced=_describe_surfacing(origin, culprit),
    )


def _blame(origin: Link) -> tuple[Record | None, Finding, str]:
    value, record = origin.value, origin.value.producer
    if record is not None and record.op != "constant":
        return record, find_cause(record, value, origin.kinds), record.phase
    users = list(origin.consumers())
    user = next((each for each in users if each.op not in vocabulary.MOVES), None)
    holds = "NaN" if NAN in origin.kinds else "Inf"
    if record is None and value.role != "constant":
        name = value.name or _UNNAMED.get(value.role or "", "a weight")
        cause = "bad-input" if value.role == "input" else "bad-parameter"
        detail = f"{name} held {holds}{_place_in_table(origin)} before the step began"
        finding = Finding(cause, detail, remedy="state" if value.role == "state" else None)
        return user or next(iter(users), None), finding, "input"
    write = next((each for each in users[:3] if _writes_into_data(each)), None)
    if write is not None:
        return write, Finding("bad-input", f"{holds} is written into the data here"), "input"
    user = user or record
    # Libraries mark an invalid result by selecting a literal NaN.
    marked = find_cause(user, value, origin.kinds) if user and user.op == "where" else None
    literal = Finding("bad-input", f"a constant of the program is {holds}", remedy="constant")
    finding = literal if marked is None or marked.cause == "unknown" else marked
    return user, finding, user.phase if user else "input"


def _unless_a_sample(finding: Finding) -> str | None:
    """The advice for a bad input that cannot be put down to some samples."""
    if not finding.rows:
        return "no-row"
    return "every-row" if len(finding.rows) == finding.batch_size != 1 else None


def _place_in_table(origin: Link) -> str:
    """The rows that were looked up in a matrix, and the columns if it is data and few are bad."""
    value = origin.value
    if len(value.shape) != 2:
        return ""
    user = next(origin.consumers(), None)
    looked_up = user is not None and (
        user.op == "gather"
        or (user.op == "move" and all(each.shape[:1] != value.shape[:1] for each in user.outputs))
    )
    rows, columns = (np.flatnonzero(origin.focus.any(axis=axis)).tolist() for axis in (1, 0))
    parts = [_counted("row", rows)] if looked_up and len(rows) < value.shape[0] else []
    if value.role == "input" and len(columns) <= min(_MOST_NAMED, value.shape[1] // 2):
        parts.append(_counted("column", columns))
    return f" in {', '.join(parts)}" if parts else ""


def _counted(noun: str, numbers: list[int]) -> str:
    more = f" and {len(numbers) - _MOST_NAMED} more" if len(numbers) > _MOST_NAMED else ""
    return f"{noun}{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:_MOST_NAMED]))}{more}"


def _writes_into_data(record: Record) -> bool:
    return record.op == "move" and len(record.inputs) > 1 and not record.outputs[0].learned


def _only_the_derivative(origin: Link, role: Role) -> bool:
    """A function that returns its gradients has them as results, hence the look at the path."""
    makers = (link.value.producer for link in origin.path())
    return role is Role.GRADIENT or any(each and each.phase == "backward" for each in makers)


def _same_fault(one: Link, other: Link) -> bool:
    """Whether two origins are one line of code, run for several samples or iterations."""
    first, second = one.value.producer, other.value.producer
    if first is None or second is None:
        same_role = one.value.role == other.value.role
        return same_role and looks_deliberate(one) == looks_deliberate(other)
    return _site_of(first) == _site_of(second) and looks_deliberate(one) == looks_deliberate(other)


def _as_written(record: Record) -> Record:
    """The operation that the user wrote: for a built-in derivative, its forward operation."""
    return record.forward if record.forward is not None and record.site is None else record


def _site_of(record: Record) -> Site | None:
    return _as_written(record).site


def _name_at(record: Record) -> str:
    site = _site_of(record)
    site = site and (site.inside or site)
    name = _as_written(record).name
    name = f"the derivative of {name}" if _as_written(record) is not record else name
    return f"{name} at {short_path(site.short_file)}:{site.line}" if site else name


def _describe_surfacing(origin: Link, culprit: Record) -> str | None:
    record = None if NAN in origin.kinds else masks.first_nan(origin)
    if record is None or _as_written(record) is _as_written(culprit):
        return None
    operands = record.example_operands.get((NAN, False))
    how = f": {expression(record, operands)}" if operands else ""
    return f"the Inf became NaN in {_name_at(record)}{how}"
