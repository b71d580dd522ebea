"""The whole page. It has no script, and loads nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from importlib import resources

from nanguard.reporting.history import SERIES
from nanguard.reporting.report.charts import Mark, chart
from nanguard.reporting.report.jobs import Job, Origin
from nanguard.reporting.report.markup import Content, Markup, tag
from nanguard.reporting.report.origins import card, plural, style_of, title_of

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_TITLES = {"loss": "Loss", "norm": "Gradient norm"}
_MOST_ORIGINS = 100


def render(name: str, jobs: Sequence[Job], notes: Sequence[str]) -> str:
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    head = tag("head", _HEAD, tag("title", f"nanguard: {name}"), tag("style", Markup(style)))
    body = tag(
        "main",
        tag("h1", "nanguard report ", tag("code", name)),
        [tag("p", note, class_="note") for note in notes],
        _contents(jobs) if len(jobs) > 1 else None,
        [_section(job, f"run{index}") for index, job in enumerate(jobs)],
        None if jobs else tag("p", "No incidents."),
    )
    return f"<!DOCTYPE html>\n{tag('html', head, tag('body', body), lang='en')}\n"


def _headline(job: Job) -> str:
    """What happened. That a run finished is never claimed: its files cannot tell."""
    stops = [each for each in job.incidents if each.action == "raise"]
    last_step = job.span[1]
    if stops and stops[-1].step == last_step:
        return f"Stopped at step {last_step}, after {plural(len(job.incidents), 'incident')}"
    if not job.incidents:
        return f"No incidents up to step {last_step}"
    return f"{plural(len(job.incidents), 'incident')} up to step {last_step}"


def _contents(jobs: Sequence[Job]) -> Markup:
    items = [
        tag("li", tag("a", _headline(job), href=f"#run{index}"), " ", tag("small", _about(job)))
        for index, job in enumerate(jobs)
    ]
    return tag("nav", f"{len(jobs)} runs, newest first", tag("ol", items))


def _section(job: Job, anchor: str) -> Markup:
    origins = job.origins[:_MOST_ORIGINS]
    surplus = len(job.origins) - len(origins)
    return tag(
        "section",
        tag("h2", _headline(job)),
        tag("p", _about(job), class_="about"),
        tag("p", _summary(job, anchor)) if job.incidents else None,
        tag("div", _charts(job, anchor), class_="charts"),
        [card(job, origin, f"{anchor}-{origin.number}") for origin in origins],
        tag("p", f"The log has {plural(surplus, 'more origin')}.") if surplus else None,
        id=anchor,
    )


def _about(job: Job) -> str:
    ranks = len(job.recordings)
    parts = [
        job.recordings[0].framework,
        plural(ranks, "rank") if ranks > 1 else None,
        f"started {job.started:%Y-%m-%d %H:%M:%S} UTC" if job.started else None,
    ]
    return " \N{MIDDLE DOT} ".join(filter(None, parts))


def _summary(job: Job, anchor: str) -> Iterator[Content]:
    def mention(lead: str, origin: Origin) -> Content:
        return lead, tag("a", title_of(origin), href=f"#{anchor}-{origin.number}"), "). "

    first, last = job.origins[0], job.incidents[-1]
    if style_of(first) != "spike":
        yield mention(f"The first fault came at step {first.incidents[0].step} (", first)
    if last.action == "raise" and last is not first.incidents[-1]:
        fatal = next(origin for origin in job.origins if origin.incidents[-1] is last)
        yield mention(f"The run ended on origin {fatal.number} (", fatal)
    actions = Counter(incident.action for incident in job.incidents)
    tally = ", ".join(f"{action} \N{MULTIPLICATION SIGN}{n:,}" for action, n in actions.items())
    yield f"Actions taken: {tally}."


def _charts(job: Job, anchor: str) -> Iterator[Markup]:
    marks = [
        Mark(
            incident.step,
            origin.number,
            style_of(origin),
            f"#{anchor}-{origin.number}",
            f"step {incident.step}: {title_of(origin)}, {incident.action}",
        )
        for origin in job.origins
        for incident in origin.incidents
    ]
    recorded = [each for each in job.recordings if each.curves]
    for name in SERIES:
        yield chart(_TITLES[name], [each.curves[name] for each in recorded], marks, job.span)
    if not recorded:
        return
    start = int(recorded[0].recent[SERIES[0]].first.min())
    span = (start, job.span[1])
    if span[1] - start < (span[1] - job.span[0]) / 2:  # Otherwise it would show nothing new.
        for name in SERIES:
            title = f"{_TITLES[name]}, last {span[1] - start + 1:,} steps"
            yield chart(title, [each.recent[name] for each in recorded], marks, span)
