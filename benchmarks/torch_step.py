"""What a guard adds to a PyTorch training step, with the API and under `nanguard run`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.timing import Row, medians
from nanguard.backends.torch import Guard, _auto, clip_by_global_norm

Task = tuple[nn.Module, Callable[[], torch.Tensor]]
Step = Callable[[], object]


def mlp() -> Task:
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    x, y = torch.randn(64, 784), torch.randint(10, (64,))
    return model, lambda: F.cross_entropy(model(x), y)


def gpt2() -> Task:
    sizes = {"n_layer": 4, "n_embd": 256, "n_head": 4, "n_positions": 128, "vocab_size": 4096}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    tokens = torch.randint(4096, (8, 128))
    return model, lambda: model(tokens, labels=tokens).loss


def make_step(
    task: Callable[[], Task], guarded: bool = False, clip: Callable | None = None
) -> Step:
    torch.manual_seed(0)
    model, loss_of = task()
    # A model that learned its one batch would have denormal gradients, which are slow.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-8)
    update = optimizer.step  # as it is now: `nanguard run` will wrap the class

    def step() -> None:
        optimizer.zero_grad()
        loss_of().backward()
        if clip is not None:
            clip(model.parameters())
        update()

    if not guarded:
        return step
    guard = Guard()
    update = guard.protect(optimizer, model).step
    return guard.watch(step)


def without_hooks(step: Step, backward: Callable) -> Step:
    """The peer must not pay for what the guards in this process have wrapped."""

    def bare() -> None:
        wrapped, torch.autograd.backward = torch.autograd.backward, backward
        step()
        torch.autograd.backward = wrapped

    return bare


def compare(
    work: str, peer: str, target: float, steps: dict[str, Step], seconds: float
) -> Iterator[Row]:
    times = medians(steps, seconds=seconds)
    for name in list(steps)[1:]:
        yield Row(f"{name} torch step, {work}", peer, times[name], times["plain"], target)


def run() -> Iterator[Row]:
    tasks = {"784-256-10 MLP, batch 64": mlp, "GPT-2, 4 layers, width 256, 8 x 128 tokens": gpt2}
    bare = partial(without_hooks, backward=torch.autograd.backward)
    for case, max_norm in (("norm within the limit", 100.0), ("every step clipped", 0.01)):
        theirs = partial(nn.utils.clip_grad_norm_, max_norm=max_norm)
        ours = partial(clip_by_global_norm, max_norm=max_norm)
        steps = {"plain": bare(make_step(mlp, clip=theirs)), "guarded": make_step(mlp, True, ours)}
        work = f"MLP with `clip_by_global_norm`, {case}"
        yield from compare(work, "unguarded, with `clip_grad_norm_`", 1.00, steps, seconds=5)

    contenders = [
        {"plain": bare(make_step(task)), "guarded": make_step(task, guarded=True)}
        for task in tasks.values()
    ]
    _auto.install()  # cannot be undone, so it comes last
    for (work, task), steps in zip(tasks.items(), contenders, strict=True):
        steps["`nanguard run`"] = make_step(task)
        target, seconds = (1.10, 5) if task is mlp else (1.02, 40)
        yield from compare(work, "unguarded", target, steps, seconds)
