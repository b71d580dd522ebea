"""Under `nanguard run --trace`: stops at the first OpenCL launch that writes NaN or Inf."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyopencl as cl

from nanguard.backends.numpy import _internals
from nanguard.backends.numpy._internals import enqueue_unseen
from nanguard.backends.numpy._opencl.causes import Finding, find_cause
from nanguard.backends.numpy._opencl.launch import Launch
from nanguard.core.incident import (
    Diagnosis,
    Incident,
    NonFiniteError,
    TensorCounts,
    describe_diagnosis,
    labelled,
    printable,
)
from nanguard.core.policy import Policy
from nanguard.core.sites import current_site
from nanguard.core.stats import Stats
from nanguard.guard import run
from nanguard.guard.run import RunSettings
from nanguard.kernels.device import KERNEL_NAME
from nanguard.reporting.failures import WarnOnError
from nanguard.reporting.reporter import Reporter

_TRACER = "the OpenCL tracer"
_KINDS = {"nan": "NaN", "posinf": "+inf", "neginf": "-inf"}
_CONSTANT = re.compile(r"(-[\s(]*)?\b(INFINITY|HUGE_VALF?|NAN|1\.0*f?\s*/\s*0\.?0*f?(?![\d.e]))")


def on_launch(original: Any, /, *args: Any, **kwargs: Any) -> cl.Event:
    return _tracer_for(run.current() or RunSettings()).enqueue(*args, **kwargs)


@functools.lru_cache(maxsize=1)
def _tracer_for(settings: RunSettings) -> LaunchTracer:
    return LaunchTracer(settings)


class LaunchTracer:
    """A script's steps cannot be seen here, so a kernel's earlier launches are counted as steps."""

    def __init__(self, settings: RunSettings) -> None:
        self._policy = settings.policy or Policy()
        self._trace_from = settings.trace_from or 0
        self._warn_on_error = WarnOnError()
        folders = [Path(settings.out)] if settings.out else []
        self._reporter = Reporter("opencl", folders, (), self._warn_on_error, lambda: 0)
        self._run_id = self._reporter.start_run()[0]
        self._launches: Counter[str] = Counter()
        self._reported: set[str] = set()
        self._may_spread = {"neginf"}  # masks, and whatever a kernel has written on purpose

    def enqueue(
        self,
        queue: cl.CommandQueue,
        kernel: cl.Kernel,
        global_work_size: Any,
        local_work_size: Any,
        global_work_offset: Any = None,
        wait_for: Sequence[cl.Event] | None = None,
        g_times_l: bool = False,
        allow_empty_ndrange: bool = False,
    ) -> cl.Event:
        geometry = {
            "global_work_size": global_work_size,
            "local_work_size": local_work_size,
            "global_work_offset": global_work_offset,
            "g_times_l": g_times_l,
            "allow_empty_ndrange": allow_empty_ndrange,
        }
        launch = incident = None
        with self._warn_on_error(_TRACER):
            if self._count(kernel.function_name):
                launch = Launch(queue, kernel, geometry, wait_for or ())
        event = enqueue_unseen(
            queue, kernel, wait_for=launch.ready if launch else wait_for, **geometry
        )
        with self._warn_on_error(_TRACER):
            if launch and (faults := self._faults(launch)):
                incident = self._incident(launch, faults)
        if incident:
            self._publish(incident)
        return event

    def _count(self, kernel: str) -> bool:
        """Counts a launch, and says whether to check it."""
        if kernel == KERNEL_NAME or kernel in self._reported:
            return False
        if not self._launches:
            run.note("update")
        self._launches[kernel] += 1
        is_due = self._launches[kernel] > self._trace_from
        return is_due and not _internals.is_waiting_for_user()

    def _faults(self, launch: Launch) -> dict[int, Stats]:
        """What the launch made non-finite, less what it was meant to."""
        written = launch.newly_bad()
        if not written:
            return {}
        named = _kinds_named(launch) & _kinds_in(written)
        self._may_spread |= named
        excused = named | (_kinds_in(launch.before()) & self._may_spread)
        return {at: stats for at, stats in written.items() if _kinds_in({at: stats}) - excused}

    def _incident(self, launch: Launch, faults: dict[int, Stats]) -> Incident:
        finding = Finding("unknown", "its diagnosis failed")
        with self._warn_on_error("the diagnosis"):
            finding = find_cause(launch, self._policy.replay)
        site = current_site()
        tensors = [
            TensorCounts(name=launch.argument_name(at), nan=s.nan, posinf=s.posinf, neginf=s.neginf)
            for at, s in faults.items()
        ]
        return Incident(
            step=self._launches[launch.name] - 1,
            framework="opencl",
            kind="nonfinite",
            action="warn" if self._policy.action == "warn" else "raise",
            tensors=tensors,
            diagnosis=Diagnosis(
                phase="input" if finding.cause == "bad-input" else "forward",
                op=launch.name,
                file=site.short_file if site else None,
                line=site.line if site else None,
                source=site.source if site else None,
                **finding._asdict(),
            ),
            found="; ".join(map(_describe, tensors)),
            run=self._run_id,
        )

    def _publish(self, incident: Incident) -> None:
        assert incident.diagnosis is not None
        kernel, stops = str(incident.diagnosis.op), incident.action == "raise"
        outcome = "stopped the run" if stops else "is suspect; the run goes on"
        lines = [
            f"launch {incident.step} of the OpenCL kernel {printable(kernel)} {outcome}",
            labelled("found", incident.found),
            *describe_diagnosis(incident.diagnosis),
        ]
        self._reporter.publish(incident, "\n".join(lines))
        if stops:
            run.note("stop")
            raise NonFiniteError("\n".join(lines), incident)
        self._reported.add(kernel)


def _kinds_in(arrays: dict[int, Stats]) -> set[str]:
    return {kind for kind in _KINDS for stats in arrays.values() if getattr(stats, kind)}


def _kinds_named(launch: Launch) -> set[str]:
    """The non-finite values that the kernel's source spells out, or that it is given to write."""
    constants = _CONSTANT.findall(f"{launch.own_source} {launch.options}")
    kinds = {
        "nan" if name == "NAN" else "neginf" if minus else "posinf" for minus, name in constants
    }
    for value in launch.scalars.values():
        if value == -math.inf:
            kinds.add("neginf")
        elif not math.isfinite(value) and launch.name == "fill":  # PyOpenCL's `Array.fill`
            kinds.add("nan" if math.isnan(value) else "posinf")
    return kinds


def _describe(tensor: TensorCounts) -> str:
    counts = ", ".join(f"{tensor[kind]} {label}" for kind, label in _KINDS.items() if tensor[kind])
    return f"it wrote {counts} to {tensor.name}"
