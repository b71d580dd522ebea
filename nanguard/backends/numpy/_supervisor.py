"""Takes each call of a NumPy step from its start to its report."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from nanguard.backends.numpy._explain.hook import traced
from nanguard.backends.numpy._explain.recorder import NumpyRecorder
from nanguard.backends.numpy._explain.replay import NumpyReplay
from nanguard.backends.numpy._protect.gate import NumpyGate, ProtectedParams
from nanguard.core import rules
from nanguard.core.measurements import Role
from nanguard.core.tree import flatten
from nanguard.guard.losses import find_loss, loss_value
from nanguard.guard.replay.failures import causes_of, evidence_in, notice_failure
from nanguard.guard.replay.sandbox import StepInfo
from nanguard.guard.side_state.variables import VariableReader
from nanguard.guard.step import StepCall, replaying
from nanguard.guard.supervisor import Report, Supervisor
from nanguard.patching.tracebacks import hide_own_frames


class NumpySupervisor(Supervisor):
    framework = "numpy"
    variable_reader = VariableReader()

    _failed: tuple[BaseException, NumpyReplay] | None = None  # if the last step has raised

    def on_uncaught(self, error: BaseException) -> None:
        failed, self._failed = self._failed, None
        if failed is not None and any(each is failed[0] for each in causes_of(error)):
            evidence, source = evidence_in(failed[0]), failed[1]
            if evidence.values and self.policy.replay and source.can_replay():
                source.has_raised = True
                notice_failure(self, failed[0], evidence, source)

    def protect(self, step: Callable[..., Any], params: Any) -> Callable[..., Any]:
        if getattr(step, "_nanguard_protected", None) is not None:
            return step
        return self.watch(step, ProtectedParams(params, self))

    def watch(
        self, step: Callable[..., Any], protected: ProtectedParams | None = None
    ) -> Callable[..., Any]:
        # Read at the first call, when the names that the step uses are all bound.
        read_info = functools.cache(lambda: StepInfo(step))

        @functools.wraps(step)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                if replaying():
                    return traced(step)(*args, **kwargs)
                call = _Call.running()
                if call is None or call.supervisor is not self:
                    return self._run(_Call(step, args, kwargs, self), read_info(), protected)
                call.join(protected)
                return traced(step)(*args, **kwargs)
            except BaseException as error:
                hide_own_frames(error, step)
                raise

        if protected is not None:
            vars(guarded)["_nanguard_protected"] = protected
        return guarded

    def observe(self, loss: Any) -> None:
        recorder = NumpyRecorder.current()
        if recorder is not None:
            recorder.target(Role.LOSS, loss)
        if not replaying():
            self.observed.add(loss_value(loss))

    def _run(self, call: _Call, info: StepInfo, protected: ProtectedParams | None) -> Any:
        source, self._failed = NumpyReplay(call, info, call.gates, self), None
        step = max((each.step for each in self.trackers.values()), default=0)
        recorder = None
        if self.wants_trace(step) and not (self.policy.replay and source.can_replay()):
            params = [protected.params] if protected else []
            source.recorder = recorder = NumpyRecorder(params, self.warn_on_error)
        with call:
            try:
                with recorder or contextlib.nullcontext():
                    call.join(protected)
                    result = source.call_step()
                    if recorder is not None:
                        recorder.conclude(find_loss(result), [each.params for each in call.gates])
            except BaseException as error:
                self._failed = (error, source) if self.run is not None else None
                for gate in call.gates:  # half an update is worse than none
                    gate.undo()
                raise
            loss = self._take_loss(call, result) if call.gates else None
            for gate in call.gates:
                if pending := gate.settle(loss):
                    with contextlib.suppress(ValueError):  # It may be cyclic.
                        source.results = flatten(result, strict=False)[1]
                    call.held.append(Report(gate.supervisor, pending, source))
        return result

    def _take_loss(self, call: _Call, result: Any) -> float | None:
        if observed := self.observed.take(call):
            return rules.mean_loss(observed)
        returned = find_loss(result)
        return None if returned is None else loss_value(returned)


class _Call(StepCall):
    """The outermost protected or watched call of one guard."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        supervisor: Supervisor,
    ) -> None:
        super().__init__(function, args, kwargs)
        self.supervisor = supervisor
        self.gates: list[NumpyGate] = []

    def join(self, protected: ProtectedParams | None) -> None:
        """Call before a protected step runs. Several calls of it make one update."""
        if protected is not None and all(
            each.params is not protected.params for each in self.gates
        ):
            self.gates.append(NumpyGate(protected))
