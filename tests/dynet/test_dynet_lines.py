"""Source lines, for graphs that were followed and for those that were not."""

import contextlib
import gc
import sys

import dynet as dy
import numpy as np
import pytest

import nanguard
from nanguard.backends.dynet import Guard, Policy
from nanguard.backends.dynet._explain.lines import lines


class Run:
    def __init__(self, policy=None):
        self.guard, model = Guard(policy), dy.ParameterCollection()
        self.w = model.add_parameters(1, init=1.0)
        self.trainer = self.guard.protect(dy.SimpleSGDTrainer(model, 1e-3), model)
        self.watched = self.guard.watch(self.step)

    def step(self, first, second, rare=False):
        dy.renew_cg()
        losses = [dy.log(self.w * each) for each in first]
        losses += [dy.log(self.w * each) * 2 for each in second]
        if rare:
            losses.append(dy.log(dy.tanh(self.w) - 2))
        dy.esum(losses).backward()
        self.trainer.update()

    def sources(self):
        return [each.diagnosis.source for each in self.guard.incidents]


def use_up_the_time():
    lines._credit, lines._free_graphs = -np.inf, 0


def test_an_unseen_graph_is_matched_with_an_earlier_one_of_another_length():
    run = Run()
    run.watched([1, 2], [1, 2])
    use_up_the_time()
    run.watched([1, 2, -3, 4], [1])
    run.watched([1], [1, 2, 3, 0, 5])
    first, second = run.sources()
    assert first.endswith("in first]")
    assert second.endswith("in second]")


def test_a_branch_that_was_never_seen_gets_no_line_rather_than_a_wrong_one():
    run = Run()
    run.watched([1, 2], [1, 2])
    use_up_the_time()
    run.watched([1], [1], rare=True)
    found = run.guard.incidents[0].diagnosis
    assert (found.cause, found.op, found.line) == ("domain", "log", None)


@pytest.mark.parametrize("options", [{}, {"policy": Policy(action="raise")}])
def test_the_first_incident_of_a_bare_loop_has_its_line_and_leaves_nothing_traced(options):
    run = Run(**options)
    for value in (1, -1, 1):
        with contextlib.suppress(nanguard.NonFiniteError):
            run.step([value], [1])
        assert (sys.gettrace(), sys._getframe().f_trace) == (None, None)
    (source,) = run.sources()
    assert source.endswith("in first]")


def test_a_guard_that_is_gone_follows_no_graph():
    Run().step([1], [1])
    gc.collect()
    dy.renew_cg()
    assert sys.gettrace() is None


def test_a_debugger_that_starts_inside_a_step_keeps_its_trace_function():
    called = []

    def debugger(frame, event, argument):
        called.append(frame.f_code.co_name)

    run = Run()
    dy.renew_cg()
    assert sys.gettrace() is not None
    sys.settrace(debugger)
    run.step([-1], [1])
    run.sources()
    still = sys.gettrace()
    sys.settrace(None)
    assert still is debugger
    assert "sources" in called
    assert sys._getframe().f_trace is None


def test_a_loop_that_reverts_its_graph_never_gets_the_line_of_a_reverted_node():
    run = Run()
    dy.renew_cg()
    start = run.w * 1.0
    dy.esum([dy.tanh(start) for _ in range(9)]).backward()
    run.trainer.update()
    for step in range(5):
        dy.cg_checkpoint()
        loss = start
        for _ in range(step):
            loss = dy.abs(loss)
        dy.log(loss * (1 if 0 < step < 4 else -1)).backward()
        run.trainer.update()
        dy.cg_revert()
    first, last = run.sources()
    assert first is None
    assert last.startswith("dy.log(loss")


@pytest.mark.parametrize("policy", [None, Policy(replay=False)])
def test_watch_leaves_no_trace_function_behind(policy):
    run = Run(policy)
    run.watched([-1], [1])
    assert sys.gettrace() is None


def test_a_debuggers_trace_function_stays_in_place():
    def debugger(frame, event, argument):
        return None

    run = Run()
    sys.settrace(debugger)
    run.watched([-1], [1])
    found = nanguard.explain(lambda: dy.sqrt(dy.scalarInput(-1)))
    still = sys.gettrace()
    sys.settrace(None)
    assert still is debugger
    assert run.guard.incidents[0].diagnosis.cause == "domain"
    assert "dy.sqrt" in found.source


def test_a_node_made_after_a_call_returns_belongs_to_the_caller():
    def negative():
        return dy.scalarInput(-1.0)

    def step():
        return dy.log(negative())

    assert nanguard.explain(step).source == "return dy.log(negative())"


def test_lines_of_reverted_nodes_are_forgotten():
    def step():
        x = dy.scalarInput(-1.0)
        dy.cg_checkpoint()
        dy.tanh(dy.tanh(x))
        dy.cg_revert()
        return dy.log(x)

    assert nanguard.explain(step).source == "return dy.log(x)"
