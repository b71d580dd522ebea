"""The hooks by which a guard sees losses, gradients and buffers. They change no result."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._explain import tracing
from nanguard.backends.tensorflow._explain.replay import running_replay
from nanguard.backends.tensorflow._graph_facts import GraphFacts, note
from nanguard.backends.tensorflow._step.variables import components
from nanguard.backends.tensorflow._step.writes import Kind, Written, describe
from nanguard.backends.tensorflow._step_call import TrainingCall
from nanguard.backends.tensorflow._thread import current_pass, local
from nanguard.core.sites import is_own_file


def on_tape_enter(original: Any, tape: tf.GradientTape) -> Any:
    found = current_pass()
    # Keras 2 enters the script's tape once more, to scale the loss.
    if not found.tapes and (found.tape() is not tape or found.origin is None):
        found.tape = weakref.ref(tape)
        if found is local.eager_pass and not (running_replay() or TrainingCall.running()):
            found.raise_unanswered_check()
        caller = sys._getframe(1)
        while is_own_file(caller.f_code.co_filename) and caller.f_back is not None:
            caller = caller.f_back
        found.open((caller.f_code.co_filename, caller.f_lineno))
    if found is local.eager_pass:
        tracing.open_tape(tape, outermost=not found.tapes)
    entered = original(tape)
    found.tapes += 1
    return entered


def on_tape_exit(original: Any, tape: tf.GradientTape, *exception: Any) -> Any:
    found = current_pass()
    found.tapes = max(found.tapes - 1, 0)
    tracing.close_tape()
    return original(tape, *exception)


def on_tape_gradient(
    original: Any, tape: tf.GradientTape, target: Any, sources: Any, *args: Any, **kwargs: Any
) -> Any:
    gradient = functools.partial(original, tape, target, sources, *args, **kwargs)
    gradients = tracing.differentiate(gradient, target, sources)
    weighted = (args[0] if args else kwargs.get("output_gradients")) is not None
    _note_backward(() if weighted else target, sources, gradients)
    return gradients


def on_gradients(original: Any, ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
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
        note(GraphFacts(differentiates=True))


def on_write(original: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
    _note_write(variable)
    return original(variable, *args, **kwargs)


def on_random_draw(original: Any, generator: tf.random.Generator, delta: Any) -> Any:
    _note_write(generator.state)
    return original(generator, delta)


def _note_write(variable: Any) -> None:
    if tf.executing_eagerly():
        step, replay = TrainingCall.running(), running_replay()
        if replay is not None:
            for each in components(variable):
                replay.note_write(each)
        elif not (local.eager_pass.tapes or (step and tf.as_dtype(variable.dtype).is_integer)):
            return
    elif not tf.compat.v1.executing_eagerly_outside_functions():
        return  # a session's buffers are found in its graph
    for each in components(variable):
        written = describe(each, variable)
        if written is not None and written.kind is not Kind.OPTIMIZER:
            announce(written)


def announce(written: Written) -> None:
    """Tells whoever has to keep the variable's value that it is about to change."""
    found, step = current_pass(), TrainingCall.running()
    if found.tapes:
        found.note_write(written)
    if not tf.executing_eagerly():
        note(GraphFacts(written={id(written.variable): written}))
    elif step is not None:
        step.before_write(written)
