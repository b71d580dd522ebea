"""Records TensorFlow's operations, forward and backward, as they run eagerly."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow._explain.eager import EagerLog
from nanguard.backends.tensorflow._explain.flight import log as flight
from nanguard.backends.tensorflow._explain.stack import Stack, read_caller, read_stack
from nanguard.backends.tensorflow._explain.values import arrays_in
from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.backends.tensorflow._moments import TRACING, TRACING_XLA
from nanguard.core.measurements import Role
from nanguard.core.tree import leaves
from nanguard.diagnosis.trace import Trace, Value
from nanguard.guard.replay.recorder import Recorder
from nanguard.reporting.failures import WarnOnError


class TensorFlowRecorder(Recorder):
    """While it is on, it records its thread's operations, and `tf.function`s run eagerly.

    It marks the target of `GradientTape.gradient` as a loss, and the results as gradients.
    `variables` are only for their Keras names; others are found as they are used.
    `xla` says that the step had run under XLA.
    """

    def __init__(
        self,
        variables: Iterable[Any] = (),
        warn_on_error: WarnOnError | None = None,
        *,
        xla: bool = False,
    ) -> None:
        super().__init__(Trace("tensorflow"), warn_on_error)
        self.trace.inexact = "which ran without XLA" if xla else None
        self.xla = xla
        self.stack: Stack | None = None  # stands in for that of code which has no file
        self.log = EagerLog(self.trace, variables)

    def attach(self, undo: contextlib.ExitStack) -> None:
        internals.add_op_callback(self._on_op)
        undo.callback(internals.remove_op_callback, self._on_op)
        undo.enter_context(flight.paused())
        if not tf.config.functions_run_eagerly():  # else it is for whoever set it to put back
            tf.config.run_functions_eagerly(True)
            undo.callback(tf.config.run_functions_eagerly, False)
        undo.enter_context(TRACING.applied())
        if self.xla:
            undo.enter_context(TRACING_XLA.applied())

    def value_of(self, array: Any) -> Value:
        return self.log.values.of_result(array)

    def inputs(self, tree: Any) -> None:
        """Names the step's data by their paths in `tree`, such as `{"x": x, "y": y}`."""
        with self.own_work():
            for name, array in leaves(tree, strict=False):
                if isinstance(array, tf.Tensor | np.ndarray):
                    self.log.values.declare(name, array)

    def target(self, role: Role, tree: Any) -> None:
        """Marks a tensor or variable, or each in a tree of them, as having to be finite."""
        with self.own_work():
            for each in () if self.failed else tf.nest.flatten(tree):
                for array in arrays_in(each):
                    self.trace.target(role, self.value_of(array))

    def gradient(
        self, original: Callable[..., Any], tape: Any, target: Any, *args: Any, **kwargs: Any
    ) -> Any:
        gradients = original(tape, target, *args, **kwargs)
        with self.own_work():
            if not read_stack(sys._getframe()).backward:  # as it is within `tf.recompute_grad`
                self.target(Role.LOSS, target)
                self.target(Role.GRADIENT, gradients)
        return gradients

    def cross_entropy_of_xla(
        self, original: Callable[..., Any], features: Any, labels: Any, name: str | None = None
    ) -> Any:
        """For a label out of range XLA gives NaN, where the plain CPU kernel raises."""
        with self.paused():
            valid = (labels >= 0) & (labels < features.shape[-1])
            losses, derivative = original(features, tf.where(valid, labels, 0), name)
            losses += tf.cast(tf.where(valid, 0.0, np.nan), losses.dtype)
        if tf.reduce_all(valid):
            return original(features, labels, name)
        self._on_op("SparseSoftmaxCrossEntropyWithLogits", (features, labels), (), [losses])
        return losses, derivative

    def _on_op(
        self,
        op_type: str | bytes,
        inputs: Sequence[Any],
        attributes: Sequence[Any] | None,
        outputs: Sequence[Any] | None,
        op_name: str | None = None,
        graph: tf.Graph | None = None,
    ) -> None:
        if self._pauses or self.failed or graph is not None:
            return
        self._pauses += 1  # not `own_work`: this runs for every operation
        try:
            name = op_type if isinstance(op_type, str) else op_type.decode()
            frame = sys._getframe(1)
            for position, variable in internals.variables_passed(frame, len(inputs)).items():
                if internals.is_pure(name):
                    self.log.add_read(variable, inputs[position])
            caller = read_caller(name, inputs, frame, internals.thread_state().scope_name)
            caller = caller._replace(stack=self.stack or caller.stack)
            self.log.add(name, inputs, attributes or (), outputs or (), caller)
        except Exception as error:
            self.fail(error)
        finally:
            self._pauses -= 1
