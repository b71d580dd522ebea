"""`nanguard.compare`: the first output that differs, and whether it does every time."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pyopencl.array as cla
import pytest
import torch
from scan_reference import INF, NAN

import nanguard

X = np.random.default_rng(0).normal(size=(64, 64))


def layers(x):
    hidden = x @ x
    return {"hidden": hidden, "energy": hidden**2 * 1000, "total": (hidden**2 * 1000).sum()}


def test_rounding_is_no_difference():
    result = nanguard.compare(lambda x: layers(torch.tensor(x).float()), layers, X)
    assert result
    assert (result.agrees, result.output, result.every_time) == (True, None, False)
    assert str(result) == "agrees with the reference on 5 of 5 runs"
    assert nanguard.compare(
        lambda x: (torch.tensor(x).float() ** 2).sum().item(), lambda x: (x**2).sum(), X
    )


def test_the_first_output_that_overflows_in_half_precision_is_named():
    result = nanguard.compare(lambda x: layers(torch.tensor(x).half()), layers, X, repeats=2)
    assert not result
    assert (result.output, result.outputs, result.every_time) == (
        "energy",
        ["energy", "total"],
        True,
    )
    assert "output energy differs" in str(result)
    assert "inf where the reference has" in str(result)
    assert "2 of 2 runs, every time" in str(result)


def test_an_intermittent_fault():
    calls = itertools.count()

    def flaky(x):
        x[3, 1] = NAN if next(calls) == 2 else x[3, 1]
        return x

    result = nanguard.compare(flaky, lambda x: x, X)
    assert (result.output, result.times, result.every_time) == ("", 1, False)
    assert "1 of 4096 elements; first, at [3, 1], nan where" in result.detail
    assert "intermittent" in str(result)


def test_opencl_against_numpy(queue):
    x = np.float32([1, 2, 3])
    assert nanguard.compare(lambda x: cla.to_device(queue, x), lambda x: x, x)
    assert not nanguard.compare(lambda x: cla.to_device(queue, x)[::-1], lambda x: x, x)


def test_functions_that_work_in_place_or_donate_get_their_own_arguments():
    def add(amount):
        def step(state):
            state["w"] += amount

        return step

    for state in ({"w": np.ones(2)}, {"w": torch.ones(2)}):
        assert nanguard.compare(add(1), add(1), state)
        assert nanguard.compare(add(2), add(1), state).output == "args.0.w"
        assert state["w"].tolist() == [1, 1]
    assert nanguard.compare(jax.jit(jnp.sin, donate_argnums=0), np.sin, jnp.ones(2))


@pytest.mark.parametrize(
    ("found", "expected", "detail"),
    [
        ([NAN, INF, -INF], [NAN, INF, -INF], None),
        (INF, -INF, "inf where the reference has -inf"),
        (3, 4, "3 where the reference has 4"),
        (np.array([2**62]), np.array([2**62 + 1]), "1 of 1 elements"),
        (np.array([1e30, 1, 1]), np.array([1e30, 1, 2]), "at [2]"),
        (np.ones(3), np.ones((3, 1)), "its shape is (3,), and the reference's is (3, 1)"),
        ({"a": 1}, {"a": 1, "b": 2}, "only the reference returns it"),
        (np.array([1j]), np.array([-1j]), "1 of 1 elements"),
    ],
)
def test_kinds_of_difference(found, expected, detail):
    result = nanguard.compare(lambda: found, lambda: expected)
    assert result.agrees if detail is None else detail in result.detail


def test_tolerances_can_be_given():
    assert not nanguard.compare(lambda x: x * 1.001, lambda x: x, X)
    assert nanguard.compare(lambda x: x * 1.001, lambda x: x, X, rtol=0.01)
    assert nanguard.compare(lambda x: x + 0.1, lambda x: x, X, atol=0.2)
    assert not nanguard.compare(np.float32, lambda x: x, X, rtol=0)


@pytest.mark.parametrize("options", [{"repeats": 0}, {"rtol": -1}, {"atol": NAN}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        nanguard.compare(abs, abs, X, **options)


def test_nothing_to_compare_is_not_agreement():
    with pytest.raises(ValueError, match="reference gave no array or number"):
        nanguard.compare(str, str, X)
