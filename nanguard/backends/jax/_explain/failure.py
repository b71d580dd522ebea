"""Explains a NaN that is no bad update: it made a check raise, or spoiled an evaluation."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile.graph import CALLBACKS, Node, calls_back
from nanguard.backends.jax._compile.plan import JaxprPlan
from nanguard.backends.jax._explain.replay import Replayer, arguments_for, usable
from nanguard.backends.jax._explain.values import Place, Run, TracedArray
from nanguard.backends.jax._thread import own_calls
from nanguard.core.measurements import Fault, Measurements, Role
from nanguard.diagnosis import limits
from nanguard.diagnosis.trace import Trace, Value
from nanguard.guard.interfaces import Replayable
from nanguard.guard.replay.sandbox import ReplayEnd
from nanguard.guard.supervisor import Supervisor
from nanguard.reporting.console import say
from nanguard.reporting.reporter import Batch


class _CheckFinder(Replayer):
    """Ends before the first callback that a NaN leads to, so that it does not raise again."""

    def __init__(self, plan: JaxprPlan) -> None:
        super().__init__(None, plan)
        self._tests: list[Value] = []  # of the running branches that hold a callback

    def step(self, node: Node, operands: list[TracedArray], place: Place) -> Run:
        is_check = node.op == "cond" and calls_back(node.eqn)
        if is_check:
            self._tests.append(operands[0].value)
        elif node.op in CALLBACKS:
            suspects = [each.value for each in operands if each.value.stats.nan]
            suspects = _tested_by(self._tests[-1]) if self._tests else suspects
            for value in suspects:
                self.trace.target(Role.CHECK, value)
            if suspects or (self._tests and node.outs):
                raise ReplayEnd
        results = yield from super().step(node, operands, place)
        if is_check:
            self._tests.pop()
        return results

    def marker(self, node: Node, operands: list[TracedArray]) -> list[TracedArray]:
        results = super().marker(node, operands)
        self.trace.targets.clear()  # A bad loss proves nothing about the error.
        return results


def _tested_by(flag: Value) -> list[Value]:
    """The non-finite numbers that a flag was computed from."""
    found, seen, pending = [], {flag}, [flag]
    while pending:
        record = pending.pop().producer
        for value in () if record is None else record.inputs:
            if value.dtype is None and value not in seen:
                seen.add(value)
                pending.append(value)
            elif value.marks is not None and value.role != "constant" and record is not None:
                # Elsewhere, an Inf is more likely to be a mask.
                found += [value] if value.stats.nan or record.name in ("is_finite", "eq") else []
    return found


@dataclass
class _Recorded(Replayable):
    trace: Trace
    data: Batch

    def recorded(self) -> Trace:
        return self.trace

    def batch(self) -> Batch:
        return self.data


def is_from_callback(error: Exception) -> bool:
    return "callback" in str(error).lower()


def explain_failure(
    supervisor: Supervisor, plan: JaxprPlan, args: Sequence[Any], error: Exception
) -> None:
    """Reports the error of a compiled call if a NaN caused it, as with `equinox.error_if`."""
    if not (is_from_callback(error) and supervisor.policy.replay and usable(args)):
        return
    finder = _CheckFinder(plan)
    with supervisor.warn_on_error("the diagnosis"), own_calls(), _versions.unrestricted():
        slow = f"looking for a NaN behind the error, for {limits.TIME_LIMIT:g} seconds at most"
        with contextlib.suppress(ReplayEnd, limits.Abandoned), limits.limited(lambda: say(slow)):
            finder.evaluate(plan.graph, arguments_for(finder, plan, args), Place())
        bad = [value for role, value in finder.trace.targets if role is Role.CHECK]
        if bad:
            seen = Measurements(faults=[Fault(Role.CHECK, "the checked value", bad[0].stats)])
            source = _Recorded(finder.finish(), _data(plan, args))
            supervisor.notice("a check in a compiled function failed on NaN or Inf", seen, source)


@dataclass
class EvaluationReplay(Replayable):
    """Shows the non-finite results of a call that trains nothing."""

    plan: JaxprPlan
    args: Sequence[Any]
    bad: Sequence[int]  # among the results
    weights: Sequence[int]  # among the arguments

    def batch(self) -> Batch:
        return tuple(each for at, each in enumerate(self.args) if at not in self.weights), {}

    def can_replay(self) -> bool:
        return usable(self.args)

    def replay(self) -> Trace | None:
        replayer, roles = Replayer(None, self.plan), dict.fromkeys(self.weights, "parameter")
        with contextlib.suppress(ReplayEnd), _versions.on_mesh_of(self.args):
            leaves = arguments_for(replayer, self.plan, self.args, roles)
            results = replayer.evaluate(self.plan.graph, leaves, Place())
            for at in self.bad:
                replayer.trace.target(Role.LOSS, results[at].value)
        return replayer.result()


def _data(plan: JaxprPlan, args: Sequence[Any]) -> Batch:
    state = {pair.old for pair in plan.pairs}
    return tuple(each for at, each in enumerate(args) if at not in state), {}
