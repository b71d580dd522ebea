"""The public guard."""

from __future__ import annotations

import functools
import math
import os
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import _dynet

from nanguard.backends._guard import BaseGuard
from nanguard.backends.dynet import _parameters, _pool, _recorder
from nanguard.backends.dynet._gate import Gate
from nanguard.backends.dynet._internals import graph, storage
from nanguard.backends.dynet._lines import lines
from nanguard.backends.dynet._trainers import Hooked, Protected
from nanguard.core.incident import Incident
from nanguard.core.policy import Policy
from nanguard.diagnosis.trace import Trace
from nanguard.guard.losses import find_loss, loss_value
from nanguard.reporting.reporter import Batch

_FOLLOWED_AFTER_INCIDENT = 50  # updates

guards: weakref.WeakSet[Guard] = weakref.WeakSet()


class Guard(BaseGuard):
    """Protects DyNet trainers, and explains a bad step from its own computation graph."""

    _framework = "dynet"
    # The version of the last graph in which any guard made an update.
    _updated_graph: ClassVar[int | None] = None

    def __init__(
        self,
        policy: Policy | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        super().__init__(policy, out=out, on_incident=on_incident)
        self._protected: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._gates: weakref.WeakSet[Gate] = weakref.WeakSet()
        self._batch: Batch | None = None  # inside `watch`
        self._updates = 0
        self._curious_until = 0
        self._counted_graph: int | None = None  # the version of the last whose loss was taken
        # Of the coming update: the sum of its losses so far, and the first of its graphs to go bad.
        self._loss: float | None = None
        self._early_trace: Trace | None = None
        guards.add(self)

    def protect(self, trainer: Any, model: Any) -> Any:
        """Returns the trainer to use from now on. `model` is the collection that it trains."""
        if not isinstance(trainer, _dynet.Trainer):
            raise TypeError(f"expected a DyNet Trainer, not {type(trainer).__name__}")
        if not isinstance(model, _dynet.ParameterCollection):
            raise TypeError(f"expected a DyNet ParameterCollection, not {type(model).__name__}")
        if type(trainer) is Protected:
            return trainer
        checkable = model.parameter_count() and _parameters.in_place()
        if checkable and not storage.trains(trainer, model):
            raise ValueError("this trainer was made for another ParameterCollection than `model`")
        if isinstance(trainer, Hooked):
            trainer._nanguard_adopt(self, model)
            return trainer
        protected = self._protected.get(id(trainer))
        if protected is None:
            update = self._guard_update(trainer, model, trainer.update)
            protected = self._protected[id(trainer)] = Protected(trainer, update)
        return protected

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a training step, so that its incidents name their lines and save their batch."""
        if not callable(step):
            raise TypeError(f"watch needs a function, not {type(step).__name__}")

        @functools.wraps(step)
        def watched(*args: Any, **kwargs: Any) -> Any:
            outer, self._batch = self._batch, (args, kwargs)
            updates = self._updates
            self._follow_lines()
            try:
                result = step(*args, **kwargs)
            finally:
                self._batch = outer
                if lines.busy:
                    self._learn_lines()
            if self._updates == updates:  # the update is still to come
                with self._shield("reading the step's loss"):
                    loss = find_loss(result)
                    if loss is not None:
                        self.observe(loss)
            return result

        return watched

    def observe(self, loss: Any) -> Any:
        """Shows the guard a loss of the coming update, as an expression or a number; returns it.

        The guard sees the loss of the last graph by itself. Where an update sums the gradients of
        several graphs, observe each one's loss before renewing the graph.
        """
        value = loss_value(loss)
        self._add_loss(value)
        if not math.isfinite(value):
            self._learn_lines()
            self._keep_bad_graph(_recorder.index_of(loss))
        return loss

    def _guard_update(self, trainer: Any, model: Any, update: Callable[[], None]) -> Any:
        gate = Gate(trainer, model, update, self._new_monitor)
        self._gates.add(gate)
        lines.expect_news()
        self._follow_lines()
        return functools.partial(self._update, gate)

    def _update(self, gate: Gate) -> None:
        if lines.busy:
            self._learn_lines()
        early_trace, self._early_trace = self._early_trace, None
        version, monitor = _dynet.cg_version(), gate.monitor
        reused = gate.last_graph == version
        Guard._updated_graph = gate.last_graph = version
        evidence, ruling = gate.step(self._take_loss())
        self._conclude(monitor, evidence, ruling)
        self._updates += 1
        try:
            if self._cases:
                self._explain_step(monitor.step - 1, early_trace)
        finally:
            if ruling.reading.nonfinite:
                self._curious_until = self._updates + _FOLLOWED_AFTER_INCIDENT
                self._clean_pool(reused)
        self._follow_lines()

    def _add_loss(self, loss: float) -> None:
        self._loss, self._counted_graph = (self._loss or 0.0) + loss, _dynet.cg_version()

    def _take_loss(self) -> float | None:
        own = graph.root_value()
        unseen = self._loss is None or self._counted_graph != _dynet.cg_version()
        if own is not None and (unseen or not math.isfinite(own)):
            self._add_loss(own)
        loss, self._loss = self._loss, None
        return loss

    def _explain_step(self, step: int, early_trace: Trace | None) -> None:
        def read() -> Trace | None:
            return early_trace or _recorder.trace_graph(self._names())

        trace = None
        if self._tracing(step) and self._cases[0].kind == "nonfinite":
            with self._shield("reading the graph"):
                trace = read()
        self._settle(trace=trace, replay=read, batch=self._batch)
        found = self._incidents[-1].diagnosis
        if found is not None and found.op and not found.line:
            lines.expect_news()

    def _before_renewal(self) -> None:
        """Looks at a graph whose gradients will outlive it, as part of a later update."""
        loss = graph.root_value() if self._gates else None
        if loss is None:
            return
        if self._counted_graph != _dynet.cg_version():
            self._add_loss(loss)
        self._learn_lines()
        if not math.isfinite(loss) or any(gate.gradients_look_bad() for gate in self._gates):
            self._keep_bad_graph(None)

    def _keep_bad_graph(self, loss: int | None) -> None:
        self._clean_pool(reused=False)
        if self._early_trace is None and self._policy.replay:
            with self._shield("reading the graph"):
                trace = _recorder.trace_graph(self._names(), [] if loss is None else [loss])
                self._early_trace = trace if trace and _recorder.is_bad(trace) else None

    def _clean_pool(self, reused: bool) -> None:
        with self._shield("clearing DyNet's memory pool"):
            _pool.clean_at_renewal()
            if reused:
                _pool.clean_products()

    def _follow_lines(self) -> None:
        """A bare loop is followed only under `nanguard run`, or for a while after an incident."""
        invited = self._session is not None or self._batch is not None
        always = self._tracing(0 if self._latest is None else self._latest.step)
        if always or (self._policy.replay and (invited or self._updates < self._curious_until)):
            lines.follow(always)

    def _learn_lines(self) -> None:
        lines.pause()
        try:
            lines.learn()
        except Exception as error:
            self._shield.warn("recording source lines", error)

    def _names(self) -> dict[Any, str]:
        every = [gate.parameters for gate in self._gates]
        return dict(pair for each in every for pair in zip(each.keys, each.names, strict=True))
