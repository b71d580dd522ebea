"""A small model with buffers and dropout, and loops that train it."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from nanguard.backends.torch import Guard

NAN, INF = float("nan"), float("inf")


def make_model(dropout=0.0):
    torch.manual_seed(0)
    layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(dropout), nn.Linear(6, 2)
    return nn.Sequential(*layers)


def batch(seed, poison=None):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(8, 4, generator=generator), torch.randn(8, 2, generator=generator)
    if poison is not None:
        x[3, 1] = poison
    return x, y


def batches(count=5, bad_at=None):
    """With `bad_at`, the same batches and one bad one more."""
    found = [batch(seed) for seed in range(count)]
    if bad_at is not None:
        found.insert(bad_at, batch(99, NAN))
    return found


def differentiate(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    return loss


def train(model, optimizer, data):
    for x, y in data:
        differentiate(model, optimizer, x, y)
        optimizer.step()


def guarded(policy=None, make_optimizer=torch.optim.Adam, model=None):
    guard, model = Guard(policy), make_model() if model is None else model
    return guard, model, guard.protect(make_optimizer(model.parameters()), model)


def state_of(model, optimizer):
    return copy.deepcopy([dict(model.state_dict()), optimizer.state_dict()["state"]])


def assert_same(first, second):
    """Bit for bit, through any nesting."""
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        assert_same(list(first.values()), [second[key] for key in first])
    elif isinstance(first, list | tuple):
        for one, other in zip(first, second, strict=True):
            assert_same(one, other)
    elif isinstance(first, torch.Tensor):
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    else:
        assert first == second


def summary(guard):
    return [(each.step, each.kind, each.action) for each in guard.incidents]
