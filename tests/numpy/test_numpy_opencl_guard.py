import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest

from nanguard import NonFiniteError, Policy
from nanguard.backends.numpy import Guard, clip_by_global_norm


@pytest.fixture(scope="module")
def on_device():
    queue = cl.CommandQueue(cl.create_some_context(interactive=False))
    return lambda *values: cla.to_device(queue, np.array(values, np.float32))


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (Policy(), [-1, -1]),
        (Policy(action="sanitize"), [-2, -1]),
        (Policy(patience=1, rollbacks=1), [0.5, 0.5]),
    ],
)
def test_device_weights_are_protected(on_device, policy, expected):
    weights, guard = on_device(1, 1), Guard(policy)
    params = {"w": weights}

    def step(grad):
        params["w"] -= grad

    step = guard.protect(step, params)
    for grad in ((1, 1), (1, np.nan), (1, 1)):
        step(on_device(*grad))
    assert weights.get().tolist() == expected
    assert [(each.tensors[0].name, each.diagnosis) for each in guard.incidents] == [("w", None)]


def test_dead_device_weights_stop_the_run(on_device):
    with pytest.raises(NonFiniteError, match="bad-parameter"):
        Guard().protect(lambda: None, on_device(np.nan))()


def test_device_gradients_are_clipped(on_device):
    (clipped,), norm = clip_by_global_norm([on_device(3, 4)], 2.5)
    assert (clipped.get().tolist(), norm) == ([1.5, 2.0], 5.0)
