"""From a trace to a diagnosis."""

from __future__ import annotations

from nanguard.core.incident import Diagnosis
from nanguard.core.sites import Site
from nanguard.diagnosis.fixes import fix_for
from nanguard.diagnosis.trace import Finding, Trace


def diagnose(trace: Trace) -> Diagnosis | None:
    bad = any(value.marks for _, value in trace.targets)
    return Diagnosis(cause="unknown") if bad else None


def compose(
    framework: str, finding: Finding, *, phase: str | None = None, site: Site | None = None
) -> Diagnosis:
    return Diagnosis(
        cause=finding.cause,
        phase=phase,
        file=site and site.short_file,
        line=site and site.line,
        source=site and site.source,
        detail=finding.detail,
        fix=fix_for(framework, finding.remedy or finding.cause),
    )
