"""Joins Keras to the JAX adapter, to which Keras's optimizer looks like one of optax's."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import keras

from nanguard.backends.jax import Guard
from nanguard.backends.jax._trainers import holding_stops, show_scale, user_guarded
from nanguard.integrations.keras._link import rebuilt_train_function
from nanguard.integrations.keras._metrics import withheld_steps
from nanguard.integrations.keras._optimizers import (
    build,
    core_of,
    loss_scale,
    optimizers_of,
    state_of,
)
from nanguard.integrations.keras._variables import by_name
from nanguard.patching.patches import shadowed

__all__ = ["Guard", "Training", "guard_of"]

# The lists of the state that Keras passes from step to step, by its own names for them.
_GROUPS = (
    "trainable_variables",
    "non_trainable_variables",
    "optimizer_variables",
    "metrics_variables",
)


def guard_of(optimizer: Any) -> None:
    """Only a callback guards a Keras optimizer on this backend."""


class Training:
    def __init__(self, guard: Guard, model: keras.Model) -> None:
        if keras.config.is_nnx_enabled():
            raise RuntimeError("GuardCallback cannot guard Keras in its NNX mode")
        self._guard, self._model = guard, model
        self._views = [_OptimizerView(guard, each) for each in optimizers_of(model)]

    def train_function(self) -> Callable[..., Any]:
        model = self._model
        train_step, shardings = model.train_step, model._get_state_sharding_spec
        names = functools.cache(lambda: _names_in_state(model))  # once the model is built

        def named(state: Sequence[Any]) -> Any:
            """The adapter tells state from other results by name, and so do its messages."""
            return tuple(
                OrderedDict(zip(*each, strict=True)) for each in zip(names(), state, strict=True)
            )

        def step(state: Any, batch: Any) -> Any:
            with contextlib.ExitStack() as stack:
                stack.enter_context(user_guarded())
                for view in self._views:
                    stack.enter_context(view.intercepting())
                logs, new_state = train_step(_listed(state), batch)
            return logs, named(new_state)

        with shadowed(model, "_get_state_sharding_spec", lambda: named(shardings())):
            inner = rebuilt_train_function(model, self._guard.watch(step))
        return lambda state, batches: self._call(inner, named(state), batches)

    def _call(self, train_function: Callable[..., Any], state: Any, batches: Any) -> Any:
        withheld = withheld_steps(self._guard)
        # The model's variables have been donated to the step, and only its result has them.
        with holding_stops() as stops:
            logs, state = train_function(state, batches)
        state = _listed(state)
        if stops:
            self._model._jax_state = dict(zip(_GROUPS, state, strict=True))
            self._model.state_sync()
            raise stops[0]
        if withheld != withheld_steps(self._guard):
            logs = self._logs_without_batch(logs, state[-1])
        return logs, state

    def _logs_without_batch(self, logs: Any, metrics: Sequence[Any]) -> Any:
        with keras.StatelessScope(list(zip(self._model.metrics_variables, metrics, strict=True))):
            results = self._model.get_metrics_result()
        return {name: results.get(name, value) for name, value in logs.items()}


class _Transformation(NamedTuple):
    init: Callable[..., Any]
    update: Callable[..., Any]


class _OptimizerView:
    """Sends a Keras optimizer's `stateless_apply` through a protected transformation."""

    def __init__(self, guard: Guard, optimizer: Any) -> None:
        self._optimizer, self._original = optimizer, optimizer.stateless_apply
        self._guarded = guard.protect(_Transformation(dict, self._update))

    def intercepting(self) -> contextlib.AbstractContextManager[None]:
        return shadowed(self._optimizer, "stateless_apply", self._apply)

    def _apply(self, optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
        optimizer = self._optimizer
        before = dict(zip(map(id, optimizer.variables), optimizer_variables, strict=True))
        values = dict(before)
        with keras.StatelessScope(list(zip(optimizer.variables, optimizer_variables, strict=True))):
            scale = loss_scale(optimizer)
        if core_of(optimizer) is not optimizer:
            show_scale(scale)
        if scale is not None:
            # The adapter would look through a bare division, as it does through clipping.
            grads = [None if each is None else jnp.copy(each / scale) for each in grads]
        names = list(by_name(build(optimizer)))
        weights = OrderedDict(zip(names, trainable_variables, strict=True))
        # A scaler's own variables stay outside: they must change on the overflows that it skips.
        gated = state_of(core_of(optimizer))
        updates, state = self._guarded.update(
            OrderedDict(zip(names, grads, strict=True)),
            {name: values[id(each)] for name, each in gated.items()},
            weights,
            values=values,
            scale=scale,
        )
        if core_of(optimizer) is not optimizer:
            # The adapter knows a count for state only if its new value is computed from its old.
            old = before[id(optimizer.step_counter)]
            values[id(optimizer.step_counter)] = old + (values[id(optimizer.step_counter)] - old)
        values |= {id(each): state[name] for name, each in gated.items()}
        return [weights[name] + updates[name] for name in names], list(values.values())

    def _update(self, grads: Any, state: Any, weights: Any, *, values: Any, scale: Any) -> Any:
        """`values` are those of all the optimizer's variables, and get the new ones."""
        given = [each if each is None or scale is None else each * scale for each in grads.values()]
        new, variables = self._original(list(values.values()), given, list(weights.values()))
        values.update(zip(list(values), variables, strict=True))
        updates = OrderedDict(
            (name, to - weights[name]) for name, to in zip(weights, new, strict=True)
        )
        gated = state_of(core_of(self._optimizer))
        return updates, {name: values[id(each)] for name, each in gated.items()}


def _names_in_state(model: keras.Model) -> list[list[str]]:
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    *names, metrics = (list(by_name(group)) for group in groups)
    # Under this name they are put back on a skip, but a NaN in them makes no step bad.
    return [*names, [f"metrics/{name}" for name in metrics]]


def _listed(state: Any) -> tuple[list[Any], ...]:
    return tuple(list(group.values()) for group in state)
