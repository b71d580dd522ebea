"""The promises, for every way of running every framework."""

import pickle

import numpy as np
import pytest
from harness import FAULTS, assert_same, batch, is_finite, poisoned, train

from nanguard import NonFiniteError, Policy


def test_a_healthy_run_is_unchanged(Run, messages):
    guard = Run.Guard()
    guarded, plain = train(Run(guard), range(6)), train(Run(), range(6))
    assert_same(guarded.state(), plain.state(), exact=not Run.compiled)
    assert (guard.incidents, guard.skipped, messages()) == ([], False, [])


@pytest.mark.parametrize("watch", [True, False], ids=["watch", "observe"])
def test_a_skip_is_as_if_the_batch_had_never_come(Run, watch):
    guard = Run.Guard()
    run = Run(guard, watch=watch)
    for seed, fault in enumerate(FAULTS.values()):
        run.step(fault(100 + seed))
        assert guard.skipped
        run.step(batch(seed))
        assert not guard.skipped
    spared = train(Run(Run.Guard(), watch=watch), range(len(FAULTS)))
    assert_same(run.state(), spared.state())
    assert [(each.step, each.action) for each in guard.incidents] == [
        (2 * index, "skip") for index in range(len(FAULTS))
    ]
    assert {each.framework for each in guard.incidents} == {Run.framework}


def test_incidents_name_what_was_bad(Run):
    guard = Run.Guard()
    train(
        Run(guard, optimizer="sgd"), [FAULTS[name](0) for name in ("loss", "gradient", "overflow")]
    )
    loss, gradient, overflow = guard.incidents
    assert loss.tensors == [{"name": "loss", "nan": 1, "posinf": 0, "neginf": 0}]
    assert [each.nan for each in gradient.tensors] == [4]
    assert [loss.kind, gradient.kind, overflow.kind] == ["nonfinite", "nonfinite", "overflow"]
    assert overflow.diagnosis.cause == "norm-overflow"


@pytest.mark.explains
def test_the_first_incident_is_explained(Run):
    guard = Run.Guard()
    train(Run(guard), [0, poisoned(1, row=5), 2, FAULTS["gradient"](3)])
    data, model = (each.diagnosis for each in guard.incidents)
    assert (data.cause, data.phase, data.rows) == ("bad-input", "input", [5])
    assert model.cause == "singularity"
    assert model.file.endswith(f"harness_{Run.framework}.py")
    assert model.source
    assert model.fix


def test_a_nan_learning_rate_is_caught(Run):
    guard = Run.Guard()
    run = train(Run(guard), [0])
    before = run.weights()
    run.set_lr(float("nan"))
    run.step(batch(1))
    assert_same(run.weights(), before)
    assert [(each.step, each.action) for each in guard.incidents] == [(1, "skip")]


def test_bad_steps_in_a_row_stop_the_run(Run):
    guard = Run.Guard(Policy(patience=3))
    run = train(Run(guard), [0, poisoned(1), poisoned(2), 3])
    before = run.state()
    with pytest.raises(NonFiniteError, match="3 bad steps in a row") as caught:
        train(run, [poisoned(seed) for seed in range(40)])
    assert_same(run.state(), before)
    assert (caught.value.incident.step, caught.value.incident.action) == (6, "raise")
    assert pickle.loads(pickle.dumps(caught.value)).incident == caught.value.incident

    run.step(batch(4))
    assert not guard.skipped, "a caller who catches the error can go on"


def test_frequent_bad_steps_stop_the_run(MainRun):
    with pytest.raises(NonFiniteError, match="21 of the last 100") as caught:
        train(MainRun(MainRun.Guard()), [s if s % 3 else poisoned(s) for s in range(100)])
    assert caught.value.incident.step == 60


def test_raise_stops_at_once_with_clean_weights(MainRun):
    run = train(MainRun(MainRun.Guard(Policy(action="raise"))), [0])
    before = run.state()
    with pytest.raises(NonFiniteError) as caught:
        run.step(poisoned(1))
    assert caught.value.incident.step == 1
    assert_same(run.state(), before)


def test_warn_changes_nothing_and_never_stops(MainRun):
    guard = MainRun.Guard(Policy(action="warn"))
    batches = [FAULTS["loss"](seed) for seed in range(8)]
    run, plain = train(MainRun(guard), batches), train(MainRun(), batches)
    assert_same(run.state(), plain.state(), exact=not MainRun.compiled)
    assert [each.action for each in guard.incidents] == ["warn"] * 8


def test_sanitize_applies_what_is_finite(Run):
    guard = Run.Guard(Policy(action="sanitize"))
    run = Run(guard, optimizer="sgd")
    w, b = run.weights()
    run.step(FAULTS["gradient"](0))
    assert_same(run.weights()[:1], [w])
    assert run.weights()[1] != b
    run.step(poisoned(1))
    assert is_finite(run)
    assert [each.action for each in guard.incidents] == ["sanitize"] * 2


def test_dead_weights_stop_the_run_at_once(MainRun):
    run = MainRun(MainRun.Guard())
    run.set_w(np.full((4, 1), np.nan, np.float32))
    with pytest.raises(NonFiniteError) as caught:
        train(run, range(10))
    assert caught.value.incident.diagnosis.cause == "bad-parameter"


def test_protect_names_what_it_expected(MainRun):
    extra = () if MainRun.framework in ("jax", "tensorflow") else (object(),)
    with pytest.raises(TypeError, match="str"):
        MainRun.Guard().protect("adam", *extra)
