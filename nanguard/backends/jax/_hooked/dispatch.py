"""Takes one call of a guarded program: prepares it and starts it. `calls.py` reads it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import jax

from nanguard.backends.jax import _internals, _versions
from nanguard.backends.jax._compile import markers
from nanguard.backends.jax._compile.graph import markers_in
from nanguard.backends.jax._compile.pairs import dotted
from nanguard.backends.jax._compile.program import Program, RewriteError, is_guarded_form
from nanguard.backends.jax._compile.rewrite import covers
from nanguard.backends.jax._explain.failure import explain_failure, is_from_callback
from nanguard.backends.jax._explain.labels import label_arguments
from nanguard.backends.jax._explain.trial import remember_call
from nanguard.backends.jax._hooked import calls
from nanguard.backends.jax._hooked.evaluation import Evaluation, is_evaluation
from nanguard.backends.jax._leaves import is_deleted, is_inexact
from nanguard.backends.jax._protect.by_hand import guard_if_training
from nanguard.backends.jax._protect.optimizer import Model, ProtectedOptimizer
from nanguard.backends.jax._protect.snapshot import capture
from nanguard.backends.jax._protect.update import UpdateTag
from nanguard.backends.jax._supervisor import JaxSupervisor
from nanguard.backends.jax._thread import (
    GradientCall,
    WatchedCall,
    place_among_last_results,
    remember,
    thread,
)
from nanguard.core import decision
from nanguard.core.incident import printable
from nanguard.core.scan import scan
from nanguard.guard.losses import loss_value
from nanguard.guard.step import replaying
from nanguard.guard.supervisor import Supervisor
from nanguard.reporting.console import say

_JIT_OPTIONS = ("donated_invars", "in_shardings", "out_shardings", "in_layouts", "out_layouts")

_programs: weakref.WeakKeyDictionary[Any, dict[Any, Program | None]] = weakref.WeakKeyDictionary()


def runner_for(
    parameters: dict[str, Any], args: Sequence[Any] = (), *call: Any
) -> _internals.Runner | None:
    """What runs a `jit` equation with these parameters; None if JAX may run it as it is."""
    if parameters["name"] == _internals.PROBE_NAME:
        return lambda: [True]
    jaxpr = parameters["jaxpr"]
    # A jaxpr of "high" types comes here again once JAX has lowered them to arrays.
    if _versions.is_high(jaxpr):
        return None
    evaluates = False
    if markers.ACTIVE.isdisjoint(markers_in(jaxpr)):
        if JaxSupervisor.installed is None or thread.in_own_call or replaying():
            return None
        if jaxpr not in _programs:
            evaluates = is_evaluation(parameters, args)
            if not evaluates and markers.CHECK not in markers_in(jaxpr):
                return None
    elif is_guarded_form(jaxpr):
        return None
    known = _programs.setdefault(jaxpr, {})
    key = tuple(map(parameters.__getitem__, _JIT_OPTIONS))
    if key not in known:
        known[key] = None
        try:
            installed = JaxSupervisor.installed
            holds = installed is not None and installed.policy.action != "warn"
            known[key] = made = Program(parameters, holds_statistics=holds)
            made.evaluates = evaluates
            remember_call(made, parameters, call)
            label_arguments(made, args)
            _say_what_is_left_out(made)
        except Exception as error:
            _give_up(markers.OPTIMIZER in markers_in(jaxpr), False, error)
    program = known[key]
    return None if program is None or program.unguarded else functools.partial(_call, program)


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


def _call(program: Program, *given: Any) -> list[Any] | None:
    args, optimizers = list(given), program.updated
    if optimizers or program.donated or not (program.layouts or program.losses):
        calls.settle_before(program)
    for supervisor in program.supervisors:
        supervisor.raise_postponed()
    earlier = [] if program.losses else _gradient_calls_for(list(program.layouts))
    if program.carries_weights:
        _prepare_state(program, args)
    elif program.loops:  # It makes its own weights, as one trial of a sweep does.
        for optimizer in optimizers:
            optimizer.start_model(Model())
    fed_back = [at for at in program.data if place_among_last_results(args[at]) is not None]
    spoiled = _say_if_spoiled(program, args, fed_back) if fed_back else {}
    losses, loss_on_device = _losses_so_far(program, earlier, args)
    head = program.head(losses)
    was_own, thread.in_own_call = thread.in_own_call, True
    try:
        with _versions.unrestricted():
            *results, record = program.run(head, loss_on_device, *args)
            if optimizers and not program.has_run:  # A lack of memory may show only then.
                record.block_until_ready()
    except RewriteError as error:
        _drop_checks(program, error.__cause__ or error)
        return None
    except Exception as error:
        if (plain := _try_without_checks(program, args, error)) is not None:
            return plain
        if (supervisor := _supervisor_of(program)) is not None:
            explain_failure(supervisor, program.plan, args, error)
        raise
    finally:
        thread.in_own_call = was_own
    program.has_run = True
    if not optimizers:
        return _after_gradients(program, args, results, record)

    thread.gradient_calls.clear()
    if not program.only_zeroes:
        thread.updates_made += 1
        thread.unguarded_gradients.clear()
    call = calls.Call(program, head, args, earlier, results, record)
    call.spoiled = spoiled
    if fed_back or _must_wait(program, earlier):
        call.finish()
    else:
        call.postpone()
    for optimizer, places in program.weights.items():
        if places:
            optimizer.model.follow(results[program.state[next(iter(places.values()))].new])
    thread.last_unpaired = {
        id(results[at]): (at, weakref.ref(results[at])) for at in program.unpaired
    }
    return results


def _try_without_checks(program: Program, args: list[Any], error: Exception) -> list[Any] | None:
    """The results of a first call that XLA could not compile or fit, if the checks were why."""
    if program.has_run or is_from_callback(error) or any(map(is_deleted, args)):
        return None
    try:
        with _versions.unrestricted():
            results = jax.block_until_ready(program.run_plain(None, None, *args))[:-1]
    except Exception:
        return None
    _drop_checks(program, error)
    return list(results)


def _drop_checks(program: Program, error: BaseException) -> None:
    program.unguarded = True
    firm = any(not gate.tag.tentative for gate in program.plan.all_gates())
    _give_up(firm, bool(program.updated), error)


def _must_wait(program: Program, earlier: list[GradientCall]) -> bool:
    """Whether the script must not go on before the host has seen how the step went."""
    if program.loses_results or thread.held_stops is not None:
        return True
    # Without the weights, the host may have to undo the step, or to call the loss function again.
    if not program.carries_weights and (
        WatchedCall.running() is not None or any(each.program is None for each in earlier)
    ):
        return True
    for optimizer in program.updated:
        policy, supervisor = optimizer.policy, optimizer.supervisor
        may_stop = policy.action == "raise" or policy.patience == 1
        may_stop |= policy.max_bad_fraction * decision.WINDOW < 1
        may_stop |= program.loops and not supervisor.automatic
        if may_stop or optimizer.tracker.bad_steps or not optimizer.has_run:
            return True
    return False


def _prepare_state(program: Program, args: list[Any]) -> None:
    for optimizer in program.updated:
        tracker = optimizer.tracker
        if optimizer.policy.rollbacks:
            places = [pair.old for pair in program.state]
            calls.roll_back(program, args, places)
            tracker.snapshot_if_due(functools.partial(capture, [args[at] for at in places]))
        if not tracker.step:
            calls.note_weights(optimizer, program, args)


def _say_if_spoiled(program: Program, args: list[Any], fed_back: list[int]) -> dict[int, str]:
    """The results of a skipped step that come back non-finite, by their place among `args`."""
    skipped = [each.optimizer for each in thread.last_updates if each.optimizer.tracker.skipped]
    names = {
        at: dotted(program.plan.graph.ins[at].name) or "a result" for at in fed_back if skipped
    }
    spoiled = {at: name for at, name in names.items() if scan(args[at]).nan}
    for name in spoiled.values():
        skipped[0].supervisor.say_once(
            ("carried", name),
            f"{name} comes from a skipped step and holds NaN, which a skip does not hold back. "
            f"Later steps will be bad too; pass on jnp.nan_to_num({name}), or reset it",
        )
    return spoiled


def _after_gradients(program: Program, args: list[Any], results: list[Any], record: Any) -> Any:
    """Remembers a call that has no update, for the update that may follow."""
    supervisor = _supervisor_of(program)
    if not program.losses:
        if supervisor is not None and not program.layouts:
            Evaluation(supervisor, program, args, [*results, record]).postpone()
        return results
    weight = next((each for each in args if is_inexact(each)), None)
    call = GradientCall(
        program.losses, lambda: program.read(record).loss, weight, program, args, record
    )
    if program.may_raise and supervisor is not None:
        try:
            record.block_until_ready()
        except Exception as error:
            explain_failure(supervisor, program.plan, args, error)
    remember(call)
    for tag, weights, places in program.plan.returned if JaxSupervisor.installed else ():
        gradients = guard_if_training(
            tag, [args[at] for at in weights], [results[at] for at in places]
        )
        for at, gradient in zip(places, gradients, strict=True):
            results[at] = gradient
    return results


def _supervisor_of(program: Program) -> Supervisor | None:
    return next(iter(program.supervisors), JaxSupervisor.installed)


def _say_what_is_left_out(program: Program) -> None:
    supervisor = _supervisor_of(program)
    if supervisor is not None and program.hidden_in:
        supervisor.say_once(
            "hidden",
            f"an optimizer runs inside a {program.hidden_in} in {program.name}. Its bad updates "
            "are skipped, but they are not reported, and other state is not put back",
        )
    if supervisor is not None and program.trains_refs:
        supervisor.say_once(
            "refs",
            f"{program.name} takes gradients and writes to a jax.Ref. If that is an update written "
            "by hand, it is not protected; one by optax is",
        )


def _give_up(has_optimizer: bool, has_gates: bool, error: BaseException) -> None:
    """JAX then runs the function as it is, where an optimizer still withholds a bad update."""
    outcome = "Its update is written by hand, and is not protected"
    if has_optimizer:
        outcome = (
            "Its bad updates are skipped, but they are not reported, and other state is not put "
            "back; protection goes on"
        )
    if has_optimizer or has_gates:
        reason = f"{type(error).__name__}: {str(error)[:300]}"
        say(printable(f"a step could not be run with its checks ({reason}). {outcome}"))


def _gradient_calls_for(optimizers: list[ProtectedOptimizer]) -> list[GradientCall]:
    return [
        call
        for call in thread.gradient_calls
        if any(covers(loss, optimizer) for loss in call.shapes for optimizer in optimizers)
    ]


def _losses_so_far(
    program: Program, earlier: list[GradientCall], args: list[Any]
) -> tuple[list[float], Any]:
    """The losses that the script has observed, or else that of the last gradient call.

    That one stays on the device where it can, in its call's record.
    """
    losses: list[float] = []
    for supervisor in program.supervisors:
        taken = supervisor.observed.take(supervisor)
        losses += taken
        # Without `jit`, one program mends the gradients, and the next needs the losses again.
        for each in () if program.updated else taken:
            supervisor.observed.add(each)
    if losses or not earlier:
        return losses, None
    record = earlier[-1].record
    if record is not None and _can_join(record, args):
        return [], record
    loss = earlier[-1].loss()
    return [] if loss is None else [loss], None


def _can_join(array: jax.Array, args: list[Any]) -> bool:
    """Whether a jitted call with these arguments can take the array too."""
    if not array.committed:
        return True
    placed = next((each for each in args if getattr(each, "committed", False)), None)
    meshes = [getattr(getattr(each, "sharding", None), "mesh", None) for each in (array, placed)]
    return placed is not None and placed.devices() == array.devices() and meshes[0] == meshes[1]
