"""The hooks by which a guard sees losses, gradients, buffers and compiled calls.

They are installed for the whole process when the first guard is made, and change no result.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow import _internals, _replay, _steps, _tracing, _writes
from nanguard.backends.tensorflow._hooks import hook_function, hook_method
from nanguard.backends.tensorflow._passes import (
    Notes,
    Pass,
    current_notes,
    current_pass,
    eager,
    notes_of,
)
from nanguard.backends.tensorflow._variables import components
from nanguard.backends.tensorflow._writes import Kind, Written


@functools.cache
def install() -> None:
    hook_method(tf.GradientTape, "__enter__", _on_tape_enter)
    hook_method(tf.GradientTape, "__exit__", _on_tape_exit)
    hook_method(tf.GradientTape, "gradient", _on_tape_gradient)
    for function in (tf.gradients, tf.compat.v1.gradients):
        hook_function(function, _on_gradients)
    hook_method(*_internals.FUNCTION_CALL, _on_function_call)
    hook_method(*_internals.GRAPH_CALL, _on_graph_call)
    for owner, name in _internals.VARIABLE_WRITES:
        hook_method(owner, name, on_write)
    hook_method(tf.random.Generator, "skip", _on_random_draw)


def _on_tape_enter(original: Any, tape: tf.GradientTape) -> Any:
    found = current_pass()
    if not found.tapes:
        if found is eager.current and _replay.current() is None:
            _raise_unanswered_check(found)
            step = _steps.current()
            if step is None or not step.replayable:
                _tracing.begin(found)
        caller = sys._getframe(2)
        found.open((caller.f_code.co_filename, caller.f_lineno))
    entered = original(tape)
    found.tapes += 1
    return entered


def _raise_unanswered_check(found: Pass) -> None:
    """A check failed in a pass that seemed to be for training, but no gradient was taken."""
    if found.checks and found.origin is not None and not found.backwards:
        error, found.checks, found.origin = found.checks[0].error, [], None
        assert error is not None
        raise error


def _on_tape_exit(original: Any, tape: tf.GradientTape, *exception: Any) -> Any:
    found = current_pass()
    found.tapes = max(found.tapes - 1, 0)
    return original(tape, *exception)


def _on_tape_gradient(
    original: Any, tape: tf.GradientTape, target: Any, sources: Any, *args: Any, **kwargs: Any
) -> Any:
    _tracing.resume(current_pass())
    gradients = original(tape, target, sources, *args, **kwargs)
    weighted = (args[0] if args else kwargs.get("output_gradients")) is not None
    _note_backward(() if weighted else target, sources, gradients)
    return gradients


def _on_gradients(original: Any, ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
    gradients = original(ys, xs, *args, **kwargs)
    weighted = (args[0] if args else kwargs.get("grad_ys")) is not None
    _note_backward(() if weighted else ys, xs, gradients)
    return gradients


def _note_backward(target: Any, sources: Any, gradients: Any) -> None:
    losses = [each for each in tf.nest.flatten(target) if isinstance(each, tf.Tensor)]
    sources, gradients = tf.nest.flatten(sources), tf.nest.flatten(gradients)
    if len(sources) == len(gradients):  # but for composite sources, which no optimizer takes
        current_pass().note_backward(losses, sources, gradients)


def on_write(original: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
    _note_write(variable)
    return original(variable, *args, **kwargs)


def _on_random_draw(original: Any, generator: tf.random.Generator, delta: Any) -> Any:
    _note_write(generator.state)
    return original(generator, delta)


def _note_write(variable: Any) -> None:
    if tf.executing_eagerly():
        step, replay = _steps.current(), _replay.current()
        if replay is not None:
            for each in components(variable):
                replay.note_write(each)
        elif not (eager.current.tapes or (step and tf.as_dtype(variable.dtype).is_integer)):
            return
    elif not tf.compat.v1.executing_eagerly_outside_functions():
        return  # a session's buffers are found in its graph
    for each in components(variable):
        written = _writes.describe(each, variable)
        if written is not None and written.kind is not Kind.OPTIMIZER:
            _pass_on(written)


def _pass_on(written: Written) -> None:
    """Tells whoever has to keep the variable's value that it is about to change."""
    found, step = current_pass(), _steps.current()
    if found.tapes:
        found.note_write(written)
    if not tf.executing_eagerly():
        current_notes().written[id(written.variable)] = written
    elif step is not None and written.variable.dtype.is_integer:
        step.remember([written.variable])


def _on_function_call(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not tf.executing_eagerly():
        return original(function, *args, **kwargs)
    if _replay.current() is not None or eager.current.recorder is not None:
        args, kwargs = _as_traced(function, args, kwargs)
    if _replay.current() is not None or _steps.current() is not None:
        return original(function, *args, **kwargs)
    return _steps.Step(function, args, kwargs).run(functools.partial(original, function))


def _as_traced(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments as tracing converts them, which a function that is run eagerly does not."""

    def convert(value: Any, spec: Any = None) -> Any:
        if isinstance(spec, tf.TensorSpec):
            return tf.convert_to_tensor(value, spec.dtype)
        if tf.nest.is_nested(value):
            return tf.nest.map_structure(convert, value)
        return tf.constant(value) if isinstance(value, np.ndarray | np.generic) else value

    signature = function.input_signature or ()
    specs = signature if len(signature) == len(args) else [None] * len(args)
    return tuple(map(convert, args, specs)), convert(kwargs)


def _on_graph_call(original: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    notes = notes_of(function.graph)
    if notes is None:
        return original(function, *args, **kwargs)
    if not tf.executing_eagerly():
        current_notes().include(notes)
        for written in notes.written.values():
            _pass_on(written)
        return original(function, *args, **kwargs)
    _before_graph(notes)
    try:
        result = original(function, *args, **kwargs)
    finally:
        _steps.after_graph(list(notes.gates))
    for alarm in notes.alarms:
        alarm.raise_if_set()
    return result


def _before_graph(notes: Notes) -> None:
    step, replay = _steps.current(), _replay.current()
    if replay is not None and notes.gates:
        raise _replay.ReplayEnd  # a concrete function, which cannot be made to run eagerly
    for written in notes.written.values():
        if replay is not None:
            replay.note_write(written.variable)
        if eager.current.tapes or (step is not None and (notes.gates or step.watched)):
            _pass_on(written)
    for gate in notes.gates:
        gate.prepare()
        if step is not None:
            step.join(gate)
            step.remember_start(gate)
            step.xla |= notes.xla
