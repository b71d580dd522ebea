"""Incidents in words."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from nanguard.core.decision import WINDOW
from nanguard.core.incident import Incident, describe_diagnosis, labelled, printable, short_path
from nanguard.core.measurements import FATAL, Fault, Role
from nanguard.core.pending import PendingIncident
from nanguard.reporting.console import say

_HEADLINES = {
    "skip": "skipped; weights, optimizer and buffers are untouched",
    "sanitize": "sanitized; bad elements were zeroed and the update applied",
    "clip": "clipped; the update was applied with a smaller norm",
    "warn": "is suspect; the update was applied as it was",
    "rollback": "rolled back",
    "raise": "stopped the run",
}
_PARTICIPLES = {
    "skip": "skipped",
    "sanitize": "sanitized",
    "clip": "clipped",
    "warn": "warned about",
    "rollback": "rolled back",
    "raise": "stopped the run",
}
_NEVER_FOLDED = ("rollback", "raise")


def describe_findings(pending: PendingIncident) -> str:
    """What was wrong with the step, in one line."""
    measurements = pending.measurements
    gradients = [] if measurements.gradients is None else measurements.gradients.items()
    norm = 0.0 if measurements.gradients is None else measurements.gradients.norm
    if pending.kind == "spike" and pending.action == "rollback":
        return "the run is diverging, though its values are still finite"
    if pending.kind == "spike":
        parts = [f"{measurements.measured} norm is {norm:.3g}, usually {pending.usual.norm:.3g}"]
        if measurements.loss is not None:
            parts.insert(0, f"loss is {measurements.loss:.3g}, usually {pending.usual.loss:.3g}")
        return "; ".join(parts)
    if pending.kind == "overflow":
        size = f"is {norm:.3g}" if measurements.limit < norm < math.inf else "overflows"
        largest = max(gradients, key=lambda entry: entry[1].norm, default=None)
        name = f" (largest: {largest[0]})" if largest else ""
        return f"{measurements.measured}s are finite, but their norm {size}{name}"
    faults = measurements.all_faults()
    groups = ([fault for fault in faults if fault.role is role] for role in Role)
    parts = [
        _describe_group(group, f"{len(gradients)} {measurements.measured}s")
        for group in groups
        if group
    ]
    return "; ".join(parts) or "non-finite values"


def _describe_group(faults: Sequence[Fault], gradients: str) -> str:
    role, name, first = faults[0]
    if role is Role.SCALE:
        return f"the loss scale has collapsed to {first.absmax:.3g}" if first.finite else name
    holds = "NaN" if any(fault.stats.nan for fault in faults) else "Inf"
    if role in (Role.LOSS, Role.RATE):
        return f"{name} is {'NaN' if first.nan else '+inf' if first.posinf else '-inf'}"
    if role is Role.GRADIENT:
        first_name = f" (first: {name})" if name else ""
        return f"{len(faults)} of {gradients} hold {holds}{first_name}"
    if len(faults) == 1:
        return f"{name or 'one'} holds {holds} (among the {role.value})"
    return f"{len(faults)} {role.value} hold {holds} (first: {name})"


def describe_incident(
    incident: Incident, pending: PendingIncident, ranks: bool, notes: Mapping[str, str | None]
) -> str:
    """`notes` are further lines, by their labels."""
    step = f"step {incident.step}{f' (rank {incident.rank})' if ranks else ''}"
    if incident.kind == "spike" and incident.action == "warn":
        return printable(f"{step} is a spike, and was applied: {incident.found}")
    outcome = pending.outcome if incident.action not in _NEVER_FOLDED else None
    headline = f"{step} {outcome or _HEADLINES[incident.action]}"
    if pending.headline is not None:
        headline = printable(f"{pending.headline} (at {step})")
    lines = [headline, labelled("found", incident.found)]
    if incident.diagnosis is not None:
        lines += describe_diagnosis(incident.diagnosis)
    extras = {"batch": incident.batch, **notes, "next": _outlook(pending)}
    return "\n".join(lines + [labelled(label, text) for label, text in extras.items() if text])


def _outlook(pending: PendingIncident) -> str | None:
    policy, left = pending.policy, pending.rollbacks_left
    incurable = any(fault.role in FATAL for fault in pending.measurements.faults)
    if pending.action == "rollback":
        return (
            f"restored the state from before step {pending.restored_step}; the learning rate "
            f"is now scaled by {pending.lr_scale:g}; {_count(left, 'rollback')} left"
        )
    if pending.action == "raise":
        if policy.action == "raise":
            return None
        if (pending.patient and not incurable) or pending.streak >= policy.patience:
            return f"skipping no longer helps: {_count(pending.streak, 'bad step')} in a row"
        if pending.recent_bad > policy.max_bad_fraction * WINDOW:
            return (
                f"skipping no longer helps: {pending.recent_bad} of the last {WINDOW} "
                "steps were bad"
            )
        return "skipping cannot cure this"
    if pending.kind == "spike" or pending.action in ("warn", "clip"):
        return None
    if pending.patient and not left:
        so_far = _count(pending.bad_steps, "bad step")
        return f"{so_far} so far; the run stops only if good steps no longer come"
    ending = "roll back" if left > 0 else "stop the run"
    return f"{_count(pending.bad_steps, 'bad step')} so far; {policy.patience} in a row {ending}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


class Terminal:
    """Prints what is new, counts what repeats, and sums up."""

    def __init__(self) -> None:
        self._actions: Counter[str] = Counter()
        self._origins: dict[str, list[int]] = {}  # first step, last step, count
        self._origin_of: dict[Hashable, str] = {}  # by symptom
        self._shown: set[Hashable] = set()
        self._batch_is_located = False

    def show(self, incident: Incident, message: str | None, same_batch: bool = False) -> None:
        """Counts the incident, and prints `message` unless it is None or a repeat.

        With `same_batch`, the last incident's batch has reached a further optimizer.
        """
        self._actions[incident.action] += 1
        names = [(each["name"], each["nan"] > 0) for each in incident.tensors]
        symptom = (incident.kind, incident.action, *names)
        located = incident.diagnosis is not None and incident.diagnosis.file is not None
        origin = _origin(incident)
        if located:
            self._origin_of[symptom] = origin
        elif symptom in self._origin_of:
            origin = f"same symptoms as {self._origin_of[symptom]}, not traced"
        tally = self._origins.setdefault(origin, [incident.step, incident.step, 0])
        tally[:] = min(tally[0], incident.step), max(tally[1], incident.step), tally[2] + 1
        key = (incident.action, origin) if located else symptom
        adds_nothing = same_batch and (self._batch_is_located or not located)
        self._batch_is_located = located or (same_batch and self._batch_is_located)
        repeat = (key in self._shown or adds_nothing) and incident.action not in _NEVER_FOLDED
        self._shown.update((key, symptom))
        if message is not None and not repeat:
            say(message, logging.ERROR if incident.action == "raise" else logging.WARNING)

    def summarise(self, most: int = 8) -> None:
        if list(self._origins) in ([], ["spike"]) and set(self._actions) <= {"warn"}:
            spikes = self._actions.pop("warn", 0)
            self._origins.clear()
            if spikes > 1:
                say(f"{spikes} incidents in this run: all were spikes, and were applied")
            return
        total = _count(sum(self._actions.values()), "incident")
        actions = ", ".join(f"{n} {_PARTICIPLES[action]}" for action, n in self._actions.items())
        lines = [f"{total} in this run: {actions}"]
        for origin, (first, last, count) in list(self._origins.items())[:most]:
            steps = f"step {first}" if first == last else f"steps {first} to {last}"
            lines.append(labelled(f"{count} x", f"{origin}; {steps}"))
        say("\n".join(lines))
        self._actions.clear()
        self._origins.clear()


def _origin(incident: Incident) -> str:
    diagnosis = incident.diagnosis
    if diagnosis is None and incident.rank:
        return f"{incident.kind} on rank {incident.rank}"
    if diagnosis is None:
        return incident.kind if incident.kind == "spike" else f"{incident.kind}, not traced"
    place = f" at {short_path(diagnosis.file)}:{diagnosis.line}" if diagnosis.file else ""
    place += f", inside {short_path(diagnosis.origin)}" if diagnosis.origin else ""
    return f"{diagnosis.cause or incident.kind}{place}"
