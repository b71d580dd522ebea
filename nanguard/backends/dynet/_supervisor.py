"""Takes each update of a DyNet trainer from its graph to its report."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import _dynet
import numpy as np

from nanguard.backends.dynet._explain.lines import lines
from nanguard.backends.dynet._explain.recorder import index_of, is_bad, trace_graph
from nanguard.backends.dynet._explain.replay import EvaluationReplay, GraphReplay
from nanguard.backends.dynet._internals import graph, storage
from nanguard.backends.dynet._protect import parameters, pool
from nanguard.backends.dynet._protect.gate import DyNetGate, ProtectedTrainer
from nanguard.backends.dynet._protect.wrappers import TrainerMixin, TrainerProxy
from nanguard.core import rules
from nanguard.core.measurements import Measurements
from nanguard.core.pending import PendingIncident
from nanguard.diagnosis.trace import Trace
from nanguard.guard.losses import find_loss, loss_value
from nanguard.guard.replay.failures import (
    evidence_in,
    host_floats,
    is_about_numbers,
    notice_failure,
)
from nanguard.guard.side_state.variables import VariableReader
from nanguard.guard.supervisor import Supervisor
from nanguard.patching.tracebacks import hide_own_frames
from nanguard.reporting.reporter import Batch

supervisors: weakref.WeakSet[DyNetSupervisor] = weakref.WeakSet()


class _Reader(VariableReader):
    """An expression ends with its graph, so a script carries state as an array or a list."""

    finite_test = "math.isfinite(loss.value())"

    def array(self, value: Any) -> Any:
        is_vector = type(value) is list and value and all(type(it) is float for it in value)
        return np.array(value) if is_vector else super().array(value)


class DyNetSupervisor(Supervisor):
    """DyNet has one graph for each process, so graphs are known here by their version."""

    framework = "dynet"
    variable_reader = _Reader()
    updated_graph: ClassVar[int | None] = None  # the last in which any supervisor saw an update

    def set_up(self) -> None:
        self._proxies: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._protected: weakref.WeakSet[ProtectedTrainer] = weakref.WeakSet()
        self._batch: Batch | None = None  # inside `watch`
        self._updates = 0
        self._next_step = 0  # of the trainer that was updated last
        self._counted_graph: int | None = None  # the last whose loss is in `observed`
        self._first_bad_graph: int | None = None  # among those of the coming update
        self._early_trace: Trace | None = None  # of that graph
        supervisors.add(self)

    def dismiss(self) -> None:
        for each in self._protected:
            if each.trainer.nanguard_supervisor is self:
                each.trainer.nanguard_supervisor = each.trainer.nanguard_update = None
        supervisors.discard(self)
        lines.cancel()

    def on_uncaught(self, error: BaseException) -> None:
        """The graph is still there, unless an update has reported on it."""
        has_values = self.policy.replay and graph.readable() and graph.evaluated_count()
        if not has_values or DyNetSupervisor.updated_graph == _dynet.cg_version():
            return
        if self._protected or len(supervisors) == 1:
            evidence = evidence_in(error, _evaluated)
            if evidence.values or (evidence.lines and is_about_numbers(error)):
                self._learn_lines()
                source = EvaluationReplay(self._parameters(), self.warn_on_error)
                notice_failure(self, error, evidence, source)

    # What the guard and the patches call.

    def protect(self, trainer: Any, model: Any) -> Any:
        if type(trainer) is TrainerProxy:
            return trainer
        checkable = model.parameter_count() and parameters.in_place()
        if checkable and not storage.trains(trainer, model):
            raise ValueError("this trainer was made for another ParameterCollection than `model`")
        if isinstance(trainer, TrainerMixin):
            self.adopt(trainer, model)
            return trainer
        proxy = self._proxies.get(id(trainer))
        if proxy is None:
            update = self._guard(trainer, model, trainer.update)
            proxy = self._proxies[id(trainer)] = TrainerProxy(trainer, update)
            self._follow_next_graph()
        return proxy

    def adopt(self, trainer: TrainerMixin, model: Any) -> None:
        """The script's own guard, if it has one, takes over from the automatic one."""
        if trainer.nanguard_supervisor is None or trainer.nanguard_supervisor.automatic:
            trainer.nanguard_supervisor = self
            trainer.nanguard_update = self._guard(trainer, model, trainer.nanguard_plain_update())
            self.follow_lines()  # at once, since some scripts never renew their graph

    def watch(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def watched(*args: Any, **kwargs: Any) -> Any:
            if self._first_bad_graph is not None:
                self._forget_abandoned_graph()
            outer, self._batch = self._batch, (args, kwargs)
            updates = self._updates
            self.follow_lines()
            try:
                result = step(*args, **kwargs)
            except BaseException as error:
                hide_own_frames(error, step)
                raise
            finally:
                self._batch = outer
                if lines.busy:
                    self._learn_lines()
            if self._updates == updates:  # the update is still to come
                with self.warn_on_error("reading the step's loss"):
                    loss = find_loss(result)
                    if loss is not None:
                        self.observe(loss)
            return result

        return watched

    def observe(self, loss: Any) -> None:
        value = loss_value(loss)
        self._add_loss(value)
        if not math.isfinite(value):
            self._learn_lines()
            self._keep_bad_graph(index_of(loss))

    def leave_graph(self) -> None:
        """Looks at a graph that had no update. Its gradients may go into a later one."""
        try:
            if not self._protected:
                self._notice_update_by_hand()
                return
            loss = graph.root_value()
            if loss is None:
                self._forget_abandoned_graph()
                if not math.isfinite(last := graph.last_value() or 0.0):
                    self._notice_evaluation(last)
                    self._clean_pool(reused=False)
                return
            if self._counted_graph != _dynet.cg_version():
                self._add_loss(loss)
            self._learn_lines()
            if not math.isfinite(loss) or any(p.gradients_look_bad() for p in self._protected):
                self._keep_bad_graph(None)
        except Exception as error:
            self.warn_on_error.warn("reading the graph", error)

    def _notice_update_by_hand(self) -> None:
        alone = self.automatic and not any(each._protected for each in supervisors)
        if alone and not math.isfinite(loss := graph.root_value() or 0.0):
            self._learn_lines()
            self.notice(
                "a backward pass that no trainer follows is not finite",
                Measurements(loss),
                EvaluationReplay((), self.warn_on_error),
                cure="an update by hand is not guarded, and will ruin the weights; use a trainer",
                once=True,
            )

    def _notice_evaluation(self, loss: float) -> None:
        if loss != -math.inf:  # The score of an impossible parse is that by design.
            self._learn_lines()
            source = EvaluationReplay(self._parameters(), self.warn_on_error)
            self.notice("a loss that led to no update is not finite", Measurements(loss), source)

    # One update.

    def _guard(self, trainer: Any, model: Any, update: Callable[[], None]) -> Callable[[], None]:
        protected = ProtectedTrainer(trainer, model, update, self)
        self._protected.add(protected)
        lines.expect_news()
        return functools.partial(self._update, protected)

    def _update(self, protected: ProtectedTrainer) -> None:
        if lines.busy:
            self._learn_lines()
        early_trace, self._early_trace, self._first_bad_graph = self._early_trace, None, None
        version = _dynet.cg_version()
        reused = protected.last_graph == version
        DyNetSupervisor.updated_graph = protected.last_graph = version
        try:
            pending = DyNetGate(protected, self._take_loss(protected, version)).run()
            self._updates += 1
            self._next_step = protected.tracker.step
            if pending is not None:
                self._report(pending, early_trace, reused)
        except BaseException as error:
            hide_own_frames(error)
            raise
        finally:
            lines.may_be_reverted = True
            if self._batch is None:
                self._follow_next_graph()
        if reused and pending is None and self._batch is None and lines.graph_is_rebuilt():
            self.follow_lines()  # No renewal may come: the script uses `cg_revert` instead.

    def _report(self, pending: PendingIncident, early_trace: Trace | None, reused: bool) -> None:
        source = GraphReplay(pending, self, self._parameters(), self._batch, early_trace)
        try:
            self.report(pending, source)
        finally:
            if pending.kind == "nonfinite":
                self._clean_pool(reused)
            if pending.kind != "spike" and pending.action not in ("warn", "clip"):
                with self.warn_on_error("clearing other trainers' gradients"):
                    graph.on_renewal(functools.partial(_discard_leftovers, _dynet.cg_version()))

    def discard_leftovers(self, bad_graph: int) -> None:
        with self.warn_on_error("clearing other trainers' gradients"):
            for each in self._protected:
                if each.last_graph != bad_graph and each.gradients_look_bad():
                    each.parameters.discard_gradients(each.model)

    def _parameters(self) -> list[parameters.Parameters]:
        return [each.parameters for each in self._protected]

    # Losses, and the graphs before the last one of an update.

    def _add_loss(self, loss: float) -> None:
        self.observed.add(loss)
        self._counted_graph = _dynet.cg_version()

    def _take_loss(self, protected: ProtectedTrainer, version: int) -> float | None:
        own = graph.root_value()
        losses = [] if self._counted_graph is None else self.observed.take(protected, version)
        if not losses:
            return own
        if own is not None and (self._counted_graph != version or not math.isfinite(own)):
            losses.append(own)
        return rules.mean_loss(losses)

    def _keep_bad_graph(self, loss: int | None) -> None:
        self._clean_pool(reused=False)
        if self._first_bad_graph is None:
            self._first_bad_graph = _dynet.cg_version()
        if self._early_trace is None and self.policy.replay:
            losses = [] if loss is None else [loss]
            trace = trace_graph(self._parameters(), self.warn_on_error, losses)
            self._early_trace = trace if trace and is_bad(trace) else None

    def _forget_abandoned_graph(self) -> None:
        """A script that saw a bad loss and made no backward pass has skipped that batch itself."""
        if self._first_bad_graph != _dynet.cg_version() or graph.root_value() is not None:
            return
        if not math.isfinite(graph.last_value() or 0.0):
            self.observed.clear()
            self._first_bad_graph = self._early_trace = None

    def _clean_pool(self, reused: bool) -> None:
        with self.warn_on_error("clearing DyNet's memory pool"):
            pool.clean_at_renewal()
            if reused:
                pool.clean_products()

    # Source lines.

    def follow_lines(self) -> None:
        always = self.wants_trace(self._next_step)
        if always or self.policy.replay:
            lines.follow(always)

    def _follow_next_graph(self) -> None:
        always = self.wants_trace(self._next_step)
        if always or (self.policy.replay and lines.affordable()):
            try:
                lines.follow_next_graph(self, always)
            except Exception as error:
                self.warn_on_error.warn("recording source lines", error)

    def _learn_lines(self) -> None:
        lines.pause()
        try:
            lines.learn()
        except Exception as error:
            self.warn_on_error.warn("recording source lines", error)


def _evaluated(value: Any) -> Any:
    """An expression is read only if that computes nothing."""
    index = index_of(value)
    if index is None:
        return host_floats(value)
    return value if index < graph.evaluated_count() else None


def _discard_leftovers(bad_graph: int) -> None:
    """A bad backward pass also reaches models whose trainers make no update in that graph, such as
    the critic in an actor's step. What it left there would cost them their next, clean batch."""
    for supervisor in list(supervisors):
        supervisor.discard_leftovers(bad_graph)
