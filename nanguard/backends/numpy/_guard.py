"""The guard for steps that change their parameters in place."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nanguard.backends._guard import BaseGuard
from nanguard.backends.numpy._gate import Gate
from nanguard.backends.numpy._hook import traced
from nanguard.backends.numpy._recording import Recorder, active
from nanguard.backends.numpy._snapshot import Snapshot
from nanguard.core.evidence import Role
from nanguard.core.losses import find_loss, loss_value
from nanguard.diagnosis.replay import Habits, RandomState, rehearsal, replaying
from nanguard.diagnosis.trace import Trace


@dataclass
class _Call:
    """The outermost protected or watched call that is running."""

    step: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random_state: RandomState
    observed_before: bool
    gates: list[Gate] = field(default_factory=list)


class Guard(BaseGuard):
    """Guards hand-written training steps on NumPy, PyOpenCL or CuPy arrays."""

    _framework = "numpy"
    _call: _Call | None = None
    _observed: float | None = None

    def protect(self, step: Callable[..., Any], params: Any) -> Callable[..., Any]:
        """Wraps `step`, which changes `params` in place and may return the loss.

        Only what is in `params` is undone, so put momenta and counters there too.
        """
        _require_callable(step)
        if getattr(step, "_nanguard_gate", None) is not None:
            return step
        return self._wrap(step, Gate(params, self._new_monitor))

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a function that calls a protected step, to check its loss and replay all of it."""
        _require_callable(step)
        return self._wrap(step, None)

    def observe(self, loss: Any) -> Any:
        recorder = active()
        if recorder is not None:
            recorder.target(Role.LOSS, loss)
        if not replaying():
            self._observed = loss_value(loss) + (self._observed or 0.0)
        return loss

    def _wrap(self, step: Callable[..., Any], gate: Gate | None) -> Callable[..., Any]:
        # Read at the first call, when the names that the step uses are all bound.
        read_habits = functools.cache(lambda: Habits(step))

        @functools.wraps(step)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if replaying():
                return traced(step)(*args, **kwargs)
            if self._call is not None:
                return self._enter(gate, step, args, kwargs)
            habits = read_habits()
            state = habits.random_state(args, kwargs)
            call = _Call(step, args, kwargs, state, self._observed is not None)
            return self._run(call, gate, replayable=not habits.draws_data(args, kwargs))

        guarded._nanguard_gate = gate or getattr(step, "_nanguard_gate", None)  # type: ignore[attr-defined]
        return guarded

    def _enter(
        self, gate: Gate | None, step: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        assert self._call is not None
        if gate is not None and gate not in self._call.gates:
            gate.begin()
            self._call.gates.append(gate)
        return traced(step)(*args, **kwargs)

    def _run(self, call: _Call, gate: Gate | None, *, replayable: bool) -> Any:
        recorder = None
        if not (replayable and self._policy.replay) and self._tracing(self._next_step()):
            recorder = Recorder([gate.params] if gate else [], self._shield)
        self._call = call
        try:
            with recorder or contextlib.nullcontext():
                result = self._enter(gate, call.step, call.args, call.kwargs)
                if recorder is not None:
                    recorder.conclude(find_loss(result), [each.params for each in call.gates])
        except BaseException:
            for begun in call.gates:  # half an update is worse than none
                begun.before.restore()
            raise
        finally:
            self._call = None
        self._finish(call, result)
        # The recorder cannot see a device's work, and would take what it sends back for input.
        on_host = all(each.on_host for each in call.gates)
        replay = functools.partial(self._replay, call) if replayable and on_host else None
        trace = recorder.trace if recorder and on_host else None
        self._settle(trace=trace, replay=replay, batch=(call.args, call.kwargs))
        return result

    def _next_step(self) -> int:
        return max((monitor.step for monitor in self._monitors), default=0)

    def _finish(self, call: _Call, result: Any) -> None:
        if not call.gates:
            return
        loss, self._observed = self._observed, None
        if loss is None and (returned := find_loss(result)) is not None:
            loss = loss_value(returned)
        for gate in call.gates:
            self._conclude(gate.monitor, *gate.finish(loss))

    def _replay(self, call: _Call) -> Trace | None:
        params = [gate.params for gate in call.gates]
        now = Snapshot(params)
        for gate in call.gates:
            gate.before.restore()
        recorder = Recorder(params, self._shield, undo=True)
        try:
            with rehearsal(call.random_state), recorder:
                result = traced(call.step)(*call.args, **call.kwargs)
                recorder.conclude(find_loss(result), params)
        finally:
            now.restore()
        if recorder.trace is not None and call.observed_before:
            recorder.trace.inexact = "which does not include the loss, computed outside the step"
        return recorder.trace


def _require_callable(step: Any) -> None:
    if not callable(step):
        raise TypeError(f"step must be a function, not {type(step).__name__}")
