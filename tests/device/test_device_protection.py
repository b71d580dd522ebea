"""What is left out on a GPU to save time or memory must not let a fault through."""

import math
import random

import pytest
import torch
from torch import nn

import nanguard
from nanguard.backends.torch import Guard, clip_by_global_norm
from nanguard.backends.torch._device import headroom


def linear(guard):
    torch.manual_seed(0)
    model = nn.Linear(4, 4).cuda()
    return model, guard.protect(torch.optim.SGD(model.parameters(), 0.01), model)


def ones(value=1.0):
    return torch.full((2, 4), value, device="cuda")


@pytest.mark.parametrize("bad_part", range(3))
def test_an_inf_in_any_micro_batch_is_seen_before_a_clamp_hides_it(bad_part):
    guard = Guard()
    model, optimizer = linear(guard)
    for step in range(4):
        optimizer.zero_grad()
        for part in range(3):
            root = 0.0 if (step, part) == (2, bad_part) else 1.0
            (
                model(ones()).sum() + (model.bias - model.bias.detach() + root).sqrt().sum()
            ).backward()
        nn.utils.clip_grad_value_(model.parameters(), 1.0)
        clip_by_global_norm(model, 1.0)
        optimizer.step()
    assert [(each.step, each.diagnosis.cause) for each in guard.incidents] == [(2, "singularity")]


def test_an_overflow_is_told_from_an_inf_after_the_script_has_clipped():
    guard = Guard()
    model, optimizer = linear(guard)
    for value in (1.0, 1.0, 1e25):
        optimizer.zero_grad()
        model(ones(value)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert [(each.step, each.kind) for each in guard.incidents] == [(2, "overflow")]


@pytest.mark.parametrize("size", [8, 1 << 17], ids=["small", "large"])
def test_a_mask_or_a_constant_that_goes_bad_is_restored(size):
    guard, model = Guard(), nn.Linear(4, 4).cuda()
    model.register_buffer("mask", torch.full((size,), -math.inf, device="cuda"))
    model.register_buffer("table", torch.ones(size, device="cuda"))
    optimizer = guard.protect(torch.optim.SGD(model.parameters(), 0.01), model)
    for step in range(7):
        loss = model(ones()).sum()
        if step in (3, 5):
            (model.mask if step == 3 else model.table)[0] = math.nan
        loss.backward()
        optimizer.step()
    assert [each.step for each in guard.incidents] == [3, 5]
    assert model.mask.isneginf().all() and model.table.eq(1).all()


def test_a_float16_update_that_would_overflow_is_undone():
    guard, weight = Guard(), nn.Parameter(torch.ones(3, device="cuda", dtype=torch.half))
    optimizer = guard.protect(torch.optim.Adam([weight], eps=1e-4))
    for size in (1.0, 30_000.0, 1.0):
        weight.grad = torch.full_like(weight, size)
        optimizer.step()
    assert [(each.step, each.action) for each in guard.incidents] == [(1, "skip")]
    assert nanguard.scan([weight, optimizer]).finite


def test_no_float16_update_that_is_proved_safe_overflows():
    rng, proved = random.Random(0), 0

    def values(low, high):
        sizes = [rng.choice([0, -1, 1, 1]) * 10 ** rng.uniform(low, high) for _ in range(8)]
        return torch.tensor(sizes, device="cuda").half()

    for _ in range(300):
        weight = nn.Parameter(values(-2, rng.uniform(0, 4.8)))
        options = {"lr": 10 ** rng.uniform(-5, 1), "weight_decay": rng.choice([0, 0.1])}
        options[rng.choice(["fused", "foreach"])] = True
        kind = rng.choice([torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
        own = {"momentum": 0.9} if kind is torch.optim.SGD else {"eps": 10 ** rng.uniform(-9, -3)}
        optimizer = kind([weight], **options, **own)
        for _ in range(3):
            weight.grad = values(-7, rng.uniform(-3, 4.8))
            largest = list(map(float, headroom.largest_values(optimizer)))
            safe = headroom.is_safe(optimizer.param_groups, largest, float(weight.grad.abs().max()))
            optimizer.step()
            proved += safe
            assert not safe or nanguard.scan([weight, optimizer]).finite, optimizer
    assert 300 < proved < 850
