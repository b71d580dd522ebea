"""Runs a bad step again under the recorder, and leaves no mark on the run."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from nanguard.backends.torch._explain.sandbox import ReplaySandbox
from nanguard.backends.torch._explain.step_call import AFTER_UPDATES, TorchCall
from nanguard.backends.torch._explain.tracing import new_recorder, stop_tracing
from nanguard.backends.torch._protect.parameters import Parameters
from nanguard.backends.torch._protect.snapshot import Pairs, load
from nanguard.backends.torch._thread import thread
from nanguard.core.measurements import Role
from nanguard.diagnosis.trace import Trace
from nanguard.guard.replay.sandbox import ReplayEnd
from nanguard.reporting.failures import WarnOnError


def reach_update(closure: Callable[[], Any] | None) -> Any:
    """Takes the place of a protected update during a replay."""
    loss = None if closure is None else closure()
    thread.updates_to_pass -= 1
    if thread.updates_to_pass < 0:
        raise ReplayEnd
    return loss


def replay(
    calls: Sequence[TorchCall],
    update: int,
    parameters: Parameters,
    earlier: Pairs,
    warn_on_error: WarnOnError,
) -> Trace | None:
    """Traces `calls`, as far as the last one's update number `update`.

    `earlier` holds what tensors held during the bad step, where they have changed since.
    """
    stop_tracing()
    recorder = new_recorder(parameters.models, warn_on_error)
    sandbox = ReplaySandbox(parameters)
    with sandbox.preserved():
        load(earlier)
        with recorder or contextlib.nullcontext():
            for call in calls:
                thread.updates_to_pass = update if call is calls[-1] else call.updates
                call.repeat(recorder.inputs if recorder else lambda *_: None)
        if recorder is None:
            return None
        if all(value.marks is None for _, value in recorder.trace.targets):
            for gradient in parameters.gradients()[1]:  # The step may spoil them after `backward`.
                recorder.target(Role.GRADIENT, gradient)
        for buffer in sandbox.buffers():
            recorder.target(Role.BUFFER, buffer)
    doubts = [recorder.trace.inexact, *(call.inexact for call in calls)]
    doubts.append(AFTER_UPDATES if sandbox.saw_update else None)
    recorder.trace.inexact = next(filter(None, doubts), None)
    return recorder.result()
