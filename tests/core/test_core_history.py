import pytest

from nanguard.core.trend import Point, Trend
from nanguard.guard.snapshots import Snapshots


def trend_of(values):
    return Trend(Point(value, value) for value in values)


@pytest.mark.parametrize(
    "values", [[1] * 20 + [5, 90, 1e6], [1.2**step for step in range(200)], [1, 1, 40, 9, 3e3, 7e2]]
)
def test_growth_over_several_steps_is_divergence(values):
    assert trend_of(values).divergence().steps >= 3


@pytest.mark.parametrize(
    "values", [[], [1] * 20 + [1e9], [1e4, 1e3, 50, 1], [0] * 9, [1] * 20 + [1e6, 1e4, 60, 50, 40]]
)
def test_one_outlier_or_a_fall_is_not(values):
    assert trend_of(values).divergence() is None


def test_a_blip_after_convergence_is_no_runaway():
    blip = [10.0**power for power in range(-12, -2)]
    assert not trend_of([1.0] + [1e-12] * 40 + blip).is_runaway(5)
    assert trend_of([1.0] * 40 + [10.0**power for power in range(10)]).is_runaway(5)


@pytest.mark.parametrize("growth", [1.1, 1.5, 10])
@pytest.mark.parametrize("every", [1, 10])
def test_a_rollback_goes_to_before_the_trouble(growth, every):
    snapshots = Snapshots(every)
    for step in range(200):
        if snapshots.due(step):
            snapshots.keep(step, None)
        snapshots.observe(growth ** max(step - 104, 0))
    assert snapshots.choose().step >= 95
    assert growth ** (snapshots.choose().step - 104) < 3
