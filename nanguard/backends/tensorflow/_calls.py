"""The hooks around `tf.function`: the host's part before and after a compiled step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow import _internals
from nanguard.backends.tensorflow._explain import tracing
from nanguard.backends.tensorflow._explain.batches import (
    BatchVariables,
    FirstBadCall,
    FunctionCall,
    can_keep,
)
from nanguard.backends.tensorflow._explain.replay import as_traced, running_replay
from nanguard.backends.tensorflow._graph_facts import (
    GraphFacts,
    current_facts,
    facts_of,
    find_unseen_writes,
    note,
)
from nanguard.backends.tensorflow._listeners import announce
from nanguard.backends.tensorflow._optimizers import by_hand, compiled_by_hand
from nanguard.backends.tensorflow._optimizers.dispatch import protected
from nanguard.backends.tensorflow._optimizers.own_writes import (
    before_writes,
    forget_dropped_batch,
    mend,
)
from nanguard.backends.tensorflow._step.passes import Backward, Pass, passes_of
from nanguard.backends.tensorflow._step.reductions import values_of
from nanguard.backends.tensorflow._step_call import TrainingCall, after_graph
from nanguard.backends.tensorflow._thread import current_pass, local
from nanguard.backends.tensorflow._v1 import ancestry
from nanguard.guard.replay.sandbox import ReplayEnd
from nanguard.guard.step import thread
from nanguard.patching.patches import shadowed


def on_function_call(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not tf.executing_eagerly():
        facts = current_facts()
        with shadowed(facts, "calling", FunctionCall(function, args, kwargs)):
            return original(function, *args, **kwargs)
    step, replay = TrainingCall.running(), running_replay()
    if replay is not None and tf.config.functions_run_eagerly():
        args, kwargs = as_traced(function, args, kwargs)
        return original(function, *args, **kwargs)
    if step is not None and step.replayable:
        return original(function, *args, **kwargs)
    return TrainingCall(FunctionCall(function, args, kwargs)).run(
        functools.partial(original, function)
    )


def on_graph_call(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """`function` is one trace of a `tf.function`."""
    found = current_pass()
    if found.tapes or running_replay() is not None:
        find_unseen_writes(function.graph)
    facts = facts_of(function.graph)
    if facts is None:
        return original(function, *args, **kwargs)
    run: Callable[[], Any] = functools.partial(original, function, *args, **kwargs)
    unfinished = passes_of(function.graph).get(0)
    if unfinished is not None and unfinished.backwards and (protected or by_hand.enabled()):
        run = functools.partial(_carry_over, unfinished, function.graph, run)
    if (
        facts.written
        and not facts.differentiates
        and (found.backwards or found.mending or found.unverified)
    ):
        run = _as_own_writes(found, facts, run)
    if not tf.executing_eagerly():
        return _call_in_graph(facts, run)
    step = TrainingCall.running()
    if step is not None and not step.watched and _must_run_eagerly(facts):
        return _run_eagerly(step.call)
    if step is not None and facts.goals and args:
        step.last_graph = function, args[0]
    if facts.differentiates and by_hand.enabled() and running_replay() is None:
        run = compiled_by_hand.verified(function.graph, facts, run)
    with tracing.log_paused() if facts.targets else contextlib.nullcontext():
        _before_graph(facts)
        try:
            result = run()
        finally:
            bad = after_graph(list(facts.targets))
    if step is not None and facts.written and not (facts.targets or facts.differentiates):
        step.join_evaluation(function.graph, facts)
    for check in facts.deferred_checks:
        check.answer(bad)
    return result


def _as_own_writes(found: Pass, facts: GraphFacts, run: Callable[[], Any]) -> Callable[[], Any]:
    """For a function that is called after gradients were taken, and may apply them by hand."""
    if found.updating or facts.targets:
        return run
    kept = before_writes(found, [each.variable for each in facts.written.values()])

    def run_and_mend() -> Any:
        result = run()
        mend(found, kept)
        return result

    return run_and_mend


def _carry_over(inner: Pass, graph: tf.Graph, run: Callable[[], Any]) -> Any:
    """Runs a function that takes gradients and leaves the update to its caller."""
    found = current_pass()
    if not found.tapes:
        if found is local.eager_pass:
            forget_dropped_batch(found)
        found.open(inner.origin)
        found.source = TrainingCall.running()
    for buffer in inner.buffers.values():
        found.note_write(buffer.written)
    result = run()
    flat = tf.nest.flatten(result, expand_composites=True)
    places = [at for at, each in enumerate(flat) if tf.is_tensor(each)]
    values = [flat[at] for at in places]
    outputs = zip(graph.outputs, values, strict=False)  # each output is an Identity
    returned = {id(each.op.inputs[0]): value for each, value in outputs if each.op.inputs}
    changed = False
    for each in inner.backwards:
        losses = [returned[id(loss)] for loss in each.losses if id(loss) in returned]
        backward = Backward(losses, each.keys, {}, lambda: None, inner.origin, each.sources)
        found.backwards.append(backward)
        found.judged -= each.keys
        if each.sources and by_hand.enabled():
            for earlier in found.backwards if tf.executing_eagerly() else ():
                earlier.exposed = {} if earlier.keys & each.keys else earlier.exposed
            among = _gradients_among(each, graph.outputs[: len(values)])
            backward.exposed = {k: values[at] for k, at in among.items()}
            backward.site = each.site, id(graph)
            new = by_hand.after_backward(found, backward)
            backward.exposed.update(new)
            for k, gradient in new.items():
                flat[places[among[k]]], changed = gradient, True
    return tf.nest.pack_sequence_as(result, flat, expand_composites=True) if changed else result


def _gradients_among(backward: Backward, outputs: Sequence[tf.Tensor]) -> dict[int, int]:
    """For each variable, the result that is its gradient, perhaps clipped or scaled since."""
    if backward.outputs is None:
        backward.outputs = {}
        direct = {id(each.op.inputs[0]): at for at, each in enumerate(outputs) if each.op.inputs}
        for k, gradient in backward.exposed.items():
            values = values_of(gradient)
            if id(values) in direct:
                backward.outputs[k] = direct[id(values)]
                continue
            later, taken = ancestry.descendants(values), set(backward.outputs.values())
            for at, each in enumerate(outputs):
                alike = each.dtype == values.dtype and each.shape.is_compatible_with(values.shape)
                if alike and at not in taken and each.op in later:
                    backward.outputs[k] = at
                    break
    return backward.outputs


def _call_in_graph(callee: GraphFacts, run: Callable[[], Any]) -> Any:
    note(callee)
    for written in callee.written.values():
        announce(written)
    call, bad_calls = current_facts().calling, []
    if callee.targets and call and _internals.in_loop() and _can_keep(call[1:]):
        bad_calls = [
            FirstBadCall(target, target.journal.counters, call)
            for target in callee.targets
            if target.journal is not None
        ]
    result = run()
    for bad_call in bad_calls:
        bad_call.close()
    note(GraphFacts(bad_calls=dict.fromkeys(bad_calls)))
    return result


def _before_graph(facts: GraphFacts) -> None:
    step, replay = TrainingCall.running(), running_replay()
    if replay is not None and facts.targets:
        raise ReplayEnd  # a concrete function, which cannot be made to run eagerly
    for written in facts.written.values():
        if replay is not None:
            replay.note_write(written.variable)
        if local.eager_pass.tapes or (step is not None and (facts.differentiates or step.watched)):
            announce(written)
    for target in facts.targets:
        target.prepare()
    if step is not None and facts.targets:
        step.join_graph(facts)
    for target in facts.targets:
        tracing.note_update(target)


def _must_run_eagerly(facts: GraphFacts) -> bool:
    """Steps written out in a compiled loop can be explained in no other way. It is slow, and not
    all graph code survives it, so only `--trace` and `--trace-from` ask for it."""
    if not facts.looped or facts.bad_calls:
        return False
    return any(tracing.asked_for(target.tracker.step) for target in facts.targets)


def _run_eagerly(call: FunctionCall) -> Any:
    args, kwargs = as_traced(*call)
    before, step = tf.config.functions_run_eagerly(), thread.call
    tf.config.run_functions_eagerly(True)
    thread.call = None
    try:
        return call.function.python_function(*args, **kwargs)
    finally:
        thread.call = step
        tf.config.run_functions_eagerly(before)


def on_draw(original: Any, iterator: Any, *args: Any, **kwargs: Any) -> Any:
    if tf.executing_eagerly():
        replay = running_replay()
        return original(iterator, *args, **kwargs) if replay is None else replay.draw()
    facts = current_facts()
    wanted = protected or by_hand.enabled()
    if facts.drawing or not wanted or len(_internals.enclosing_functions()) != 1:
        return original(iterator, *args, **kwargs)
    with shadowed(facts, "drawing", True):  # a distributed iterator draws from others
        batch = original(iterator, *args, **kwargs)
    if _can_keep(batch):
        facts.draws.append(BatchVariables(batch))
        facts.draws[-1].keep()
    return batch


def on_optional_draw(original: Any, iterator: Any) -> Any:
    if running_replay() is not None:
        raise ReplayEnd
    return original(iterator)


def _can_keep(structure: Any) -> bool:
    # Under XLA a variable cannot change its shape.
    unfit = _internals.in_xla() or _internals.exporting()
    return tf.compat.v1.executing_eagerly_outside_functions() and not unfit and can_keep(structure)
