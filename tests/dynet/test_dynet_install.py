"""Unmodified loops under `nanguard.install`."""

import sys
import types

import dynet as dy
import numpy as np
import pytest

import nanguard
from nanguard.backends.dynet import Guard
from nanguard.guard.supervisor import show_uncaught


class Loop:
    def __init__(self):
        self.model = dy.ParameterCollection()
        self.w = self.model.add_parameters((1, 1), init=1.0)
        self.trainer = dy.SimpleSGDTrainer(self.model, 1e-3)

    def loss(self, x):
        dy.renew_cg()
        return dy.log(self.w * dy.scalarInput(x))

    def step(self, x):
        self.loss(x).backward()
        self.trainer.update()


@pytest.mark.parametrize("healthy_steps", [0, 300])
def test_the_first_incident_has_its_line_and_leaves_nothing_traced(installed, healthy_steps):
    loop = Loop()
    for x in [1] * healthy_steps + [-1]:
        loop.step(x)
    assert sys.gettrace() is None
    assert [each.diagnosis.source[:13] for each in installed] == ["return dy.log"]


def test_a_graph_that_is_never_renewed_is_not_traced_once_it_is_built(installed):
    loop, given = Loop(), dy.scalarInput(0)
    loss = dy.log(loop.w * given)
    for x in (1, 1, -1, 1, 1):
        given.set(x)
        loss.value()
        loss.backward()
        loop.trainer.update()
        assert sys.gettrace() is None
    assert [each.diagnosis.source[:13] for each in installed] == ["loss = dy.log"]


@pytest.mark.parametrize("updated", [False, True])
def test_uninstall_ends_the_tracing_and_the_guarding(installed, updated):
    loop = Loop()
    (loop.step if updated else loop.loss)(1)
    nanguard.uninstall()
    dy.renew_cg()
    assert (sys.gettrace(), sys._getframe().f_trace) == (None, None)
    loop.trainer.set_clip_threshold(0)
    loop.step(np.nan)
    assert np.isnan(loop.w.as_array()).all()


def test_a_trainer_follows_a_second_install(installed):
    loop, later = Loop(), []
    loop.step(1)
    nanguard.install(on_incident=later.append)
    loop.step(-1)
    assert (len(installed), len(later)) == (0, 1)


def test_a_notebooks_names_are_patched_and_its_old_trainer_is_named(monkeypatch, messages):
    notebook, original = types.ModuleType("__main__"), dy.AdamTrainer
    notebook.AdamTrainer, notebook.old = original, Loop().trainer
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    nanguard.install()
    try:
        assert notebook.AdamTrainer is dy.AdamTrainer is not original
    finally:
        nanguard.uninstall()
    assert notebook.AdamTrainer is original
    assert sum("`old` is not guarded" in each for each in messages()) == 1


@pytest.mark.parametrize("observed", [False, True])
def test_a_batch_that_the_script_skips_itself_does_not_cost_the_next(installed, observed):
    loop, guard = Loop(), Guard()
    if observed:
        guard.protect(loop.trainer, loop.model)
    for x in (1, np.nan, 1, 1):
        loss = guard.observe(loop.loss(x)) if observed else loop.loss(x)
        if np.isfinite(loss.value()):
            loss.backward()
            loop.trainer.update()
    assert [(each.action, each.diagnosis.cause) for each in installed] == [("warn", "bad-input")]
    assert loop.w.as_array() == pytest.approx(0.997, abs=1e-4)


def train_on_words(bad_rows, words, decay=0.0):
    model = dy.ParameterCollection()
    model.set_weight_decay(decay)
    table = model.add_lookup_parameters((50, 2), name="words")
    for row, values in bad_rows.items():
        table.init_row(row, values)
    trainer = dy.SimpleSGDTrainer(model)
    for batch in words:
        dy.renew_cg()
        dy.sum_batches(dy.squared_norm(dy.lookup_batch(table, batch))).backward()
        trainer.update()


@pytest.mark.parametrize(
    ("rows", "named"),
    [([43], "row 43"), ([0, 49], "rows 0, 49"), (range(3, 10), "rows 3, 4, 5, 6, 7 and 2 more")],
)
def test_the_nan_rows_of_a_table_are_named(installed, route, rows, named):
    with pytest.raises(nanguard.NonFiniteError, match=f"words .*, in {named}\n"):
        train_on_words(dict.fromkeys(rows, (0.1, np.nan)), [[1]])


def test_only_the_infinite_row_that_was_looked_up_is_named(installed):
    train_on_words({7: [0.1, np.inf], 43: [0.2, np.inf]}, [[1, 2], [3, 43], [4]], decay=0.01)
    assert [each.diagnosis.detail[:24] for each in installed] == ["row 43 of words held Inf"]


@pytest.mark.parametrize("related", [True, False])
def test_an_error_that_a_nan_causes_is_explained(installed, related):
    loop = Loop()
    loop.step(1.0)
    loss = loop.loss(-1.0)
    loss.value()
    with pytest.raises(AssertionError) as caught:
        assert related
        assert np.isfinite(loss.value())
    show_uncaught(caught.value)
    assert [(each.action, each.diagnosis.op) for each in installed] == [("warn", "log")] * related


def test_a_bad_update_by_hand_is_named(installed, caplog):
    weight = dy.ParameterCollection().add_parameters((1, 1), init=1.0)
    for x in (1.0, -1.0, 1.0, 1.0):
        dy.renew_cg()
        dy.log(weight * dy.scalarInput(x)).backward()
        weight.set_value(weight.as_array() - 0.1 * weight.grad_as_array())
    assert [each.diagnosis.op for each in installed] == ["log"]
    assert "an update by hand is not guarded" in caplog.text
