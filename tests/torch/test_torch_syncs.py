"""Fake tensors have no values, so whatever needs one on the host shows itself without a GPU."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensor, FakeTensorMode

from nanguard.backends.torch import Guard, clip_by_global_norm


@pytest.mark.parametrize("clipped", [False, True])
@pytest.mark.parametrize("parts", [1, 3])
def test_a_healthy_step_costs_one_host_sync(monkeypatch, clipped, parts):
    transfers = []

    def download(tensor):
        transfers.append(tensor)
        return [1.0] * tensor.numel()

    # `item` and `bool` raise on fake tensors. The one transfer that is allowed is answered here.
    monkeypatch.setattr(FakeTensor, "tolist", download)
    with FakeTensorMode():
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 2))
        guard = Guard()
        optimizer = guard.protect(torch.optim.SGD(model.parameters(), momentum=0.9), model)

        @guard.watch
        def step(x):
            optimizer.zero_grad()
            for _ in range(parts):
                guard.observe(model(x).square().mean()).backward()
            if clipped:
                clip_by_global_norm(model.parameters(), 1.0)
            optimizer.step()

        for number in range(1, 4):
            step(torch.randn(8, 4))
            assert len(transfers) == number
    assert optimizer.state and not guard.incidents
