"""When `install` stops a run, for code that has set no limits. See also the contract suite."""

import json

import numpy as np
import pytest

import nanguard
from nanguard import NonFiniteError, Policy
from nanguard.backends.numpy._supervisor import NumpySupervisor
from nanguard.guard import progress
from nanguard.guard.automatic import automatic_supervisor
from nanguard.runner import ending

NAN = float("nan")


def optimizer():
    """A step that `install` has found, as the other adapters find theirs."""
    return automatic_supervisor(NumpySupervisor).protect(lambda loss: loss, np.ones(2))


def train(losses):
    step = optimizer()
    for loss in losses:
        step(loss)


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    return now


def test_a_long_streak_stops_the_run_only_after_a_minute_without_a_good_step(installed, clock):
    step = optimizer()
    for loss in [1.0] + [NAN] * 50 + [1.0]:
        step(loss)
    clock[0] = 1000.0  # a slow step is no reason either
    for _ in range(4):
        step(NAN)
    with pytest.raises(NonFiniteError, match="5 bad steps in a row"):
        step(NAN)


def test_new_optimizers_do_not_reset_the_count(installed, clock):
    train([1.0, NAN, NAN])
    clock[0] = 61.0
    train([NAN, NAN])
    with pytest.raises(NonFiniteError):
        train([NAN])


def test_a_share_of_bad_steps_gives_one_warning(installed, messages):
    train([NAN, 1.0] * 100)
    assert sum("of the last 100 steps were bad" in each for each in messages()) == 1
    assert ending.exit_status(0) == 0


@pytest.mark.parametrize(
    ("trials", "own", "status"),
    [
        ([[1.0] + [NAN] * 5], 0, 3),
        ([[1.0] + [NAN] * 5], 7, 7),
        ([[1.0] + [NAN] * 4], 0, 0),
        ([[NAN] * 40 + [1.0]], 0, 0),
        ([[1.0, 1.0], [1.0] + [NAN] * 40], 0, 0),
        ([[1.0] + [NAN] * 40, [1.0, 1.0]], 0, 0),
        ([[1.0, 1.0]] + [[NAN] * 3] * 10, 0, 3),
    ],
)
def test_a_run_that_ends_in_a_streak_fails_unless_another_model_learned(
    installed, trials, own, status
):
    for losses in trials:
        train(losses)
    assert ending.exit_status(own) == status


def test_a_policy_keeps_its_exact_meaning(installed):
    nanguard.install(Policy())
    with pytest.raises(NonFiniteError, match="5 bad steps in a row"):
        train([NAN] * 5)


def test_a_loss_that_stays_a_thousand_times_higher_gets_one_warning(installed, messages):
    train([1e-8] * 20 + [0.1] * 40)  # as a policy's loss does
    train([1.0] * 20 + [1e4] * 40)
    assert [each.split(" the loss ")[0] for each in messages()] == ["nanguard: by step 30"]


def test_thousands_of_optimizers_leave_few_files(installed, tmp_path):
    nanguard.install(out=tmp_path)
    for _ in range(300):
        train([1.0])
    train([NAN])
    nanguard.uninstall()
    assert 0 < len(list(tmp_path.glob("history/*"))) <= 64
    assert json.loads((tmp_path / "incidents.jsonl").read_text())["action"] == "skip"
