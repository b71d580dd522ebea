"""Takes one call of a guarded program: runs it, reads its journals, reports and recovers."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from nanguard.backends.jax import _internals, _versions
from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._compile.graph import markers_in
from nanguard.backends.jax._compile.program import Program
from nanguard.backends.jax._compile.rewrite import covers
from nanguard.backends.jax._explain.replay import ProgramReplay, surviving_arguments
from nanguard.backends.jax._leaves import is_deleted, is_inexact
from nanguard.backends.jax._protect import measure
from nanguard.backends.jax._protect.optimizer import ProtectedOptimizer
from nanguard.backends.jax._protect.snapshot import capture
from nanguard.backends.jax._protect.update import UpdateTag
from nanguard.backends.jax._thread import (
    GradientCall,
    UpdateCall,
    WatchedCall,
    place_among_last_results,
    remember,
    report,
    thread,
)
from nanguard.core.incident import NonFiniteError
from nanguard.core.journal import Journal
from nanguard.core.measurements import Role
from nanguard.core.pending import PendingIncident
from nanguard.core.stats import Stats
from nanguard.guard.journal_reader import JournalReader
from nanguard.guard.losses import loss_value
from nanguard.guard.step import replaying
from nanguard.guard.supervisor import Report
from nanguard.reporting.reporter import Batch

_JIT_OPTIONS = ("donated_invars", "in_shardings", "out_shardings", "in_layouts", "out_layouts")

_programs: weakref.WeakKeyDictionary[Any, dict[Any, Program]] = weakref.WeakKeyDictionary()


def runner_for(parameters: dict[str, Any]) -> _internals.Runner | None:
    """What runs a `jit` equation with these parameters; None if JAX may run it as it is."""
    if parameters["name"] == _internals.PROBE_NAME:
        return lambda: [True]
    jaxpr = parameters["jaxpr"]
    # A jaxpr of "high" types comes here again once JAX has lowered them to arrays.
    if markers.ACTIVE.isdisjoint(markers_in(jaxpr)) or _versions.is_high(jaxpr):
        return None
    known = _programs.setdefault(jaxpr, {})
    key = tuple(map(parameters.__getitem__, _JIT_OPTIONS))
    program = known.get(key) or known.setdefault(key, Program(parameters))
    return functools.partial(_call, program)


@markers.marker.def_impl
def _run_marker(*operands: Any, kind: str, tag: Any, lanes: int) -> list[Any]:
    """Runs a marker outside `jit`. One that has work to do becomes a program of its own."""
    if kind == markers.LOSS and tag is None and not replaying():  # observed under an eager `vmap`
        loss = functools.partial(loss_value, operands[0])
        thread.gradient_calls.append(GradientCall([None], loss, None, None, None))
    idle = kind not in (markers.ENTER, markers.LEAVE) or tag.tentative or replaying()
    if idle or (kind == markers.ENTER and not tag.optimizer.mends_gradients):
        return markers.passed_on(operands, kind, tag)
    with jax.disable_jit(False):
        return _compiled_marker(kind, tag, lanes)(*operands)


@functools.lru_cache(maxsize=32)
def _compiled_marker(kind: str, tag: UpdateTag, lanes: int) -> Any:
    def update(*operands: Any) -> list[Any]:
        return markers.marker.bind(*operands, kind=kind, tag=tag, lanes=lanes)

    return jax.jit(update)


def _call(program: Program, *args: Any) -> list[Any]:
    optimizers = program.updated
    earlier = [] if program.losses else _gradient_calls_for(list(program.layouts))
    if program.carries_weights:
        for optimizer in optimizers:
            optimizer.tracker.snapshot_if_due(
                lambda: capture([args[pair.old] for pair in program.state])
            )
    head = program.head(_losses_so_far(program, earlier))
    results, journals, totals = program.run(head, *args)
    if not optimizers:
        if program.losses:
            weight = next((each for each in args if is_inexact(each)), None)
            mean = functools.partial(_mean_loss, totals)
            remember(GradientCall(program.losses, mean, weight, program, args))
        return results

    thread.gradient_calls.clear()
    thread.last_updates = updates = []
    incidents = []
    for optimizer, written in zip(optimizers, journals, strict=False):
        found = _read(optimizer, program, written, totals)
        updates.append(UpdateCall(optimizer, program, not found))
        for pending in found:
            incidents.append((optimizer, pending))
    if (watched := WatchedCall.running()) is not None:
        watched.updates += tuple(updates)
    if incidents:
        before = _before_donation(program, args, results)
        batch = surviving_arguments(watched) if watched else _data_among(program, before)
        reports = [
            Report(
                optimizer.supervisor,
                pending,
                ProgramReplay(program, head, before, earlier, optimizer, pending, batch),
            )
            for optimizer, pending in incidents
        ]
        _recover(program, args, results, reports)
    thread.last_unpaired = {
        id(results[at]): (at, weakref.ref(results[at])) for at in program.unpaired
    }
    return results


def _gradient_calls_for(optimizers: list[ProtectedOptimizer]) -> list[GradientCall]:
    return [
        call
        for call in thread.gradient_calls
        if any(covers(loss, optimizer) for loss in call.shapes for optimizer in optimizers)
    ]


def _losses_so_far(program: Program, earlier: list[GradientCall]) -> list[float]:
    """The losses that the script has observed, or else that of the last gradient call."""
    losses = []
    for supervisor in program.supervisors:
        taken = supervisor.observed.take(supervisor)
        losses += taken
        # Without `jit`, one program mends the gradients, and the next needs the losses again.
        for each in () if program.updated else taken:
            supervisor.observed.add(each)
    if losses or not earlier:
        return losses
    loss = earlier[-1].loss()
    return [] if loss is None else [loss]


def _mean_loss(totals: Any) -> float | None:
    total, count, _ = np.asarray(totals).tolist()
    return total / count if count else None


def _read(
    optimizer: ProtectedOptimizer, program: Program, written: Journal, totals: Any
) -> list[PendingIncident]:
    """Waits for the step, which is the one host sync of a call, and returns its incidents."""
    tracker = optimizer.tracker
    optimizer.has_run, tracker.changed = True, False
    counters, state, steps = map(np.asarray, written[:3])
    incidents = np.asarray(written.incidents) if counters[1] else None
    reader = JournalReader(tracker, program.layouts[optimizer])
    found = reader.read(Journal(counters, state, steps, incidents))
    for pending in found:
        seen = pending.measurements
        if optimizer.supervisor.distributed():
            seen.origin = seen.origin or 0  # so that one process speaks for all
        # The journal says that a loss scale has collapsed, but has no room for its value.
        seen.faults = [
            each._replace(stats=Stats(absmax=float(np.asarray(totals)[2])))
            if each.role is Role.SCALE
            else each
            for each in seen.faults
        ]
    return found


def _recover(
    program: Program, args: Sequence[Any], results: list[Any], reports: list[Report]
) -> None:
    """Reports the incidents, and changes `results` to what a skip or a rollback returns."""
    try:
        report(reports)
    except NonFiniteError as stop:
        for pair in program.plan.pairs:
            if is_deleted(args[pair.old]):
                _versions.revive(args[pair.old], results[pair.new])
        raise stop.with_traceback(None) from None
    if not program.loops and any(each.tracker.skipped for each in program.updated):
        _put_back_what_was_fed_back(program, args, results)
    for optimizer in program.updated if program.carries_weights else ():
        if (snapshot := optimizer.take_restored()) is not None:
            restored = snapshot.replace([results[pair.new] for pair in program.state])
            for pair, value in zip(program.state, restored, strict=True):
                results[pair.new] = value


def _before_donation(program: Program, args: Sequence[Any], results: list[Any]) -> list[Any]:
    """Each argument as it was, or None. A skip has returned the donated state unchanged."""
    skipped = not program.loops and all(each.tracker.skipped for each in program.updated)
    returned = {pair.old: results[pair.new] for pair in program.state} if skipped else {}
    return [returned.get(at) if is_deleted(each) else each for at, each in enumerate(args)]


def _data_among(program: Program, args: list[Any]) -> Batch:
    state = {pair.old for pair in program.state}
    data = (each for at, each in enumerate(args) if at not in state)
    return tuple(data) if program.carries_weights else (), {}


def _put_back_what_was_fed_back(program: Program, args: Sequence[Any], results: list[Any]) -> None:
    """A result that the last call returned and this one took is state, whatever its jaxpr says."""
    for old in args:
        at = place_among_last_results(old)
        if at is None or at not in program.unpaired or is_deleted(old):
            continue
        # A scalar may be the clock that picks the data, and so goes on if it can.
        new = results[at]
        if new.shape == old.shape and (old.ndim or measure.spoiled(new, old)):
            results[at] = old
