"""Runs a bad step again under the interpreter. A jaxpr has no Python effects to repeat."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import jaxpr_as_fun

from nanguard.backends.jax import _gate, _markers, _pairs
from nanguard.backends.jax._calls import Source, is_deleted
from nanguard.backends.jax._carried import Carried, loss_in
from nanguard.backends.jax._graph import Node, Values, bodies_of, inline
from nanguard.backends.jax._interpreter import Held, Interpreter, Place
from nanguard.backends.jax._plan import Plan
from nanguard.backends.jax._program import Program
from nanguard.backends.jax._recorder import Recorder
from nanguard.backends.jax._rewrite import Ledger, split_scan, split_while
from nanguard.backends.jax._station import Station
from nanguard.core.measurements import Role
from nanguard.core.monitor import Case
from nanguard.diagnosis.investigator import Replay
from nanguard.diagnosis.trace import Trace
from nanguard.guard.reachable import ReachableNames
from nanguard.guard.sandbox import ReplayEnd, StepInfo, replay_sandbox

_MOST_RECORDS = 200_000
_PRINTS = ("debug_callback", "debug_print")
_WRITES = ("io_callback", "swap", "addupdate")  # to the world, or to a `jax.Ref`
_ROLES = {_pairs.WEIGHT: "parameter", _pairs.MOMENT: "state", _pairs.BUFFER: "state"}


class _Replayer(Interpreter):
    """Ends at the first bad update of one station."""

    def __init__(self, station: Station | None, plan: Plan | None = None) -> None:
        super().__init__()
        self._station = station
        self._gates = {} if plan is None else {gate.node: gate for gate in plan.all_gates()}
        self.abandoned = False
        for each in () if plan is None else plan.walk():
            for node, bodies in each.bodies.items():
                test = [inline(bodies_of(node.eqn)[0])] if node.op == "while" else []
                self.graphs[node] = [*test, *(body.graph for body in bodies)]

    def primitive(self, node: Node, operands: list[Held], place: Place) -> list[Held]:
        if node.op in _WRITES or len(self.trace.records) > _MOST_RECORDS:
            self.abandoned = True
            raise ReplayEnd
        return [] if node.op in _PRINTS else super().primitive(node, operands, place)

    def marker(self, node: Node, operands: list[Held]) -> list[Held]:
        tag, gate = node.params["tag"], self._gates.get(node)
        if node.kind == _markers.ENTER and tag.station is self._station:
            self._end_if_bad([(Role.GRADIENT, each) for each in operands])
        if gate is None:
            return super().marker(node, operands)
        held = dict(zip(node.ins, operands, strict=True))
        if tag.station is self._station:
            suspects = [(Role.GRADIENT, held[slot]) for slot in gate.unclipped]
            for role, _, new, old in _gate.watched(gate):
                if role is not Role.WEIGHT and (old is None or held[old].value.stats.finite):
                    suspects.append((role, held[new]))
            self._end_if_bad(suspects)
        if all(held[slot].value.stats.finite for slot in gate.given.gradients):
            return [held[slot] for slot in (*gate.given.updates, *gate.given.new_state)]
        zeros = [np.zeros(slot.shape, slot.aval.dtype) for slot in gate.given.updates]
        return [*map(self.leaf, zeros), *(held[slot] for slot in gate.given.old_state)]

    def _end_if_bad(self, suspects: list[tuple[Role, Held]]) -> None:
        for role, each in suspects:
            self.trace.target(role, each.value)
        if _found(self.trace):
            raise ReplayEnd

    def result(self) -> Trace | None:
        return None if self.abandoned else self.finish()


def replay_for(
    program: Program,
    head: np.ndarray,
    args: list[Any],
    sources: list[Source],
    station: Station,
    case: Case,
) -> Replay | None:
    """None if the step cannot be run again."""
    of_gradients = any(f.role in (Role.LOSS, Role.GRADIENT) for f in case.evidence.all_faults())
    if of_gradients and not any(node.backward for node in program.plan.all_nodes()):
        usable = [each for each in sources if each.program is None or _usable(each.again)]
        return functools.partial(_replay_sources, usable) if usable else None
    if not _usable(args):
        return None

    def replay() -> Trace | None:
        with jax.debug_nans(False), jax.debug_infs(False):
            seeker = _Seeker(program, station, case.step)
            return _replay_plan(station, *seeker.seek(program.plan, head, args))

    return replay


def _usable(args: Sequence[Any]) -> bool:
    """Not donated, and all in this process."""
    lost = (each is None or is_deleted(each) for each in args)
    return not any(lost) and all(getattr(each, "is_fully_addressable", True) for each in args)


def _found(trace: Trace) -> bool:
    return not all(value.stats.finite for _, value in trace.targets)


def _replay_plan(station: Station | None, plan: Plan, args: Any, place: Place) -> Trace | None:
    replayer = _Replayer(station, plan)
    roles = {pair.old: _ROLES.get(pair.role) for pair in plan.pairs}
    for gate in plan.gates.values():
        weights = set(gate.given.params)
        roles.update((at, "parameter") for at, slot in enumerate(plan.graph.ins) if slot in weights)
    leaves = [
        replayer.leaf(array, roles.get(at) or "input", _pairs.dotted(slot.name))
        for at, (slot, array) in enumerate(zip(plan.graph.ins, args, strict=True))
    ]
    with contextlib.suppress(ReplayEnd):
        replayer.evaluate(plan.graph, leaves, place)
    return replayer.result()


def _replay_sources(sources: list[Source]) -> Trace | None:
    for source in sources:
        if source.program is not None:
            trace = _replay_plan(None, source.program.plan, source.again, Place())
        else:
            recorder = Recorder(replayer := _Replayer(None))
            with replay_sandbox(), recorder.recording():
                source.again()
            trace = replayer.result()
        if trace is None or _found(trace):
            return trace
    if trace is not None:
        trace.inexact = "which ended before the gradients were passed on to the optimizer"
    return trace


def replay_step(step: Callable[..., Any], state: Carried, args: Any, kwargs: Any) -> Trace | None:
    """For a fault that shows only in what a watched step returns. This repeats its Python."""
    habits = StepInfo(step)
    if habits.draws_data(args, kwargs):
        return None
    recorder = Recorder(replayer := _Replayer(None))
    state.set_variables(state.old)
    try:
        recorder.introduce(step, args, kwargs)
        again = Carried((args, kwargs), ReachableNames(step))
        with replay_sandbox(habits.random_state(args, kwargs)):
            with recorder.recording():
                again.after(step(*args, **kwargs))
            recorder.target(Role.LOSS, loss_in(again.result))
            spoiled = {fault.name for fault in again.faults()}
            named = zip(again.names, again.new, strict=True)
            recorder.target(Role.BUFFER, [new for name, new in named if name in spoiled])
    finally:
        state.set_variables(state.new)
    replayer.trace.inexact = "which may have seen other values of the step's globals"
    return replayer.result()


class _Seeker:
    """Runs compiled loops forward to the iteration that holds one step, to trace only that."""

    def __init__(self, program: Program, station: Station, step: int) -> None:
        self._program, self._station, self._step = program, station, step
        self._journal = list(program.layouts).index(station)

    def seek(self, plan: Plan, head: Any, args: Sequence[Any]) -> tuple[Plan, Any, Place]:
        if not self._program.loops:
            return plan, args, Place()
        return self._descend(plan, self._program.open(jax.numpy.asarray(head)), args, Place())

    def _descend(
        self, plan: Plan, ledger: Ledger, args: Any, place: Place
    ) -> tuple[Plan, Any, Place]:
        values = Values().put(plan.graph.ins, args)
        for node in () if plan.gates else plan.graph.nodes:
            operands = values.of(node.ins)
            if node.op in _PRINTS:
                continue
            if node.op in _WRITES:
                break
            if node.op not in ("scan", "while") or node not in plan.bodies:
                after, results = self._program.rewriter.apply(plan, node, ledger, operands)
                if self._passed(after):
                    break
            else:
                body = plan.bodies[node][0]
                for at, (before, given, after) in enumerate(
                    self._iterate(node, body, ledger, operands)
                ):
                    if self._passed(after):
                        within = place.within(f"in iteration {at} of the training loop")
                        return self._descend(body, before, given, within)
                after, results = self._program.rewriter.apply(plan, node, ledger, operands)
            ledger = after
            values.put(node.outs, results)
        return plan, args, place

    def _passed(self, ledger: Ledger) -> bool:
        return np.asarray(ledger.journals[self._journal].counters)[0] > self._step

    def _iterate(self, node: Node, body: Plan, ledger: Ledger, operands: Any) -> Iterator[Any]:
        """Each iteration's ledger and arguments, and the ledger after it."""
        advance = self._program.iteration(body)
        if node.op == "scan":
            consts, carry, xs = split_scan(node, operands)
            order = range(node.params["length"])[:: -1 if node.params["reverse"] else 1]
            items: Any = ([each[at] for each in xs] for at in order)
        else:
            tested, consts, carry = split_while(node, operands)
            test = jax.jit(jaxpr_as_fun(node.params["cond_jaxpr"]))
            items = iter(lambda: [] if test(*tested, *carry)[0].any() else None, None)
        for item in items:
            given = [*consts, *carry, *item]
            after, results = advance(ledger, given)
            yield ledger, given, after
            ledger, carry = after, results[: len(carry)]
