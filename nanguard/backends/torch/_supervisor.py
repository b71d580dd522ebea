"""Keeps a guard's optimizers, and follows each watched step."""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from nanguard.backends.torch import _internals, _moments
from nanguard.backends.torch._arrays.device import capturing
from nanguard.backends.torch._device.gate import catch_up
from nanguard.backends.torch._explain import interface as explain
from nanguard.backends.torch._explain.update import UpdateReplay
from nanguard.backends.torch._internals import versions
from nanguard.backends.torch._protect import ranks
from nanguard.backends.torch._protect.backward import scalar
from nanguard.backends.torch._protect.buffers import remove_unused_hook, take_up_edits
from nanguard.backends.torch._protect.optimizer import ProtectedOptimizer, protected_of
from nanguard.backends.torch._protect.step import unwrap_step, wrap_step
from nanguard.backends.torch._thread import thread
from nanguard.core.pending import PendingIncident
from nanguard.guard.interfaces import Replayable
from nanguard.guard.step import replaying
from nanguard.guard.supervisor import Supervisor, show_uncaught
from nanguard.patching.tracebacks import hide_own_frames

_NOTHING_PROTECTED = (
    "this guard watches a step but protects no optimizer; call guard.protect(optimizer, model)"
)


class Dismissible(Protocol):
    def dismiss(self) -> None: ...


class TorchSupervisor(Supervisor):
    framework = "torch"
    rank = staticmethod(ranks.rank)
    distributed = staticmethod(ranks.in_process_group)

    def set_up(self) -> None:
        _moments.probe_untested_release()
        if not versions.CAN_TRACE:
            self.policy = dataclasses.replace(self.policy, replay=False)
        self.dependents: weakref.WeakSet[Dismissible] = weakref.WeakSet()  # are dismissed with it
        self._protected: weakref.WeakSet[ProtectedOptimizer] = weakref.WeakSet()

    def protect(
        self,
        optimizer: torch.optim.Optimizer,
        wrappers: Sequence[Any],
        models: Sequence[torch.nn.Module],
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        """Adopts the optimizer, and wraps its `step`. `wrappers` are trainers' stand-ins for it."""
        self.adopt(optimizer, models)
        if scaler is not None and type(scaler) is not versions.GradScaler:
            for name in _moments.SCALER_METHODS.keys() & vars(type(scaler)):
                _moments.SCALER_METHODS[name].apply(self, owner=type(scaler))
        if wrap_step(optimizer):
            for wrapper in wrappers:
                _internals.rebind_step(wrapper, optimizer)

    def adopt(self, optimizer: torch.optim.Optimizer, models: Sequence[torch.nn.Module]) -> None:
        """Becomes the optimizer's supervisor, in place of any other."""
        for moment in (_moments.PROTECT, _moments.GRAPHS, _moments.DEEPSPEED):
            moment.apply(self)
        for moment in _moments.SCALER_METHODS.values():
            moment.apply(self)
        protected = protected_of(optimizer)
        if protected is not None and protected.supervisor is self:
            if models and list(map(id, models)) != list(map(id, protected.parameters.models)):
                protected.attach(optimizer, models)
            return
        if protected is not None:
            protected.close()
            models = models or protected.parameters.models
        ProtectedOptimizer(self, self._protected, optimizer, models)

    def release(self, optimizer: torch.optim.Optimizer) -> None:
        """Stops guarding the optimizer, and leaves it out of `state_dict`."""
        protected = protected_of(optimizer)
        if protected is not None and protected.supervisor is self:
            self.poll_without_raising()
            protected.close()
            unwrap_step(optimizer)
            self.drop(protected.tracker)

    def poll(self) -> None:
        """Only the thread that trains may replay a step, and not in the middle of an update."""
        for protected in [each for each in list(self._protected) if each.unread.steps]:
            is_ours = protected.backward.training_thread == threading.get_ident()
            busy = thread.updating or replaying() or _internals.inside_backward()
            if is_ours and not (busy or capturing()):
                explain.unlogged(catch_up, protected)

    def close(self) -> bool:
        """The script may have dropped its last batch."""
        with explain.paused(), self.warn_on_error("checking the buffers"):
            for buffers in {each for peer in list(self._protected) for each in peer.buffers}:
                buffers.repair_if_used()
        return super().close()

    def dismiss(self) -> None:
        for dependent in list(self.dependents):
            dependent.dismiss()
        for protected in list(self._protected):
            if (optimizer := protected.optimizer()) is not None:
                self.release(optimizer)
        explain.stop(self)
        remove_unused_hook()

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                if thread.watching or replaying():
                    return step(*args, **kwargs)
                if not (self.trackers or self.run):
                    self.say_once(_NOTHING_PROTECTED, _NOTHING_PROTECTED)
                take_up_edits()
                return explain.run_watched(step, args, kwargs)
            except BaseException as error:
                hide_own_frames(error, step)
                if isinstance(error, Exception | SystemExit) and not replaying():
                    show_uncaught(error)
                raise

        return watched

    def on_uncaught(self, error: BaseException) -> None:
        explain.on_uncaught(self, error)

    def observe(self, loss: torch.Tensor | float) -> None:
        if isinstance(loss, torch.Tensor):
            with explain.paused():
                explain.note_loss(loss)
                loss = scalar(loss if loss.is_floating_point() else loss.float())
        if not replaying():
            self.observed.add(loss)

    def trace_hint(self, pending: PendingIncident) -> str:
        if versions.CAN_TRACE:
            return super().trace_hint(pending)
        return versions.CANNOT_TRACE if self.is_new("cannot trace") else ""

    def report(self, pending: PendingIncident, source: Replayable | None = None) -> None:
        try:
            with explain.paused():
                super().report(pending, source)
        finally:
            if isinstance(source, UpdateReplay):
                source.after_report()
