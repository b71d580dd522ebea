"""Spikes, rollback, and thousands of steps with random faults."""

import gc
import random
import sys

import numpy as np
import pytest
from harness import FAULTS, assert_same, batch, is_finite, poisoned, train

from nanguard import NonFiniteError, Policy

SETTLED = 200


def settled(Run, spike):
    guard = Run.Guard(Policy(spike=spike))
    run = train(Run(guard, optimizer="sgd"), range(SETTLED))
    assert guard.incidents == []
    return guard, run


def step_size(run, each):
    before = run.weights()[0]
    run.step(each)
    return np.linalg.norm(run.weights()[0] - before)


@pytest.mark.parametrize(
    ("spike", "least", "most"), [("warn", 0.3, np.inf), ("clip", 1e-4, 0.1), ("skip", 0, 0)]
)
def test_a_spike_gets_its_policys_answer(MainRun, spike, least, most):
    guard, run = settled(MainRun, spike)
    assert least <= step_size(run, batch(0, scale=100)) <= most
    assert [(each.step, each.kind, each.action) for each in guard.incidents] == [
        (SETTLED, "spike", spike)
    ]


def test_a_lasting_change_of_level_is_accepted(MainRun):
    guard, run = settled(MainRun, "skip")
    train(run, [batch(seed, shift=50) for seed in range(20)])
    assert 1 <= len(guard.incidents) <= 5
    assert not guard.skipped


def test_a_learning_rate_three_times_too_high_converges(Run):
    guard = Run.Guard(Policy(rollbacks=4, snapshot_every=10, spike="ignore"))
    # For these batches, plain descent is stable up to a rate of about 0.6.
    run = Run(guard, optimizer="sgd", lr=1.8)
    for seed in range(200):
        run.set_lr(1.8)  # a scheduler must not undo the scaling
        run.step(batch(seed))
    assert 1 <= [each.action for each in guard.incidents].count("rollback") <= 4
    assert guard.incidents[0].diagnosis.cause == "divergence"
    np.testing.assert_allclose(run.weights()[0].ravel(), [1, -2, 0.5, 3], atol=0.75)


def test_a_rollback_restores_a_snapshot_and_the_last_one_raises(MainRun):
    guard = MainRun.Guard(Policy(patience=2, rollbacks=1, snapshot_every=1000))
    run = MainRun(guard, optimizer="sgd")
    start = run.weights()
    train(run, [0, 1, poisoned(2), poisoned(3)])
    assert [each.action for each in guard.incidents] == ["skip", "rollback"]
    assert_same(run.weights(), start)
    halved = train(MainRun(optimizer="sgd", lr=0.025), [4])
    assert_same(train(run, [4]).weights(), halved.weights(), exact=False)
    with pytest.raises(NonFiniteError):
        train(run, [poisoned(5)] * 20)


def test_soak(MainRun):
    rng = random.Random(0)
    guard = MainRun.Guard(Policy(spike="ignore"))
    run, planted, blocks = MainRun(guard, lr=0.01), [], []
    for step in range(3000):
        fault = rng.choice([*FAULTS, "rate"]) if rng.random() < 0.01 else None
        planted += [step] if fault else []
        if fault == "rate":
            run.set_lr(float("nan"))
        run.step(FAULTS.get(fault, batch)(step))
        if fault == "rate":
            run.set_lr(0.01)
        if step in (1499, 2999):
            gc.collect()
            blocks.append(sys.getallocatedblocks())
    assert [each.step for each in guard.incidents] == planted
    assert is_finite(run)
    np.testing.assert_allclose(run.weights()[0].ravel(), [1, -2, 0.5, 3], atol=0.3)
    # The incidents themselves are kept, at about 200 objects each.
    if not getattr(run, "leaks", False):
        assert blocks[1] - blocks[0] < 1000 + 400 * sum(step >= 1500 for step in planted)
