"""Wrong answers that the shared diagnosis must not give."""

import numpy as np
import pytest

from nanguard import NonFiniteError, Policy
from nanguard.backends.numpy import Guard
from nanguard.core.trend import Point, Trend
from nanguard.guard.supervisor import show_uncaught

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def logistic_diagnosis(rate, outlier=1.0):
    rng, guard = np.random.default_rng(0), Guard()
    weights = rng.normal(size=4) * 0.1

    def step(x, y):
        p = 1 / (1 + np.exp(-x @ weights))
        loss = -np.mean(y * np.log(p) + (1 - y) * np.log(1 - p))
        weights[:] -= rate * x.T @ (p - y) / len(y)
        return loss

    step = guard.protect(step, weights)
    for scale in (1.0, outlier):
        x = rng.normal(size=(16, 4))
        x[5] *= scale
        step(x, rng.integers(2, size=16))
    return guard.incidents[0].diagnosis


def test_a_first_update_that_throws_the_weights_out_is_divergence():
    found = logistic_diagnosis(rate=500.0)
    assert found.cause == "divergence"
    assert "in the one update before" in found.detail


def test_an_outlier_after_a_modest_update_is_not():
    found = logistic_diagnosis(rate=0.5, outlier=1e5)
    assert found.cause != "divergence"
    assert found.rows == [5]


@pytest.mark.parametrize(("tail", "diverged"), [([2.3, 2.3, 2.3], True), ([2, 0.5, 0.4], False)])
def test_a_lull_after_a_blow_up_counts_unless_the_run_has_recovered(tail, diverged):
    losses = [2.4, 2.3, 400, 1e6, 1e11, *tail]
    assert (Trend(Point(each, 1.0) for each in losses).divergence() is not None) == diverged


def test_one_outlier_in_the_past_is_no_divergence():
    assert Trend(Point(each, 1.0) for each in [2.4, 2.3, 2.3, 1e9, 2.3, 2.3]).divergence() is None


def diagnosis_of(loss, batch):
    weights, guard = np.ones((batch.shape[-1], 3)), Guard()
    guard.protect(lambda each: loss(each, weights), weights)(batch)
    return guard.incidents[0].diagnosis


def test_a_batch_that_is_bad_in_every_row_is_not_put_down_to_samples():
    batch = np.ones((6, 4))
    batch[:, 2] = np.nan
    found = diagnosis_of(lambda x, w: (x @ w).sum(), batch)
    assert "running normaliser" in found.fix and "drop" not in found.fix


def test_rows_are_not_counted_along_the_terms_of_a_loss():
    def loss(x, w):
        scores = x @ w
        return np.sum([np.log(scores[:, head] - 2 * head).mean() for head in range(3)])

    batch = np.full((5, 4), 2.0)
    batch[4] = 0.75
    found = diagnosis_of(loss, batch)
    assert (found.rows, found.batch_size) == ([4], 5)


def test_rows_are_not_counted_along_the_channels_of_one_sample():
    image = np.ones((1, 5, 2, 2))
    image[0, 3] = -1
    assert diagnosis_of(lambda x, w: np.log(x.reshape(10, 2) @ w).sum(), image).rows is None


def test_weights_that_were_finite_are_not_blamed_on_their_initialisation():
    weights, guard = np.ones(2), Guard()
    step = guard.protect(lambda: weights.sum(), weights)
    step()
    weights[0] = np.nan
    with pytest.raises(NonFiniteError) as caught:
        step()
    found = caught.value.incident.diagnosis
    assert "was finite when training started" in found.detail
    assert "initialised" not in found.fix


def test_a_stop_saves_the_last_good_weights(tmp_path):
    params, guard = {"w": np.ones(2)}, Guard(Policy(patience=1), out=tmp_path)
    with pytest.raises(NonFiniteError, match=r"load them with np\.load"):
        guard.protect(lambda: params["w"].fill(np.nan), params)()
    [path] = (tmp_path / "weights").iterdir()
    assert np.load(path)["w"].tolist() == [1, 1]


def test_carried_state_and_a_sum_of_losses_are_named(caplog):
    guard, weight = Guard(Policy(patience=9)), np.ones((3, 4))

    def step(x, before):
        after = np.tanh(x @ weight + before)
        weight[...] -= 0.01 * x.T @ after
        return after.mean(), after

    step, state, total = guard.protect(step, weight), np.zeros((5, 4)), 0.0
    for index in range(8):
        x = np.ones((5, 3))
        x[2, 0] = np.nan if index == 1 else 0
        loss, state = step(x, np.zeros((5, 4)) if index == 4 else state)
        total += loss
    first, *later = (each.diagnosis for each in guard.incidents)
    assert first.rows == [2] and len(later) == 2
    assert all("the state `state`" in each.detail and not each.rows for each in later)
    assert "the script's `total`" in caplog.text


@pytest.mark.parametrize("failure", ["choice", "check", "unrelated"])
def test_an_error_that_a_nan_causes_in_a_step_is_explained(installed, failure):
    guard, weights = Guard(), np.ones(2)

    def step(x):
        scores = np.sqrt(x * weights)
        chances = scores / scores.sum()
        if failure == "unrelated":
            raise ValueError("the disk is full")
        if failure == "check" and not np.isfinite(chances).all():
            raise ValueError("bad policy")
        weights[np.random.default_rng(0).choice(2, p=chances)] += 1

    with pytest.raises(ValueError) as caught:
        guard.protect(step, weights)(np.array([1.0, -1.0]))
    show_uncaught(caught.value)
    found = [(each.action, each.diagnosis.op) for each in guard.incidents]
    assert found == ([] if failure == "unrelated" else [("warn", "sqrt")])
