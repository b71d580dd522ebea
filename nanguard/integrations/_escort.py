"""What the callbacks for PyTorch's trainers do alike: guard a run and its checkpoints."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nanguard.backends.torch._gate import Gate, gate_of
from nanguard.backends.torch._guard import Guard, _unwrap
from nanguard.backends.torch._parameters import holds_floats, unwrapped
from nanguard.backends.torch._tracing import tracer
from nanguard.core.incident import Incident, printable
from nanguard.core.policy import Policy
from nanguard.core.scan import scan
from nanguard.core.stats import ScanResult, Stats


class Escort:
    """A guard, with the model and the optimizers that a trainer has at present.

    A `modest` one, as `nanguard run` makes, gives way to a guard that the script has installed.
    """

    def __init__(
        self,
        policy: Policy | None = None,
        out: str | os.PathLike[str] | None = None,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        self.guard = self._own = Guard(policy, out=out, on_incident=on_incident)
        self.modest = False
        self._settings = policy, out, on_incident
        self._model: torch.nn.Module | None = None
        self._given: list[Any] = []
        self._gates: dict[Gate, torch.optim.Optimizer] = {}
        self._buffers_at_start: dict[str, Stats] = {}
        self._resumed: dict[str, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A trainer is pickled to start its workers. The copy guards nothing until it trains."""
        return Escort, self._settings, self.guard.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.guard.load_state_dict(state)

    def follow(self, optimizers: Sequence[Any], model: torch.nn.Module, scaler: Any) -> None:
        """Call before each step: a trainer may replace its optimizers at any time."""
        if model is not self._model or list(map(id, optimizers)) != list(map(id, self._given)):
            self._protect(optimizers, model, scaler)
        if self._resumed is not None:
            state, self._resumed = self._resumed, None
            self._load(state)

    def resume(self, state: dict[str, Any]) -> None:
        """The state is loaded once more at the next step, when the optimizers are known."""
        self._resumed = state if self._load(state) else None

    def may_save(self, otherwise: str, confer: bool = True) -> bool:
        """False, on all ranks, if the run is poisoned. `otherwise` ends the warning."""
        if not self._gates:
            return True
        bad: list[str] = []
        with tracer.paused():
            with self.guard._shield("the check of the checkpoint"):
                bad = self._poisoned()
            ranks = next(iter(self._gates)).ranks if confer else None
            names = [name for each in ranks.exchange(bad[:1]) for name in each] if ranks else bad
        if names and not self.guard._rank():
            message = printable(f"{names[0]} is not finite, so {otherwise}")
            logging.getLogger("nanguard").warning("nanguard: %s", message)
        return not names

    def _protect(self, optimizers: Sequence[Any], model: torch.nn.Module, scaler: Any) -> None:
        scaler = scaler if isinstance(scaler, torch.amp.GradScaler) else None
        gates = {}
        for optimizer in optimizers:
            if not optimizer.param_groups:  # Lightning's stand-in for no optimizer
                continue
            inner = _unwrap(optimizer)[0]
            gate = gate_of(inner)
            if self.modest and gate is not None and getattr(inner.step, "_nanguard", False):
                self.guard = gate.guard
            else:
                self.guard.protect(optimizer, model, scaler)
                gate = gate_of(inner)
            assert gate is not None
            gates[gate] = inner
        # A former optimizer's state must not go into checkpoints, for its successor to resume.
        for gate in self._gates.keys() - gates.keys():
            self._own._release(self._gates[gate])
        self._gates, self._given, self._model = gates, list(optimizers), model
        self._buffers_at_start = dict(self._scan_buffers().items())
        self.guard._routine = None

    def _load(self, state: dict[str, Any]) -> bool:
        with self.guard._shield("resuming from the checkpoint"):
            self.guard.load_state_dict(state)
            return True
        return False

    def _poisoned(self) -> list[str]:
        names = [
            fault.name
            for gate, optimizer in self._gates.items()
            for fault in gate.gauge.dead_weights(optimizer)
        ]
        # Masks are often cached in buffers as they are first needed, so -inf proves nothing.
        for name, now in self._scan_buffers().items():
            before = self._buffers_at_start.get(name, now._replace(nan=0))
            if now.nan > before.nan or now.posinf > before.posinf:
                names.append(name)
        return names

    def _scan_buffers(self) -> ScanResult:
        named = () if self._model is None else unwrapped(self._model).named_buffers()
        with tracer.paused():
            return scan({name: each for name, each in named if holds_floats(each)})
