"""Guards optimizers and steps. Each update then goes to `_optimizers/dispatch.py`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import nanguard.backends.tensorflow._patches  # noqa: F401  It fills the moments.
from nanguard.backends.tensorflow import _internals
from nanguard.backends.tensorflow._explain import notices, tracing
from nanguard.backends.tensorflow._explain.batches import FunctionCall
from nanguard.backends.tensorflow._explain.replay import running_replay
from nanguard.backends.tensorflow._moments import (
    CALLS,
    KERAS_OPTIMIZER,
    PROTECT,
    STRATEGY,
    V1_OPTIMIZER,
)
from nanguard.backends.tensorflow._optimizers import (
    by_hand,
    keras2_optimizers,
    keras_optimizers,
    v1_optimizers,
)
from nanguard.backends.tensorflow._optimizers.dispatch import (
    Protection,
    all_targets,
    protected,
    protections,
)
from nanguard.backends.tensorflow._protect.script_variables import TensorFlowReader
from nanguard.backends.tensorflow._protect.side_state import dropped_buffers
from nanguard.backends.tensorflow._step_call import TrainingCall
from nanguard.backends.tensorflow._thread import local
from nanguard.core.incident import NonFiniteError
from nanguard.guard.replay.sandbox import StepInfo
from nanguard.guard.supervisor import Report, Supervisor, report_all
from nanguard.patching.tracebacks import hide_own_frames

_DROPPED = (
    "a forward pass that no update followed has left {} non-finite. Pass a bad batch's gradients "
    "to the optimizer as well, and the guard restores such buffers as it skips the step"
)


class TensorFlowSupervisor(Supervisor):
    framework = "tensorflow"
    variable_reader = TensorFlowReader()

    def set_up(self) -> None:
        tracing.enlist(self)

    def on_uncaught(self, error: BaseException) -> None:
        if self is notices.addressee():
            from nanguard.backends.tensorflow._explain.errors import explain_error

            explain_error(self, error)

    def protect(self, optimizer: Any, model: Any = None) -> None:
        inner = unwrapped(optimizer)
        PROTECT.apply(self)
        CALLS.apply(self)
        (V1_OPTIMIZER if isinstance(inner, v1_optimizers.Optimizer) else KERAS_OPTIMIZER).apply(
            self
        )
        if _internals.may_be_distributed(inner):
            STRATEGY.apply(self)
        if inner not in protected or protected[inner].supervisor is not self:
            protected[inner] = Protection(self)
            _retrace_fit(model)
        if model is not None:
            protected[inner].model = weakref.ref(model)

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        # Read at the first call, when the names that the step uses are all bound.
        read_info = functools.cache(lambda: StepInfo(step))

        @functools.wraps(step, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not tf.executing_eagerly():
                return step(*args, **kwargs)
            try:
                if _inside_a_step():
                    return step(*args, **kwargs)
                local.eager_pass.applied = True
                tracing.start_log()
                result = TrainingCall(FunctionCall(step, args, kwargs), read_info()).run(step)
                local.eager_pass.raise_unanswered_check()
                return result
            except BaseException as error:
                hide_own_frames(error, step)
                raise

        return watched

    def poll(self) -> None:
        """The hooks have read the journals after each call, unless `tf.data` ran the update."""
        if tf.executing_eagerly() and not _inside_a_step():
            own = [each for each in all_targets() if each.supervisor is self]
            compiled = [each for each in own if each.journal and not each.journal.in_session]
            report_all([Report(self, pending) for each in compiled for pending in each.collect()])

    def close(self) -> bool:
        """The next forward pass restores what a dropped batch has spoiled, but none has come."""
        if self.trackers and local.eager_pass.origin is not None:
            with self.warn_on_error("the check of the buffers"):
                for each in dropped_buffers(local.eager_pass)[:1]:
                    self.say_once("dropped", _DROPPED.format(each.written.name))
        stopped = False
        with self.warn_on_error("the check of the last update"):
            try:
                if self.automatic:
                    by_hand.end_of_writes(local.eager_pass)
            except NonFiniteError:
                stopped = True
        return super().close() or stopped

    def dismiss(self) -> None:
        tracing.dismiss(self)
        for optimizer, protection in protections():
            if protection.supervisor is self:
                del protected[optimizer]
                _retrace_fit(protection.model())


def unwrapped(optimizer: Any) -> Any:
    """The optimizer by which protection goes: the given one, or the one that it wraps."""
    if isinstance(optimizer, v1_optimizers.Optimizer):
        return v1_optimizers.inner_optimizer(optimizer)
    if keras2_optimizers.is_optimizer(optimizer):
        return keras2_optimizers.inner_optimizer(optimizer)
    if not keras_optimizers.is_optimizer(optimizer):
        raise TypeError(
            "protect needs a Keras optimizer or a tf.compat.v1.train.Optimizer, "
            f"not {type(optimizer).__module__}.{type(optimizer).__qualname__}"
        )
    if not keras_optimizers.on_tensorflow():
        raise TypeError(
            "Keras is not running on TensorFlow; use nanguard.integrations.keras instead"
        )
    return keras_optimizers.inner_optimizer(optimizer)


def _retrace_fit(model: Any) -> None:
    """`fit` keeps a step that was traced under another guard, or under none."""
    if getattr(model, "train_function", None) is not None:
        model.train_function = None


def _inside_a_step() -> bool:
    return TrainingCall.running() is not None or running_replay() is not None
