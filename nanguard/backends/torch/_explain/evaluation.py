"""Explains a validation loss or a metric that is not finite. No update follows from it."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any

import torch

from nanguard.backends.torch._explain.flight import kinds
from nanguard.backends.torch._explain.flight.recording import Flight
from nanguard.backends.torch._explain.replay.plan import Plan, Setting, function_of
from nanguard.backends.torch._explain.source import LogReplay
from nanguard.core.measurements import Measurements, Role, scalar_faults
from nanguard.diagnosis.trace import Trace
from nanguard.guard.replay.log import Entry, Result, leaves_in
from nanguard.guard.supervisor import Supervisor

if TYPE_CHECKING:
    from nanguard.backends.torch._explain.replay.traced import StepPlayer

HEADLINE = "a loss or metric of the evaluation is not finite"


class ValueReplay(LogReplay):
    def replay(self) -> Trace | None:
        from nanguard.backends.torch._explain.replay.traced import FirstBadScalar

        calls = Counter(id(function_of(it)) for it in self.plan.entries if _calls_model(it))
        if max(calls.values(), default=0) > 1 and self.player is None:
            search = FirstBadScalar(self.plan, self.setting)
            search.play()
            if search.found is not None:
                self.plan = Plan(self._log, [search.found], self._since)
        return super().replay()

    def new_player(self, *args: Any) -> StepPlayer:
        from nanguard.backends.torch._explain.replay.traced import ValuePlayer

        return ValuePlayer(*args)


def on_read(supervisor: Supervisor, setting: Setting, entry: Entry, number: float) -> None:
    """The script has read `number`. A training loss is left to the update that it feeds."""
    flight = setting.flight
    if flight.noticed or entry.frames in flight.harmless_reads:
        return
    source = _source(supervisor, setting, entry)
    if _is_evaluation(source.plan, flight) and not _looks_deliberate(source.plan, number):
        flight.noticed = True
        supervisor.notice(HEADLINE, _measured("the value", number), source)
    else:
        flight.harmless_reads.add(entry.frames)
        flight.pace.credit -= len(flight.log.entries)


def on_metric(supervisor: Supervisor, setting: Setting, name: str, value: Any) -> None:
    """A trainer has computed `value` in its evaluation."""
    flight, is_tensor = setting.flight, isinstance(value, torch.Tensor)
    if flight.noticed or not (
        isinstance(value, float) or (is_tensor and value.is_floating_point())
    ):
        return
    number = float(value.detach().float().mean() if is_tensor and value.numel() else value)
    if math.isfinite(number):
        return
    flight.noticed = True
    entry = flight.mark(torch.Tensor.detach, (value,), None, kinds.READS) if is_tensor else None
    source = _source(supervisor, setting, entry)
    known = source.can_replay() and any(map(_calls_model, source.plan.entries))
    supervisor.notice(f"{name} is not finite", _measured(name, number), source if known else None)


def _source(supervisor: Supervisor, setting: Setting, entry: Entry | None) -> ValueReplay:
    log, since = setting.flight.log.all_entries(), setting.flight.updated
    return ValueReplay(setting, log, [entry] if entry else [], since, supervisor.warn_on_error)


def _measured(name: str, number: float) -> Measurements:
    return Measurements(faults=list(scalar_faults(Role.CHECK, name, number)))


def _calls_model(entry: Entry) -> bool:
    return type(entry.function) is weakref.ref


def _is_evaluation(plan: Plan, flight: Flight) -> bool:
    weights = {each for each in plan.outside if each.facts.tracked}
    uses = [it for it in plan.entries if _calls_model(it) or weights.intersection(_outside(it))]
    if not uses or uses[0].number < flight.reported:
        return False
    if any(each.kind & (kinds.BACKWARD | kinds.GRADIENT) for each in plan.entries):
        return False
    # A script may leave autograd on, and evaluate in another mode than it trains in.
    return all(not it.state.grad or (flight.trained and it.state.training is False) for it in uses)


def _is_placeholder(entry: Entry) -> bool:
    filled = kinds.name_of(entry.function) in ("full", "full_like", "new_full")
    given = leaves_in([entry.args, entry.kwargs])
    return filled and any(type(each) is float and math.isnan(each) for each in given)


def _results(entry: Entry) -> list[Result]:
    return [each for each in entry.references() if isinstance(each, Result)]


def _outside(entry: Entry) -> list[Any]:
    return [each for each in entry.references() if not isinstance(each, Result)]


def _looks_deliberate(plan: Plan, number: float) -> bool:
    """A placeholder full of NaN, the least of masked scores, or a best loss that began as Inf."""
    given = (leaf for each in plan.entries for leaf in leaves_in([each.args, each.kwargs]))
    if math.isnan(number):
        fed = {it.entry for each in plan.entries if _calls_model(each) for it in _results(each)}
        return any(_is_placeholder(each) for each in plan.entries if each not in fed)
    last = [each for each in plan.entries if not each.kind & kinds.READS][-1]
    extreme = kinds.name_of(function_of(last)) in ("min", "max", "amin", "amax", "__getitem__")
    return extreme and (number < 0 or any(type(it) is float and it == number for it in given))
