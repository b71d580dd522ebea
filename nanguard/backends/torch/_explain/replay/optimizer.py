"""Traces an update that sound gradients could not make safe, once it has been undone."""

from __future__ import annotations

import contextlib

import torch

from nanguard.backends.torch._explain.flight import state
from nanguard.backends.torch._explain.recorder import TorchRecorder
from nanguard.backends.torch._explain.replay.plan import Setting
from nanguard.backends.torch._explain.replay.sandbox import keep_attributes
from nanguard.backends.torch._explain.replay.screen import Screen
from nanguard.backends.torch._protect.parameters import Parameters
from nanguard.backends.torch._protect.snapshot import Snapshot, state_tensors
from nanguard.backends.torch._thread import thread
from nanguard.core.measurements import Role
from nanguard.diagnosis.trace import Trace
from nanguard.guard.replay.sandbox import replay_sandbox
from nanguard.reporting.failures import WarnOnError


def trace_update(
    optimizer: torch.optim.Optimizer,
    parameters: Parameters,
    spoiled: set[str],
    setting: Setting,
    warn_on_error: WarnOnError,
) -> Trace | None:
    """None if `step` cannot run by itself, as without its closure."""
    screen = Screen(together=False)
    recorder = TorchRecorder(setting.models, warn_on_error, screen.handle)
    recorder.expect_trouble()
    with contextlib.suppress(Exception), contextlib.ExitStack() as undo:
        undo.enter_context(state.neutral(setting.flight.sources))
        undo.callback(Snapshot(optimizer, parameters, "cpu").restore, optimizer)
        undo.callback(screen.undo)
        keep_attributes({k: v for k, v in vars(optimizer).items() if k != "state"}, undo)
        for attributes in (vars(optimizer), *optimizer.param_groups):
            undo.callback(attributes.update, dict(attributes))
        for group in optimizer.param_groups:
            keep_attributes(group, undo)
        undo.callback(setattr, thread, "updating", thread.updating)
        thread.updating = True  # which lets the call pass the guard
        with replay_sandbox(), recorder:
            optimizer.step()
            names, tensors = state_tensors(optimizer, parameters)
            named = zip([*parameters.names, *names], [*parameters.tensors, *tensors], strict=True)
            recorder.target(Role.RESULT, [each for name, each in named if name in spoiled])
        return recorder.result()
    return None
