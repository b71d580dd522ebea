import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanguard import Policy
from nanguard.core import decision, journal
from nanguard.core.decision import DecisionInput, State
from nanguard.core.ops import HOST, Ops
from nanguard.guard.journal_reader import JournalReader
from nanguard.guard.tracker import Tracker

FLOAT32 = Ops(
    lambda flag, yes, no: np.where(flag, np.float32(yes), np.float32(no)),
    np.logical_not,
    np.maximum,
    np.sqrt,
)


def put_row(matrix, index, row):
    matrix = matrix.copy()
    matrix[index] = row
    return matrix


ARRAYS = journal.ArrayOps(
    lambda values: np.array(values, np.float32),
    lambda values: np.array(values).astype(np.int32),
    np.concatenate,
    put_row,
)


def good(loss=1.0, norm=1.0):
    return DecisionInput(loss, True, norm, False, False)


BAD = DecisionInput(math.nan, True, math.nan, True, False)


def actions(readings, policy=None, ops=HOST):
    state, found = State(), []
    for reading in readings:
        state, verdict = decision.decide(ops, policy or Policy(), state, reading)
        assert np.isfinite(decision.flatten(state)).all()
        state = state._replace(halted=0.0)
        found.append(decision.ACTION_NAMES.get(float(verdict.action), "apply"))
    return found


def noisy(steps, seed=0, level=1.0):
    values = level * np.random.default_rng(seed).lognormal(0, 0.2, (steps, 2))
    return [good(*pair) for pair in values.tolist()]


@given(st.lists(st.booleans(), max_size=300), st.integers(1, 30))
def test_the_run_stops_exactly_when_either_limit_is_reached(bad, patience):
    expected = []
    for step, is_bad in enumerate(bad):
        recent = bad[max(step - 99, 0) : step + 1]
        streak = step + 1 >= patience and all(bad[step + 1 - patience : step + 1])
        expected.append(
            "apply" if not is_bad else "raise" if streak or sum(recent) > 20 else "skip"
        )
    assert actions([BAD if each else good() for each in bad], Policy(patience=patience)) == expected


@pytest.mark.parametrize("action", ["skip", "sanitize", "warn", "raise"])
@pytest.mark.parametrize("spike", ["ignore", "warn", "skip", "clip"])
def test_float32_arrays_decide_as_the_host_does(action, spike):
    rng = np.random.default_rng(1)
    odd = [BAD, BAD._replace(unfixable=True), BAD._replace(excused=True), good(50, 80)]
    odd += [good(3e38), DecisionInput(1.0, True, math.inf, False, True, clipped=True)]
    readings = [odd[rng.integers(6)] if rng.random() < 0.05 else each for each in noisy(400)]
    with np.errstate(all="ignore"):
        narrow = [
            DecisionInput(*(np.float32(v) if type(v) is float else v for v in r)) for r in readings
        ]
        policy = Policy(action, spike)
        assert actions(narrow, policy, FLOAT32) == actions(readings, policy)


def test_a_halt_freezes_updates_without_new_incidents():
    state, _ = decision.decide(HOST, Policy(action="raise"), State(), BAD)
    _, verdict = decision.decide(HOST, Policy(action="raise"), state, good())
    assert (verdict.apply, verdict.kind) == (False, decision.HEALTHY)


def test_a_scalers_overflows_neither_count_nor_break_a_streak():
    excused = BAD._replace(excused=True)
    assert actions([BAD, *[excused] * 30, BAD], Policy(patience=2))[-2:] == ["apply", "raise"]


@pytest.mark.parametrize("level", [1e-9, 1.0, 1e9])
def test_tenfold_spikes_are_found_at_any_scale_and_do_not_enter_the_history(level):
    readings = noisy(1000, level=level)
    for step in range(100, 1000, 20):
        readings[step] = good(level, 10 * level)
    found = [step for step, each in enumerate(actions(readings)) if each == "warn"]
    assert found == list(range(100, 1000, 20))


def test_no_spike_is_called_during_the_warm_up():
    assert set(actions([*noisy(63), good(1e3, 1e3)])) == {"apply"}


def test_a_level_that_returns_often_is_accepted():
    readings = [good(30, 30) if i > 100 and i % 3 == 0 else r for i, r in enumerate(noisy(600))]
    found = actions(readings, Policy(spike="skip"))
    assert "skip" in found[:150]
    assert "skip" not in found[150:]


def test_a_journal_read_late_loses_no_incident():
    layout = journal.Layout(["w"])
    tracker = Tracker(Policy(), "", lambda *_: None)
    reader = JournalReader(tracker, layout)
    book = reader.restart()
    for step in range(400):
        reading = BAD if step % 50 == 7 else good()
        state, verdict = decision.decide(HOST, Policy(), decision.unflatten(book.state), reading)
        counts = np.array([0, 0, 0, step, 0, 0], np.int32)
        norms = np.array([reading.norm], np.float32)
        book = journal.write(FLOAT32, ARRAYS, book, state, reading, verdict, norms, counts)
    assert all(np.isfinite(each).all() for each in book)
    cases = reader.read(book)
    assert [(each.step, each.measurements.gradients.nan) for each in cases] == [
        (step, step) for step in range(7, 400, 50)
    ]
    assert (tracker.step, reader.read(book)) == (400, [])
    json.dumps(tracker.state_dict(), allow_nan=False)


@pytest.mark.parametrize(
    "options",
    [
        {"action": "ignore"},
        {"spike": "raise"},
        {"patience": 0},
        {"patience": True},
        {"rollbacks": -1},
        {"snapshot_every": 1.5},
        {"lr_factor": math.nan},
        {"max_bad_fraction": 0},
        {"replay": "no"},
    ],
)
def test_a_policy_names_its_bad_field(options):
    with pytest.raises(ValueError, match=f"Policy.{next(iter(options))} must be"):
        Policy(**options)
