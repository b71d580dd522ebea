"""The rules of `core/rules.py` give the same numbers in every adapter."""

import json

import numpy as np
import pytest
from harness import assert_same

from nanguard import Policy

NAN = float("nan")


def last_loss(guard):
    state = json.loads(json.dumps(guard.state_dict()))
    return state["optimizers"][0]["trend"][-1][0]


def test_observed_losses_are_averaged(Probe):
    guard = Probe.Guard()
    Probe(guard).step([1.0, 1.0, 1.0], observe=[1.0, 3.0])
    assert last_loss(guard) == pytest.approx(2.0)


@pytest.mark.parametrize("losses", [[NAN, 3.0], [3.0, NAN], [np.inf, -np.inf]])
def test_one_bad_observed_loss_skips_that_update_alone(Probe, losses):
    guard = Probe.Guard()
    probe = Probe(guard)
    assert not probe.step([1.0, 1.0, 1.0], observe=losses).any()
    assert guard.skipped
    assert probe.step([1.0, 1.0, 1.0], observe=[3.0]).all()


@pytest.mark.parametrize(
    ("gradient", "kept"),
    [
        ([1.5e19, 1.5e19, 1.0], [0.0, 0.0, 1.0]),
        ([NAN, 2.0, -np.inf], [0.0, 2.0, 0.0]),
        ([NAN, 1e18, 3e19], [0.0, 1e18, 0.0]),
    ],
)
def test_sanitizing_keeps_each_element_that_cannot_overflow_the_norm(Probe, gradient, kept):
    change = Probe(Probe.Guard(Policy(action="sanitize"))).step(gradient)
    assert_same([change], [-np.float32(kept)], exact=False)


@pytest.mark.parametrize("max_norm", [None, 5.0, 0.5])
def test_a_spike_is_clipped_once(Probe, max_norm):
    probe = Probe(Probe.Guard(Policy(spike="clip")), max_norm=max_norm)
    for _ in range(70):
        usual = np.linalg.norm(probe.step([1.0, 0.0, 0.0]))
    assert np.linalg.norm(probe.step([1000.0, 0.0, 0.0])) == pytest.approx(usual, rel=0.05)


def test_an_epsilon_too_small_to_trust_has_the_result_verified(Probe):
    if not Probe.has_epsilon:
        pytest.skip("the step is hand-written, and its result is always verified")
    guard = Probe.Guard()
    assert not Probe(guard, adam_epsilon=0.0).step([0.0, 1.0, 1.0]).any()
    assert [each.diagnosis.cause for each in guard.incidents] == ["optimizer"]


@pytest.mark.parametrize(("scale", "actions"), [(2.0**-7, []), (2.0**-8, ["raise"])])
def test_a_loss_scale_collapses_at_the_same_value(Probe, scale, actions):
    if not Probe.has_loss_scale:
        pytest.skip("the framework has no loss scaler")
    guard = Probe.Guard()
    probe = Probe(guard, loss_scale=scale)
    if actions:
        with pytest.raises(FloatingPointError, match="loss scale has collapsed"):
            probe.step([np.inf, 1.0, 1.0])
    else:
        assert not probe.step([np.inf, 1.0, 1.0]).any()
    assert [each.action for each in guard.incidents] == actions
