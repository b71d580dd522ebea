"""The hooks around `tf.function`: the host's part before and after a compiled step."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow import _internals, _listeners, _replay, _steps, _tracing
from nanguard.backends.tensorflow._dispatch import protected
from nanguard.backends.tensorflow._hooks import hook_method, replaced
from nanguard.backends.tensorflow._passes import (
    Backward,
    Notes,
    Pass,
    current_notes,
    current_pass,
    eager,
    note,
    notes_of,
)
from nanguard.backends.tensorflow._stash import Call, Excerpt, Stash, can_stash
from nanguard.guard.replay.sandbox import ReplayEnd


@functools.cache
def install() -> None:
    hook_method(*_internals.FUNCTION_CALL, _on_function_call)
    hook_method(*_internals.GRAPH_CALL, _on_graph_call)
    for owner, name in _internals.DRAWS:
        hook_method(owner, name, _on_draw)
    for owner, name in _internals.OPTIONAL_DRAWS:
        hook_method(owner, name, _on_optional_draw)


def _on_function_call(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not tf.executing_eagerly():
        notes = current_notes()
        with replaced(notes, "calling", Call(function, args, kwargs)):
            return original(function, *args, **kwargs)
    step, replay = _steps.local.step, _replay.local.replay
    traced = replay is not None or eager.current.recorder is not None
    if traced and tf.config.functions_run_eagerly():
        args, kwargs = _replay.as_traced(function, args, kwargs)
        return original(function, *args, **kwargs)
    if step is not None and step.replayable:
        return original(function, *args, **kwargs)
    return _steps.Step(Call(function, args, kwargs)).run(functools.partial(original, function))


def _on_graph_call(original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
    """`function` is one trace of a `tf.function`."""
    notes = notes_of(function.graph)
    if notes is None:
        return original(function, *args, **kwargs)
    run = functools.partial(original, function, *args, **kwargs)
    unfinished = notes.passes.get(0)
    if protected and unfinished is not None and unfinished.backwards:
        run = functools.partial(_carry_over, unfinished, function.graph, run)
    if not tf.executing_eagerly():
        return _call_in_graph(notes, run)
    step = _steps.local.step
    if step is not None and not step.watched and _must_run_eagerly(notes):
        return _run_eagerly(step.call)
    _before_graph(notes)
    try:
        result = run()
    finally:
        bad = _steps.after_graph(list(notes.gates))
    for alarm in notes.alarms:
        alarm.answer(bad)
    return result


def _carry_over(inner: Pass, graph: tf.Graph, run: Callable[[], Any]) -> Any:
    """Runs a function that takes gradients and leaves the update to its caller."""
    found = current_pass()
    if not found.tapes:
        found.open(inner.origin)
        found.source = _steps.local.step
    for buffer in inner.buffers.values():
        found.note_write(buffer.written)
    result = run()
    values = filter(tf.is_tensor, tf.nest.flatten(result, expand_composites=True))
    outputs = zip(graph.outputs, values, strict=False)  # each output is an Identity
    returned = {id(each.op.inputs[0]): value for each, value in outputs if each.op.inputs}
    for each in inner.backwards:
        losses = [returned[id(loss)] for loss in each.losses if id(loss) in returned]
        found.backwards.append(Backward(losses, each.keys, {}, lambda: None, inner.origin))
    return result


def _call_in_graph(callee: Notes, run: Callable[[], Any]) -> Any:
    note(callee)
    for written in callee.written.values():
        _listeners.announce(written)
    call, excerpts = current_notes().calling, []
    if callee.gates and call and _internals.in_loop() and _can_stash(call[1:]):
        excerpts = [Excerpt(gate, call) for gate in callee.gates]
    result = run()
    for excerpt in excerpts:
        excerpt.close()
    note(Notes(excerpts=dict.fromkeys(excerpts)))
    return result


def _before_graph(notes: Notes) -> None:
    step, replay = _steps.local.step, _replay.local.replay
    if replay is not None and notes.gates:
        raise ReplayEnd  # a concrete function, which cannot be made to run eagerly
    for written in notes.written.values():
        if replay is not None:
            replay.note_write(written.variable)
        if eager.current.tapes or (step is not None and (notes.differentiates or step.watched)):
            _listeners.announce(written)
    for gate in notes.gates:
        gate.prepare()
    if step is not None and notes.gates:
        step.join_graph(notes)


def _must_run_eagerly(notes: Notes) -> bool:
    """Steps written out in a compiled loop can be explained in no other way. It is slow, and not
    all graph code survives it, so only `--trace` and `--trace-from` ask for it."""
    if not notes.looped or notes.excerpts:
        return False
    return any(_tracing.asked_for(gate.monitor.step) for gate in notes.gates)


def _run_eagerly(call: Call) -> Any:
    args, kwargs = _replay.as_traced(*call)
    before, step = tf.config.functions_run_eagerly(), _steps.local.step
    tf.config.run_functions_eagerly(True)
    _steps.local.step = None
    try:
        return call.function.python_function(*args, **kwargs)
    finally:
        _steps.local.step = step
        _tracing.end(eager.current)
        tf.config.run_functions_eagerly(before)


def _on_draw(original: Any, iterator: Any, *args: Any, **kwargs: Any) -> Any:
    if tf.executing_eagerly():
        replay = _replay.local.replay
        return original(iterator, *args, **kwargs) if replay is None else replay.draw()
    notes = current_notes()
    if notes.drawing or not protected or len(_internals.enclosing_functions()) != 1:
        return original(iterator, *args, **kwargs)
    with replaced(notes, "drawing", True):  # a distributed iterator draws from others
        batch = original(iterator, *args, **kwargs)
    if _can_stash(batch):
        notes.draws.append(Stash(batch))
        notes.draws[-1].keep()
    return batch


def _on_optional_draw(original: Any, iterator: Any) -> Any:
    if _replay.local.replay is not None:
        raise ReplayEnd
    return original(iterator)


def _can_stash(structure: Any) -> bool:
    # Under XLA a variable cannot change its shape.
    unfit = _internals.in_xla() or _internals.exporting()
    return tf.compat.v1.executing_eagerly_outside_functions() and not unfit and can_stash(structure)
