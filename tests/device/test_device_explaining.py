"""Explaining on a device: backward runs on a thread of its own there, and copies cost."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from nanguard.backends.torch import Guard
from nanguard.backends.torch._explain.ops import marks
from nanguard.core.scan import measure
from nanguard.diagnosis.marks import Marks


def explained(loss_of, x):
    model, guard = torch.nn.Linear(3, 3, bias=False).cuda(), Guard()
    optimizer = guard.protect(torch.optim.SGD(model.parameters(), 0.1), model)
    loss_of(model(x)).backward()
    optimizer.step()
    return guard.incidents[0].diagnosis


def test_a_derivative_is_blamed_also_behind_a_checkpoint():
    def squash(hidden):
        return hidden.tanh().tanh().tanh().tanh().tanh().tanh()

    x = torch.ones(4, 3, device="cuda")
    x[1] = 0
    found = explained(
        lambda y: checkpoint(squash, y.square().sum(1).sqrt(), use_reentrant=False).mean(), x
    )
    assert (found.op, found.phase, found.rows) == ("sqrt", "backward", [1])


@pytest.mark.parametrize("shape", [(3, 5, 131), (700, 3)])
def test_marks_from_the_device_are_exact_until_the_allowance_is_spent(shape, monkeypatch):
    values = np.random.default_rng(0).choice([1, np.nan, np.inf, -np.inf], shape).astype("f4")
    values[0], values[1] = 1, np.nan
    tensor, stats = torch.from_numpy(values).cuda(), measure(values)
    exact = Marks(values, stats).kinds()
    np.testing.assert_array_equal(marks.DeviceReader().marks(tensor, stats).kinds(), exact)
    monkeypatch.setattr(marks, "MOST_BYTES", 100)
    assert marks.DeviceReader().marks(tensor, stats).kinds()[exact > 0].all()
