"""The hooks by which a guard sees losses, gradients, buffers and the script's writes."""

from __future__ import annotations

import functools
import sys
import weakref
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._explain import tracing
from nanguard.backends.tensorflow._explain.replay import running_replay
from nanguard.backends.tensorflow._graph_facts import GraphFacts, note
from nanguard.backends.tensorflow._optimizers import by_hand, dispatch, plain_tensors
from nanguard.backends.tensorflow._optimizers.own_writes import (
    before_writes,
    forget_dropped_batch,
    mend,
)
from nanguard.backends.tensorflow._step.variables import components, is_variable, key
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
        if found is local.eager_pass and running_replay() is None:
            forget_dropped_batch(found)
        found.open(_calling_line())
    if found is local.eager_pass:
        tracing.open_tape(tape, outermost=not found.tapes)
    entered = original(tape)
    found.tapes += 1
    return entered


def _calling_line() -> tuple[str, int]:
    caller = sys._getframe(1)
    while is_own_file(caller.f_code.co_filename) and caller.f_back is not None:
        caller = caller.f_back
    return caller.f_code.co_filename, caller.f_lineno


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
    return _note_backward(() if weighted else target, sources, gradients)


def on_gradients(original: Any, ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
    weights = args[0] if args else kwargs.get("grad_ys")
    if (replay := running_replay()) is not None and tf.executing_eagerly():
        return replay.gradients(ys, xs, weights)
    gradients = original(ys, xs, *args, **kwargs)
    return _note_backward(ys if weights is None else (), xs, gradients)


def _note_backward(target: Any, sources: Any, given: Any) -> Any:
    """Returns the gradients that the script is to get."""
    losses = [each for each in tf.nest.flatten(target) if isinstance(each, tf.Tensor)]
    sources, gradients = tf.nest.flatten(sources), tf.nest.flatten(given)
    may_train = by_hand.enabled() and not by_hand.serves_a_solver()
    if not tf.executing_eagerly():
        variables = filter(is_variable, sources if may_train else ())
        note(GraphFacts(differentiates=True, differentiated=set(map(key, variables))))
    if len(sources) != len(gradients):  # composite sources, which no optimizer takes
        return given
    found = current_pass()
    backward = found.note_backward(losses, sources, gradients)
    if backward is None or not may_train:
        return given
    backward.expose(sources, _calling_line())
    if not backward.sources and tf.executing_eagerly() and running_replay() is None:
        plain_tensors.look(dispatch.automatic_supervisor(), backward.site, sources)
    new = by_hand.after_backward(found, backward)
    if not new:
        return given
    if not tf.executing_eagerly():
        backward.replace(new)
    pairs = zip(sources, gradients, strict=True)
    return tf.nest.pack_sequence_as(given, [new.get(key(source), old) for source, old in pairs])


def on_write(original: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
    found = current_pass()
    kept = () if found.updating else before_writes(found, [variable])
    _note_write(variable)
    result = original(variable, *args, **kwargs)
    if kept or (found.unverified and not found.updating):
        mend(found, kept)
    return result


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
