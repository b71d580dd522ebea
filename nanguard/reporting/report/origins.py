"""The card for one origin: where, why, what to do, and each time that it happened."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from nanguard.core.incident import Diagnosis, Incident, short_path
from nanguard.reporting.report.charts import sparkline
from nanguard.reporting.report.jobs import Job, Origin, symptom_of
from nanguard.reporting.report.markup import Content, Markup, tag

Item = TypeVar("Item")

_KINDS = {"nonfinite": "NaN or Inf", "overflow": "Gradient overflow", "spike": "Spike"}
_ROWS_SHOWN, _MOST_ROWS = 5, 50
_MOST_BATCH_ROWS = 32
_NOTABLE_GROWTH = 2


class _Growth(NamedTuple):
    factor: float
    layer: str
    norms: list[float]


def style_of(origin: Origin) -> str:
    return "spike" if origin.incidents[0].kind == "spike" else "fault"


def title_of(origin: Origin) -> str:
    found, kind = origin.diagnosis, origin.incidents[0].kind
    title = found.cause or _KINDS.get(kind, kind)
    return f"{found.op}: {title}" if found.op else title


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _ends_of(items: Sequence[Item], most: int) -> list[Item]:
    """The first and the last few: how it began, and how it ended."""
    return list(items) if len(items) <= most else [*items[: most - most // 5], *items[-most // 5 :]]


def card(job: Job, origin: Origin, anchor: str) -> Markup:
    found = origin.diagnosis
    place = f"{found.file}:{found.line}" if found.file and found.line else found.file
    where = [found.phase, found.module and f"in {found.module}"]
    heading = tag(
        "h3",
        tag("span", str(origin.number), class_="badge"),
        title_of(origin),
        tag("code", place) if place else None,
        tag("small", ", ".join(filter(None, where))),
        tag("small", plural(len(origin.incidents), "incident"), class_="count"),
    )
    facts = [
        [tag("dt", label), tag("dd", text, class_=label)]
        for label, text in _facts(job, origin)
        if text
    ]
    source = tag("pre", [[line, Markup("\n")] for line in (found.source or "").splitlines()])
    return tag(
        "article",
        heading,
        source if found.source else None,
        tag("dl", facts),
        _patch(found.patch) if found.patch else None,
        _occurrences(origin.incidents, ranks=_spans_ranks(job)),
        class_=style_of(origin),
        id=anchor,
    )


def _patch(diff: str) -> Content:
    lines = tag("pre", [[line, Markup("\n")] for line in diff.expandtabs(4).splitlines()])
    return tag("p", "This patch was tried on the failed step, and cured it:"), lines


def _spans_ranks(job: Job) -> bool:
    return len(job.recordings) > 1 or any(incident.rank for incident in job.incidents)


def _facts(job: Job, origin: Origin) -> Iterator[tuple[str, str | None]]:
    found, first = origin.diagnosis, origin.incidents[0]
    yield "inside", found.origin and short_path(found.origin)
    yield from (("cause", found.detail), ("then", found.surfaced), ("fix", found.fix))
    if origin.is_traced or first.kind == "spike":
        return
    traced = {symptom_of(each.incidents[0]): each for each in job.origins if each.is_traced}
    twin = traced.get(symptom_of(first))
    hint = f" It looks like origin {twin.number}, and may be a repeat." if twin else ""
    yield "cause", f"Not traced.{hint} To trace it: nanguard run --trace-from {first.step} ..."


def _occurrences(incidents: Sequence[Incident], ranks: bool) -> Content:
    shown, rest = incidents[:_ROWS_SHOWN], incidents[_ROWS_SHOWN:]
    if not rest:
        return _table(shown, ranks)
    listed = _ends_of(rest, _MOST_ROWS)
    summary = f"{len(rest):,} more, up to step {rest[-1].step}"
    if len(listed) < len(rest):
        summary += f" ({len(listed)} listed here; the log has all)"
    return _table(shown, ranks), tag("details", tag("summary", summary), _table(listed, ranks))


def _table(incidents: Sequence[Incident], ranks: bool) -> Markup:
    columns: dict[str, list[Content]] = {
        "step": [str(each.step) for each in incidents],
        "rank": [str(each.rank) for each in incidents if ranks],
        "action": [each.action for each in incidents],
        "found": [_found(each) for each in incidents],
        "rows": [_rows(each) for each in incidents],
        "samples": [_numbers((each.diagnosis or Diagnosis()).samples) for each in incidents],
        "gradient growth before it": list(map(_growth, incidents, [None, *incidents])),
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    head = tag("tr", [tag("th", name, class_=name.split()[0]) for name in columns])
    body = [tag("tr", [tag("td", c) for c in row]) for row in zip(*columns.values(), strict=True)]
    return tag("div", tag("table", head, body), class_="scroll")


def _found(incident: Incident) -> Content:
    parts = []
    for entry in incident.tensors[:3]:
        counts = {"NaN": entry["nan"], "+inf": entry["posinf"], "-inf": entry["neginf"]}
        text = ", ".join(f"{count} {label}" for label, count in counts.items() if count)
        parts.append(f"{entry['name']}: {text}" if text else entry["name"])
    if len(incident.tensors) > len(parts):
        parts.append(f"and {len(incident.tensors) - len(parts)} more")
    batch = tag("small", "saved as ", incident.batch, class_="batch") if incident.batch else None
    return incident.found or "; ".join(parts), batch


def _rows(incident: Incident) -> str:
    if incident.diagnosis is None or not (rows := incident.diagnosis.rows):
        return ""
    size = incident.diagnosis.batch_size
    return f"{_numbers(rows)} (of {size})" if size else _numbers(rows)


def _numbers(numbers: list[int] | None) -> str:
    text = ", ".join(map(str, (numbers or [])[:_MOST_BATCH_ROWS]))
    left_out = len(numbers or []) - _MOST_BATCH_ROWS
    return f"{text} and {left_out} more" if left_out > 0 else text


def _growth(incident: Incident, previous: Incident | None) -> Content:
    """The layers that grew or, where none did, the one that came closest."""
    if previous and incident.growth and incident.growth == previous.growth:
        return tag("small", "as above")
    layers = []
    for layer, norms in incident.growth.items():
        known = [norm for norm in norms if not math.isnan(norm)]
        if len(known) > 1 and (usual := statistics.median_low(known) or max(known[:-1])) > 0:
            layers.append(_Growth(known[-1] / usual, layer, known))
    layers.sort(reverse=True)
    grown = [each for each in layers if each.factor >= _NOTABLE_GROWTH]
    return [_growth_line(each) for each in grown or layers[:1]]


def _growth_line(growth: _Growth) -> Markup:
    factor = f"{growth.factor:.0f}" if 10 <= growth.factor < 1e4 else f"{growth.factor:.2g}"
    return tag(
        "div",
        tag("code", growth.layer),
        sparkline(growth.norms),
        tag("span", "\N{MULTIPLICATION SIGN}" + factor.replace("e+0", "e").replace("e+", "e")),
        class_="growth grown" if growth.factor >= _NOTABLE_GROWTH else "growth",
        title=f"{growth.norms[-1]:.3g} at last, against the median of {len(growth.norms)} steps",
    )
