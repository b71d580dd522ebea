"""Traces the steps of a loop that cannot be replayed, from the end of one update to the next."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from nanguard.core.evidence import Role
from nanguard.core.shield import Shield
from nanguard.diagnosis.trace import Trace

if TYPE_CHECKING:
    from nanguard.backends.torch._recorder import Recorder

_NOTHING = contextlib.nullcontext()


def new_recorder(models: Iterable[torch.nn.Module], shield: Shield) -> Recorder | None:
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

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return _NOTHING if self.recorder is None else self.recorder.paused()

    def target(self, role: Role, tensor: torch.Tensor) -> None:
        if self.recorder is not None:
            self.recorder.target(role, tensor)

    def trace_for(self, gate: Any) -> Trace | None:
        return self.recorder.trace if self.recorder and gate in self._clients else None

    def before_backward(self) -> None:
        """One optimizer's bad loss must not be taken for the next one's."""
        if self.recorder is not None and self._spent:
            self.recorder.trace.targets.clear()
            self._spent = False

    def enrol(self, gate: Any) -> None:
        """Traces the gate's coming step."""
        self._clients.add(gate)
        if self.recorder is None or not (self._stepped or self.recorder.trace.targets):
            self._restart()

    def after_update(self, gate: Any, wanted: bool) -> None:
        """Starts afresh once each optimizer has had its turn: they may share a forward pass."""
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
        self.check()

    def check(self) -> None:
        """Stops if those who asked are gone."""
        if self.recorder is not None and not self._clients:
            self.stop()

    def stop(self) -> None:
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


tracer = Tracer()
