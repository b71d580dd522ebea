"""Traces the steps of a loop that cannot be replayed, from the end of one update to the next."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch

from nanguard.backends.torch import _internals
from nanguard.diagnosis.trace import Trace
from nanguard.guard.sandbox import replaying
from nanguard.reporting.failures import WarnOnError

if TYPE_CHECKING:
    from nanguard.backends.torch._recorder import Recorder

_NOTHING = contextlib.nullcontext()
_IDLE_CALLS = 2000  # more than a frozen teacher makes within one step


def new_recorder(models: Iterable[torch.nn.Module], shield: WarnOnError) -> Recorder | None:
    with shield("the tracer"):
        from nanguard.backends.torch._recorder import Recorder

        return Recorder(models, shield)
    return None


class Tracer(threading.local):
    """A thread has one recorder, however many guards and optimizers want their steps traced."""

    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self._clients: weakref.WeakSet[Any] = weakref.WeakSet()
        self._stepped: set[int] = set()
        self._spent = False  # an update has been judged since the targets were marked
        self._idle = 0  # modules called in a row for evaluation
        self._asleep = False

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return _NOTHING if self.recorder is None else self.recorder.paused()

    def unseen(self, function: Callable[..., Any], *args: Any) -> Any:
        """Calls it paused. For every step's work, since `with` costs more than a call."""
        if self.recorder is None:
            return function(*args)
        with self.recorder.paused():
            return function(*args)

    def trace_for(self, gate: Any) -> Trace | None:
        return self.recorder.trace if self.recorder and gate in self._clients else None

    def before_backward(self) -> None:
        """One optimizer's bad loss must not be taken for the next one's."""
        if not self._clients:
            self.stop()
        elif self._spent and self.recorder is not None:
            self.recorder.trace.targets.clear()
            self._spent = False

    def before_forward(self, module: torch.nn.Module, args: Any) -> None:
        """Sleeps through evaluation, which may last for hours and need never end in an update."""
        if torch.compiler.is_compiling() or replaying() or _internals.inside_backward():
            return
        if self.recorder is None and not self._asleep:
            return  # The hook is for another thread.
        self._idle = 0 if module.training or torch.is_grad_enabled() else self._idle + 1
        if not self._clients:
            self.stop()
        elif self._idle == _IDLE_CALLS:
            self.stop(until_training=True)
        elif self._asleep and not self._idle:
            self._restart()

    def enrol(self, gate: Any) -> None:
        """Traces the gate's coming step."""
        self._clients.add(gate)
        if self.recorder is None or not (self._stepped or self.recorder.trace.targets):
            self._restart()

    def after_update(self, gate: Any, wanted: bool) -> None:
        """Starts afresh once each optimizer has had its turn: they may share a forward pass."""
        if not (wanted or self.recorder or self._asleep):
            return
        if wanted:
            self._clients.add(gate)
        else:
            self._clients.discard(gate)
        again, self._spent = id(gate) in self._stepped, True
        self._stepped.add(id(gate))
        waiting = any(id(each) not in self._stepped for each in self._clients)
        if self.recorder is None or again or not waiting:
            self._restart()

    def dismiss(self, gate: Any) -> None:
        self._clients.discard(gate)
        if not self._clients:
            self.stop()

    def reset(self) -> None:
        self._clients.clear()
        self.stop()

    def stop(self, *, until_training: bool = False) -> None:
        self._asleep = until_training
        if not until_training:
            _internals.set_forward_hook("tracer", None)
        recorder, self.recorder = self.recorder, None
        self._stepped.clear()
        self._spent = False
        if recorder is not None:
            recorder.stop()

    def _restart(self) -> None:
        self.stop()
        gates = list(self._clients)
        if gates:
            models = {id(model): model for gate in gates for model in gate.parameters.models}
            self.recorder = new_recorder(models.values(), gates[0].shield)
        if self.recorder is not None:
            self.recorder.start()
            _internals.allow_forward_hook()
            _internals.set_forward_hook("tracer", self.before_forward)


tracer = Tracer()
