"""Guards a step that is captured in a CUDA graph, whose replays run no Python of the step's."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from nanguard.backends.torch._arrays.device import capturing
from nanguard.backends.torch._device.gate import (
    DeviceGate,
    catch_up,
    may_decide_on_device,
    takes_a_flag,
)
from nanguard.backends.torch._device.unread import Sent, UnreadStep
from nanguard.backends.torch._explain import interface as explain
from nanguard.backends.torch._protect.gate import TorchGate
from nanguard.backends.torch._protect.measure import Reading
from nanguard.backends.torch._protect.optimizer import ProtectedOptimizer
from nanguard.backends.torch._protect.ranks import in_process_group, rank
from nanguard.core.pending import PendingIncident
from nanguard.core.sites import Site, current_site
from nanguard.guard.step import replaying

_UNPROTECTED = (
    "the step of {} that is captured in a CUDA graph is not protected. That takes Adam, AdamW or "
    "SGD with fused=True, one process, one GPU, and buffers that are updated in place"
)
_UNVERIFIED = (
    "in a CUDA graph, gradients and losses are checked, but not what an update makes of float16 "
    "weights or of a tiny epsilon"
)
_UNREAD_REPLAYS = 4  # The host may run this far ahead.


class _Captured(NamedTuple):
    protected: weakref.ref[ProtectedOptimizer]
    reading: Reading
    joined: torch.Tensor  # which each replay fills
    site: Site | None
    memory: object  # that the graph writes, and so must stay allocated


_in_capture: list[_Captured] = []
_graphs: weakref.WeakKeyDictionary[Any, list[_Captured]] = weakref.WeakKeyDictionary()


def gate_for(protected: ProtectedOptimizer, optimizer: torch.optim.Optimizer) -> TorchGate:
    """The gate for the coming update. Earlier ones are reported first."""
    tensors = protected.parameters.tensors
    if not (tensors and tensors[0].is_cuda):
        return TorchGate(protected, optimizer)
    if capturing():
        return _CaptureGate(protected, optimizer)
    protected.supervisor.raise_postponed()
    catch_up(protected)
    protected.unread.inputs.compare()
    on_device = takes_a_flag(optimizer) and may_decide_on_device(protected)
    return (DeviceGate if on_device else TorchGate)(protected, optimizer)


class _CaptureGate(DeviceGate):
    def admit(self, loss: Any = None) -> bool:
        protected, optimizer, self._loss = self.protected, self.optimizer, loss
        protected.tracker.drop_snapshots()  # A rollback would move the state that the graph uses.
        reading = self._start_reading(verify_weights=False)
        if isinstance(reading, Reading) and takes_a_flag(optimizer) and not in_process_group():
            self._set_flag(reading, withhold=protected.tracker.policy.action != "warn")
        if self._flag is None and not rank():
            text = _UNPROTECTED.format(type(optimizer).__name__)
            protected.supervisor.say_once(text, text)
        elif self._flag is not None and (self._reading.narrow or self._reading.doubtful):
            protected.supervisor.say_once(_UNVERIFIED, _UNVERIFIED)
        return True

    def reconsider(self, loss: Any) -> None:
        """A closure's further evaluations cannot be read here."""

    def finish(self) -> PendingIncident | None:
        if self._flag is not None:
            protected, joined = self.protected, self._after_update()
            memory = self._pairs, list(protected.unread.scratch.values())
            _in_capture.append(
                _Captured(weakref.ref(protected), self._reading, joined, current_site(), memory)
            )
        return None

    def after_no_incident(self) -> None:
        self.protected.explainer.after_update()


def on_capture_begin(begin: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    _in_capture.clear()  # of a capture that has failed
    return begin(graph, *args, **kwargs)


def on_capture_end(end: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = end(graph, *args, **kwargs)
    _graphs[graph] = _in_capture.copy()
    _in_capture.clear()
    return result


def on_replay(replay: Callable[..., Any], graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = replay(graph, *args, **kwargs)
    if _graphs.get(graph) and not replaying():
        explain.call_paused(_after_replay, _graphs[graph])
    return result


def _after_replay(steps: list[_Captured]) -> None:
    for step in steps:
        if (protected := step.protected()) is not None and not capturing():
            protected.unread.add(UnreadStep(step.reading, Sent.start(step.joined), step.site))
            protected.supervisor.raise_postponed()
            catch_up(protected, leave=_UNREAD_REPLAYS)
