"""The public guard for JAX."""

from __future__ import annotations

import copy
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from nanguard.backends._guard import BaseGuard
from nanguard.backends.jax import _calls, _gradients, _markers, _watch
from nanguard.backends.jax._update import Ward
from nanguard.core.incident import Diagnosis, Incident
from nanguard.core.monitor import Case
from nanguard.core.policy import Policy
from nanguard.diagnosis.investigator import Replay
from nanguard.diagnosis.trace import Trace
from nanguard.guard.losses import loss_value


class Guard(BaseGuard):
    """Keeps bad steps away from a JAX training run, and explains them.

    Args:
        policy: what to do about a bad step; by default, skip it.
        out: a folder for the incident log, the history and the offending batches.
        on_incident: called with each `Incident`.
    """

    _framework = "jax"

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        _calls.install()
        _gradients.install()
        super().__init__(policy, out=out, on_incident=on_incident)
        self._wards: dict[Any, Ward] = {}
        self._splits: list[Any] = []  # of the call that is being settled

    def protect(self, tx: Any) -> Any:
        """Returns the optax transformation with its updates guarded. Its state stays the same.

        Protect the outermost one: inside `optax.MultiSteps`, a NaN would already have been
        accumulated.
        """
        if not all(callable(getattr(tx, name, None)) for name in ("init", "update")):
            raise TypeError(
                "protect needs an optax transformation, which has init and update, "
                f"not {type(tx).__name__}"
            )
        if isinstance(tx.update, _Guarded):
            return tx
        ward = Ward(self)
        return _like(tx, _Guarded(ward.init, tx.init), _Guarded(ward.update, tx.update))

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a training step, outside any `jit`, so that its loss is checked too.

        Without `jit` it also puts back the other state that a skipped step returns.
        """
        if not callable(step):
            raise TypeError(f"watch needs a function, not {type(step).__name__}")
        return step if isinstance(step, _watch.Watched) else _watch.Watched(self, step)

    def observe(self, loss: Any) -> Any:
        """Shows the guard the loss of the coming update, inside `jit` or outside; returns it."""
        if not (isinstance(loss, int | float) or hasattr(loss, "dtype")):
            raise TypeError(f"observe needs a number or an array, not {type(loss).__name__}")
        if _calls.place_among_last_results(loss) is None:
            _markers.show_loss(loss)
        else:
            _watch.judge_late(self, _calls.thread.last, loss_value(loss))
        return loss

    def value_and_grad(
        self,
        fun: Callable[..., Any],
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        **options: Any,
    ) -> Callable[..., Any]:
        """`jax.value_and_grad` for a hand-written update: each call is a step under the policy.

        The gradients of a skipped step are zero. If the `jit` that takes them also applies them,
        its results are put back whole, momentum included.
        """
        differentiate = jax.value_and_grad(fun, argnums, has_aux, **options)
        ward = self._ward_for(fun)

        @functools.wraps(fun)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            with _gradients.look(), _gradients.claim():
                value, gradients = differentiate(*args, **kwargs)
            chosen = (
                args[argnums] if isinstance(argnums, int) else tuple(args[at] for at in argnums)
            )
            return value, ward.gradients(gradients, chosen)

        return guarded

    def grad(
        self,
        fun: Callable[..., Any],
        argnums: int | Sequence[int] = 0,
        has_aux: bool = False,
        **options: Any,
    ) -> Callable[..., Any]:
        """`jax.grad`, guarded like `value_and_grad`."""
        both = self.value_and_grad(fun, argnums, has_aux, **options)

        @functools.wraps(fun)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            value, gradients = both(*args, **kwargs)
            return (gradients, value[1]) if has_aux else gradients

        return guarded

    def _ward_for(self, fun: Callable[..., Any]) -> Ward:
        """`guard.grad(f)` is often written inside the step, with a new closure each time."""
        inner = getattr(fun, "func", fun)
        key = getattr(inner, "__code__", type(inner))
        if key not in self._wards:
            self._wards[key] = Ward(self)
        return self._wards[key]

    def _arm(self, case: Case) -> str:
        return "this step was not replayed; nanguard.explain(step, ...) finds the line and cause"

    def _explain(self, case: Case, trace: Trace | None, replay: Replay | None) -> Diagnosis | None:
        """A sharded `jit` computes as one device, so only the rows can tell which is at fault."""
        diagnosis = super()._explain(case, trace, replay)
        for sharding, shape in self._splits:
            if diagnosis and diagnosis.rows and shape[0] == diagnosis.batch_size:
                parts = [
                    range(shape[0])[at[0]] for at in sharding.devices_indices_map(shape).values()
                ]
                case.evidence.origin = [diagnosis.rows[0] in part for part in parts].index(True)
                break
        return diagnosis

    @staticmethod
    def _rank() -> int:
        return jax.process_index() if jax.distributed.is_initialized() else 0

    @staticmethod
    def _distributed() -> bool:
        return jax.distributed.is_initialized() and jax.process_count() > 1


class _Guarded(functools.partial):
    """A function of a protected transformation. Copies of a train state share its guard."""

    def __deepcopy__(self, memo: dict[int, Any]) -> _Guarded:
        return self


class _Transformation(NamedTuple):
    init: Callable[..., Any]
    update: Callable[..., Any]


def _like(tx: Any, init: Callable[..., Any], update: Callable[..., Any]) -> Any:
    """Of the same type as `tx`: optax goes by that, and `MultiSteps` has further methods."""
    if isinstance(tx, tuple) and hasattr(tx, "_replace"):
        return tx._replace(init=init, update=update)
    try:
        twin = copy.copy(tx)
        if twin is tx:  # a class
            return _Transformation(init, update)
        twin.init, twin.update = init, update
    except (AttributeError, TypeError):
        return _Transformation(init, update)
    return twin
