"""Runs a bad step again under the interpreter. A jaxpr has no Python effects to repeat."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from nanguard.backends.jax import _versions
from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._compile.graph import Node, bodies_of, inline, is_output, writes
from nanguard.backends.jax._compile.pairs import BUFFER, MOMENT, WEIGHT, dotted
from nanguard.backends.jax._compile.plan import JaxprPlan
from nanguard.backends.jax._compile.program import Program
from nanguard.backends.jax._explain.interpreter import Interpreter
from nanguard.backends.jax._explain.loops import Seeker, entering
from nanguard.backends.jax._explain.recorder import JaxRecorder
from nanguard.backends.jax._explain.trial import edited, retraced
from nanguard.backends.jax._explain.values import Place, TracedArray
from nanguard.backends.jax._leaves import is_deleted
from nanguard.backends.jax._protect.carried import CarriedState, loss_in
from nanguard.backends.jax._protect.optimizer import ProtectedOptimizer
from nanguard.backends.jax._protect.suspects import watched
from nanguard.backends.jax._thread import GradientCall
from nanguard.core.incident import Diagnosis
from nanguard.core.measurements import Role
from nanguard.core.pending import PendingIncident
from nanguard.diagnosis.trace import Trace
from nanguard.guard.interfaces import Replayable
from nanguard.guard.replay.reachable import ReachableNames
from nanguard.guard.replay.sandbox import ReplayEnd, StepInfo, replay_sandbox
from nanguard.guard.step import StepCall
from nanguard.remedies.trial import Trial
from nanguard.reporting.reporter import Batch

_MOST_RECORDS = 200_000
_ROLES = {WEIGHT: "parameter", MOMENT: "state", BUFFER: "state"}


class Replayer(Interpreter):
    """An interpreter that ends at the first bad update of one optimizer."""

    def __init__(self, optimizer: ProtectedOptimizer | None, plan: JaxprPlan | None = None) -> None:
        super().__init__(None if plan is None else plan.caller)
        self._optimizer = optimizer
        self._gates = {} if plan is None else {gate.node: gate for gate in plan.all_gates()}
        self.abandoned = False
        for gate in self._gates.values():
            if optimizer in (None, gate.tag.optimizer):
                self.trace.runs = gate.given.gradients[0].shape[: gate.lanes]
        for each in () if plan is None else plan.walk():
            for node, bodies in each.bodies.items():
                test = [inline(bodies_of(node.eqn)[0])] if node.op == "while" else []
                self.graphs[node] = [*test, *(body.graph for body in bodies)]

    def primitive(self, node: Node, operands: list[TracedArray], place: Place) -> list[TracedArray]:
        if is_output(node.eqn):
            return []
        if writes(node.eqn) or len(self.trace.records) > _MOST_RECORDS:
            self.abandoned = True
            raise ReplayEnd
        return super().primitive(node, operands, place)

    def marker(self, node: Node, operands: list[TracedArray]) -> list[TracedArray]:
        tag, gate = node.params["tag"], self._gates.get(node)
        if node.kind == markers.ENTER and tag.optimizer is self._optimizer:
            self._end_if_bad([(Role.GRADIENT, each) for each in operands[: tag.sizes[0]]])
        if gate is None:
            return super().marker(node, operands)
        held = dict(zip(node.ins, operands, strict=True))
        if tag.optimizer is self._optimizer:
            suspects = [(Role.GRADIENT, held[slot]) for slot in gate.unclipped]
            for role, _, new, old, _ in watched(gate):
                if role is not Role.WEIGHT and (old is None or held[old].value.stats.finite):
                    suspects.append((role, held[new]))
            self._end_if_bad(suspects)
        if all(held[slot].value.stats.finite for slot in gate.given.gradients):
            return [held[slot] for slot in (*gate.given.updates, *gate.given.new_state)]
        zeros = [np.zeros(slot.shape, slot.aval.dtype) for slot in gate.given.updates]
        return [*map(self.leaf, zeros), *(held[slot] for slot in gate.given.old_state)]

    def _end_if_bad(self, suspects: list[tuple[Role, TracedArray]]) -> None:
        for role, each in suspects:
            self.trace.target(role, each.value)
        if _found(self.trace):
            raise ReplayEnd

    def result(self) -> Trace | None:
        return None if self.abandoned else self.finish()


@dataclass(eq=False)
class ProgramReplay(Replayable):
    """Shows one incident of a compiled call."""

    program: Program
    head: np.ndarray
    args: list[Any]  # None for those that were donated
    gradient_calls: list[GradientCall]
    optimizer: ProtectedOptimizer
    pending: PendingIncident
    data: Batch
    spoiled: Collection[int] = ()  # the arguments that an earlier skipped step has left non-finite
    saw_later_data: bool = False  # whether the script may have written to a NumPy argument since

    def batch(self) -> Batch:
        return self.data

    def can_replay(self) -> bool:
        return bool(self._repeatable()) if self._arose_earlier() else usable(self.args)

    def replay(self) -> Trace | None:
        if self._arose_earlier():
            return _replay_gradient_calls(self._repeatable())
        with jax.debug_nans(False), jax.debug_infs(False), _versions.on_mesh_of(self.args):
            trace = self._replay_bad_step()
        if trace is not None and self.saw_later_data:
            trace.inexact = "which read the step's NumPy arguments one step later"
        return trace

    def _replay_bad_step(self) -> Trace | None:
        """In a loop, only the bad iteration is traced, after what made a NaN that it was given."""
        program = self.program
        if program.loops and any(writes(node.eqn) for node in program.plan.graph.nodes):
            return None
        levels = Seeker(program, self.optimizer, self.pending.step).seek(self.head, self.args)
        replayer = Replayer(self.optimizer, program.plan)
        with contextlib.suppress(ReplayEnd):
            leaves = None
            for level, inner in zip(levels, [*levels[1:], None], strict=True):
                state = dict.fromkeys(self.spoiled if level is levels[0] else (), "state")
                fresh = arguments_for(replayer, level.plan, level.args, state)
                leaves = [old or new for old, new in zip(leaves or fresh, fresh, strict=True)]
                if inner is None:
                    replayer.evaluate(level.plan.graph, leaves, level.place)
                else:
                    leaves = entering(replayer, level, leaves, inner)
        return replayer.result()

    def rerun(self, trial: Trial) -> Trace | None:
        if not self._arose_earlier():
            program = retraced(self.program, self.args, trial)
            return None if program is None else replace(self, program=program).replay()
        calls = self._repeatable()
        for at, call in enumerate(calls):
            if call.program is not None:
                calls[at] = call._replace(program=retraced(call.program, call.again, trial))
                if calls[at].program is None:
                    return None
        with edited(trial):
            return _replay_gradient_calls(calls)

    def complete(self, diagnosis: Diagnosis) -> Diagnosis:
        """A sharded `jit` computes as one device, so only the rows can tell which is at fault."""
        for sharding, shape in self.program.splits(self.args):
            if diagnosis.rows and shape[0] == diagnosis.batch_size:
                parts = [
                    range(shape[0])[at[0]] for at in sharding.devices_indices_map(shape).values()
                ]
                at_fault = [diagnosis.rows[0] in part for part in parts]
                self.pending.measurements.origin = at_fault.index(True)
                break
        return diagnosis

    def _arose_earlier(self) -> bool:
        """Whether the loss or the gradients are bad, and were computed by another call."""
        roles = {fault.role for fault in self.pending.measurements.all_faults()}
        return bool(roles & {Role.LOSS, Role.GRADIENT}) and not self.program.differentiates

    def _repeatable(self) -> list[GradientCall]:
        calls = [each for each in self.gradient_calls if each.again is not None]
        return [each for each in calls if each.program is None or usable(each.again)]


class StepReplay(Replayable):
    """Shows a fault that is only in what a watched step returns. This repeats the step's Python."""

    def __init__(self, call: StepCall, state: CarriedState, undoable: bool) -> None:
        self._call, self._state = call, state
        self.undoable = undoable  # whether the state from before the step is at hand

    def batch(self) -> Batch:
        return surviving_arguments(self._call)

    def can_replay(self) -> bool:
        return self.undoable

    def replay(self) -> Trace | None:
        return _replay_step(self._call.function, self._state, self._call.args, self._call.kwargs)

    def rerun(self, trial: Trial) -> Trace | None:
        with edited(trial):
            return self.replay()


def surviving_arguments(call: StepCall) -> Batch:
    """The arguments of a call, with None for those that were donated."""

    def alive(value: Any) -> Any:
        return None if any(map(is_deleted, jax.tree.leaves(value))) else value

    return tuple(map(alive, call.args)), {name: alive(each) for name, each in call.kwargs.items()}


def usable(args: Sequence[Any]) -> bool:
    """Not donated, no `jax.Ref` that the step may have written to, and all in this process."""
    lost = (it is None or is_deleted(it) or type(it).__name__.endswith("Ref") for it in args)
    return not any(lost) and all(getattr(each, "is_fully_addressable", True) for each in args)


def _found(trace: Trace) -> bool:
    return not all(value.stats.finite for _, value in trace.targets)


def _replay_plan(
    optimizer: ProtectedOptimizer | None, plan: JaxprPlan, args: Any, place: Place
) -> Trace | None:
    replayer = Replayer(optimizer, plan)
    leaves = arguments_for(replayer, plan, args)
    with contextlib.suppress(ReplayEnd):
        replayer.evaluate(plan.graph, leaves, place)
    return replayer.result()


def arguments_for(
    replayer: Replayer, plan: JaxprPlan, args: Any, known: Mapping[int, str] | None = None
) -> list[TracedArray]:
    """The arguments as leaves of the trace. `known` has the roles that the plan does not show."""
    roles = {pair.old: _ROLES.get(pair.role) for pair in plan.pairs} | dict(known or {})
    for gate in plan.gates.values():
        weights = set(gate.given.params)
        roles.update((at, "parameter") for at, slot in enumerate(plan.graph.ins) if slot in weights)
    return [
        replayer.leaf(array, roles.get(at) or "input", dotted(slot.name) or slot.label)
        for at, (slot, array) in enumerate(zip(plan.graph.ins, args, strict=True))
    ]


def _replay_gradient_calls(calls: list[GradientCall]) -> Trace | None:
    for call in calls:
        if call.program is not None:
            trace = _replay_plan(None, call.program.plan, call.again, Place())
        else:
            recorder = JaxRecorder(replayer := Replayer(None))
            with replay_sandbox(), recorder:
                call.again()
            trace = None if recorder.failed else replayer.result()
        if trace is None or _found(trace):
            return trace
    if trace is not None:
        trace.inexact = "which ended before the gradients were passed on to the optimizer"
    return trace


def _replay_step(
    step: Callable[..., Any], state: CarriedState, args: Any, kwargs: Any
) -> Trace | None:
    info = StepInfo(step)
    if info.draws_data(args, kwargs):
        return None
    recorder = JaxRecorder(replayer := Replayer(None))
    state.set_variables(state.old)
    try:
        recorder.introduce(step, args, kwargs)
        again = CarriedState((args, kwargs), ReachableNames(step))
        with replay_sandbox(info.random_state(args, kwargs)):
            with recorder:
                again.after(step(*args, **kwargs))
            recorder.target(Role.LOSS, loss_in(again.result))
            spoiled = {fault.name for fault in again.faults()}
            named = zip(again.names, again.new, strict=True)
            recorder.target(Role.BUFFER, [new for name, new in named if name in spoiled])
    finally:
        state.set_variables(state.new)
    replayer.trace.inexact = "which may have seen other values of the step's globals"
    return None if recorder.failed else replayer.result()
