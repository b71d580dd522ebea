"""The hooks by which a guard sees losses, gradients and buffers.

They are installed for the whole process when the first guard is made, and change no result.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow import _internals, _replay, _steps, _tracing, _writes
from nanguard.backends.tensorflow._hooks import hook_function, hook_method
from nanguard.backends.tensorflow._passes import (
    Notes,
    current_pass,
    eager,
    note,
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
    for owner, name in _internals.VARIABLE_WRITES:
        hook_method(owner, name, on_write)
    hook_method(tf.random.Generator, "skip", _on_random_draw)


def _on_tape_enter(original: Any, tape: tf.GradientTape) -> Any:
    found = current_pass()
    if not found.tapes:
        if found is eager.current and _replay.local.replay is None:
            step = _steps.local.step
            if step is None:
                found.raise_unanswered_check()
            if step is None or not step.replayable:
                _tracing.begin(found)
        caller = sys._getframe(2)
        found.open((caller.f_code.co_filename, caller.f_lineno))
    entered = original(tape)
    found.tapes += 1
    return entered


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
    if not tf.executing_eagerly():
        note(Notes(differentiates=True))


def on_write(original: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
    _note_write(variable)
    return original(variable, *args, **kwargs)


def _on_random_draw(original: Any, generator: tf.random.Generator, delta: Any) -> Any:
    _note_write(generator.state)
    return original(generator, delta)


def _note_write(variable: Any) -> None:
    if tf.executing_eagerly():
        step, replay = _steps.local.step, _replay.local.replay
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
            announce(written)


def announce(written: Written) -> None:
    """Tells whoever has to keep the variable's value that it is about to change."""
    found, step = current_pass(), _steps.local.step
    if found.tapes:
        found.note_write(written)
    if not tf.executing_eagerly():
        note(Notes(written={id(written.variable): written}))
    elif step is not None and written.variable.dtype.is_integer:
        step.remember([written.variable])
