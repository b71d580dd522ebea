"""The guard that users of TensorFlow hold."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from nanguard.backends._guard import BaseGuard
from nanguard.backends.tensorflow import _calls, _listeners, _replay, _steps, _v1
from nanguard.backends.tensorflow._dispatch import Protection, protected
from nanguard.backends.tensorflow._gate import Gate
from nanguard.backends.tensorflow._passes import current_pass, eager, in_reach
from nanguard.backends.tensorflow._stash import Call
from nanguard.core.incident import Incident
from nanguard.core.monitor import Case
from nanguard.core.policy import Policy
from nanguard.guard.replay.sandbox import StepInfo
from nanguard.patching.import_hooks import when_imported

Optimizer = TypeVar("Optimizer")
Loss = TypeVar("Loss")


class Guard(BaseGuard):
    """Keeps bad steps from the optimizers that it protects, and reports them.

    Args:
        policy: what to do about a bad step; by default, skip it.
        out: a folder for the incident log, the run's history and the offending batches.
        on_incident: called with each `Incident`.
    """

    _framework = "tensorflow"

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        super().__init__(policy, out=out, on_incident=on_incident)
        self._gates: weakref.WeakSet[Gate] = weakref.WeakSet()
        _install()

    def protect(self, optimizer: Optimizer, model: Any = None) -> Optimizer:
        """Guards every update of a Keras 3 or `compat.v1` optimizer, and returns the optimizer.

        Call it before the training step is traced or built. Buffers are found as the forward pass
        writes them; with `model`, a rollback also restores those that are written elsewhere.
        """
        if not (model is None or hasattr(model, "variables")):
            raise TypeError(
                f"model must be a Keras model or a tf.Module, not {type(model).__name__}"
            )
        core = _core_of(optimizer)
        if core not in protected or protected[core].guard is not self:
            protected[core] = Protection(self)
            if getattr(model, "train_function", None) is not None:
                model.train_function = None  # `fit` has traced it without this guard
        if model is not None:
            protected[core].model = weakref.ref(model)
        return optimizer

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a training step, outside any `tf.function`, so that it is explained by replay."""
        if not callable(step):
            raise TypeError(f"watch needs a function, not {type(step).__name__}")
        habits = functools.cache(lambda: StepInfo(step))

        @functools.wraps(step, updated=())
        def watched(*args: Any, **kwargs: Any) -> Any:
            if not _outermost_eager_call():
                return step(*args, **kwargs)
            eager.current.applied = True
            result = _steps.Step(Call(step, args, kwargs), habits()).run(step)
            eager.current.raise_unanswered_check()
            return result

        return watched

    @tf.autograph.experimental.do_not_convert
    def observe(self, loss: Loss) -> Loss:
        """Names the loss of the coming update, where that is not the target of its gradients."""
        try:
            current_pass().observed = loss if tf.is_tensor(loss) else tf.constant(loss, tf.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(f"observe needs a loss, not {type(loss).__name__}") from error
        return loss

    def _poll(self) -> None:
        """The hooks have read the journals after each call, unless `tf.data` ran the update."""
        if _outermost_eager_call():
            for gate in list(self._gates):
                if gate.journal is not None and not gate.journal.in_session:
                    gate.collect()
            if self._cases:
                self._settle()

    @staticmethod
    def _applied() -> Any:
        """After a step's updates: whether the policy let them all run. In a graph, a tensor."""
        found = current_pass()
        applied, found.applied = found.applied, True
        return applied if in_reach(applied) else True

    def _take_cases(self) -> list[Case]:
        cases, self._cases = self._cases, []
        return cases


def guard_of(optimizer: Any) -> Guard | None:
    protection = protected.get(_core_of(optimizer))
    return None if protection is None else protection.guard


def _outermost_eager_call() -> bool:
    return tf.executing_eagerly() and _steps.local.step is None and _replay.local.replay is None


def _core_of(optimizer: Any) -> Any:
    if isinstance(optimizer, _v1.Optimizer):
        return _v1.core_of(optimizer)
    if "keras" in sys.modules:
        from nanguard.backends.tensorflow import _keras

        if isinstance(optimizer, _keras.Optimizer):
            if not _keras.on_tensorflow():
                raise TypeError(
                    "Keras is not running on TensorFlow; use nanguard.integrations.keras instead"
                )
            return _keras.core_of(optimizer)
    raise TypeError(
        "protect needs a Keras 3 optimizer or a tf.compat.v1.train.Optimizer, "
        f"not {type(optimizer).__module__}.{type(optimizer).__qualname__}"
    )


@functools.cache
def _install() -> None:
    _listeners.install()
    _calls.install()
    _v1.install()
    when_imported("keras", _install_for_keras)


def _install_for_keras() -> None:
    from nanguard.backends.tensorflow import _keras

    _keras.install()
