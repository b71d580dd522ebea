"""Records TensorFlow's operations, forward and backward, as they run eagerly."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow import _recorder_internals as internals
from nanguard.backends.tensorflow._recorder_eager import EagerLog
from nanguard.backends.tensorflow._recorder_session import trace_session
from nanguard.backends.tensorflow._recorder_stack import read_stack
from nanguard.core.measurements import Role
from nanguard.core.tree import leaves
from nanguard.diagnosis.trace import Trace
from nanguard.reporting.failures import WarnOnError

__all__ = ["Recorder", "by_name", "trace_call", "trace_session"]


def trace_call(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Trace:
    recorder = Recorder(xla=internals.uses_xla(fn))
    if isinstance(fn, tf.types.experimental.PolymorphicFunction):
        args, kwargs = _as_tensors((args, kwargs))
    recorder.inputs(by_name(fn, args, kwargs))
    with recorder:
        recorder.target(Role.LOSS, fn(*args, **kwargs))
    return recorder.trace


def _as_tensors(arguments: Any) -> Any:
    """A `tf.function` turns NumPy arguments into tensors, except when it runs eagerly."""
    return tf.nest.map_structure(
        lambda each: tf.constant(each) if isinstance(each, np.ndarray | np.generic) else each,
        arguments,
    )


class Recorder:
    """While it is on, it records its thread's operations, and `tf.function`s run eagerly.

    It marks the target of `GradientTape.gradient` as a loss, and the results as gradients.
    `variables` are only for their Keras names; others are found as they are used.
    `xla` says that the step had run under XLA.
    """

    def __init__(
        self, variables: Iterable[Any] = (), shield: WarnOnError | None = None, *, xla: bool = False
    ) -> None:
        self.trace = Trace("tensorflow")
        self.trace.inexact = "which ran without XLA" if xla else None
        self._xla = xla
        self._log = EagerLog(self.trace, variables)
        self._shield = shield or WarnOnError()
        self._undo = contextlib.ExitStack()
        self._thread: int | None = None
        self._paused = self._broken = False

    def start(self) -> None:
        if self._thread is not None:
            return
        self._thread = threading.get_ident()
        internals.add_op_callback(self._on_op)
        self._undo.callback(internals.remove_op_callback, self._on_op)
        if not tf.config.functions_run_eagerly():  # else it is for whoever set it to put back
            tf.config.run_functions_eagerly(True)
            self._undo.callback(tf.config.run_functions_eagerly, False)
        self._wrap(tf.GradientTape, "gradient", self._gradient)
        if self._xla:
            name = "sparse_softmax_cross_entropy_with_logits"
            self._wrap(internals.nn_kernels, name, self._cross_entropy_of_xla)

    def stop(self) -> None:
        self._thread = None
        self._undo.close()

    def __enter__(self) -> Recorder:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Operations in its body are not recorded."""
        was_paused, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was_paused

    def inputs(self, tree: Any) -> None:
        """Names the step's data by their paths in `tree`, such as `{"x": x, "y": y}`."""
        with self._working():
            for name, array in leaves(tree, strict=False):
                if isinstance(array, tf.Tensor | np.ndarray):
                    self._log.values.declare(name, array)

    def target(self, role: Role, tensors: Any) -> None:
        """Marks a tensor or variable, or each in a tree of them, as having to be finite."""
        with self._working():
            for each in () if self._broken else tf.nest.flatten(tensors):
                for array in _arrays_in(each):
                    self.trace.target(role, self._log.values.of_result(array))

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with self.paused():
            try:
                yield
            except Exception as error:
                self._fail(error)

    def _fail(self, error: Exception) -> None:
        # A trace with a gap would blame the wrong operation, so it is given up whole.
        self._broken = True
        self.trace.inexact = "which could not be traced"
        self.trace.targets.clear()
        self._shield.warn("the tracer", error)

    def _wrap(self, owner: Any, name: str, replacement: Callable[..., Any]) -> None:
        """Until `stop`, recorded eager calls go to `replacement`, with the original put first."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            ours = threading.get_ident() == self._thread and tf.executing_eagerly()
            if ours and not self._paused:
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        def unwrap() -> None:
            if getattr(owner, name) is wrapper:  # else someone has wrapped it in turn
                setattr(owner, name, original)

        setattr(owner, name, wrapper)
        self._undo.callback(unwrap)

    def _gradient(
        self, original: Callable[..., Any], tape: Any, target: Any, *args: Any, **kwargs: Any
    ) -> Any:
        gradients = original(tape, target, *args, **kwargs)
        with self._working():
            if not read_stack(sys._getframe()).backward:  # as it is within `tf.recompute_grad`
                self.target(Role.LOSS, target)
                self.target(Role.GRADIENT, gradients)
        return gradients

    def _cross_entropy_of_xla(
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
        if self._paused or self._broken or graph is not None:
            return
        self._paused = True  # not `_working`: this runs for every operation
        try:
            name = op_type if isinstance(op_type, str) else op_type.decode()
            self._log.add(name, inputs, attributes or (), outputs or (), sys._getframe(1))
        except Exception as error:
            self._fail(error)
        finally:
            self._paused = False


def _arrays_in(result: Any) -> list[Any]:
    if internals.as_variable(result) is not None:
        return [result]
    found = (array for _, array in leaves(result, strict=False))
    # Of sparse and ragged tensors, the values; their indices come along, and are finite.
    return tf.nest.flatten(list(found), expand_composites=True)


def by_name(fn: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return dict(inspect.signature(fn).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):
        return {"args": args, **kwargs}
