"""What a guard adds to a PyTorch training step, with the API and under `nanguard run`."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

import nanguard
from benchmarks.timing import Row, Step, means_apart
from nanguard.backends.torch import Guard, Policy, clip_by_global_norm

Task = tuple[nn.Module, Callable[[], torch.Tensor]]
Work = tuple[nn.Module, torch.optim.Optimizer, Step]


def mlp() -> Task:
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    x, y = torch.randn(64, 784), torch.randint(10, (64,))
    return model, lambda: F.cross_entropy(model(x), y)


def gpt2() -> Task:
    sizes = {"n_layer": 4, "n_embd": 256, "n_head": 4, "n_positions": 128, "vocab_size": 4096}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    tokens = torch.randint(4096, (8, 128))
    return model, lambda: model(tokens, labels=tokens).loss


def training(task: Callable[[], Task], clip: Callable | None = None) -> Work:
    torch.manual_seed(0)
    model, loss_of = task()
    # A model that learned its one batch would have denormal gradients, which are slow.
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-8)

    def step() -> None:
        optimizer.zero_grad()
        loss_of().backward()
        if clip is not None:
            clip(model.parameters())
        optimizer.step()

    return model, optimizer, step


def tiny_calls() -> Task:
    model, x = nn.Linear(4, 4), torch.randn(2, 4)

    def loss_of() -> torch.Tensor:
        state = model(x)
        for _ in range(1000):
            state = (state * 0.9 + x).tanh()
        return state.sum()

    return model, loss_of


def evaluation() -> Work:
    model, optimizer, _ = training(mlp)
    x, y = torch.randn(100, 64, 784), torch.randint(10, (100, 64))

    @torch.no_grad()
    def evaluate() -> None:
        optimizer.zero_grad()  # A guard ends with its optimizer, so this must keep it.
        for inputs, labels in zip(x, y, strict=True):
            F.cross_entropy(model(inputs), labels).item()

    return model, optimizer, evaluate


def unguarded(make: Callable[[], Work]) -> Step:
    return make()[2]


def guarded(make: Callable[[], Work], policy: Policy | None = None) -> Step:
    model, optimizer, step = make()
    guard = Guard(policy)
    guard.protect(optimizer, model)
    return guard.watch(step)


def installed(make: Callable[[], Work]) -> Step:
    nanguard.install()
    return unguarded(make)


def run() -> Iterator[Row]:
    multiprocessing.set_forkserver_preload([__name__])
    for case, max_norm in (("norm within the limit", 100.0), ("every step clipped", 0.01)):
        theirs = partial(training, mlp, partial(nn.utils.clip_grad_norm_, max_norm=max_norm))
        ours = partial(training, mlp, partial(clip_by_global_norm, max_norm=max_norm))
        pair = {
            "plain": partial(unguarded, theirs),
            "guarded": partial(guarded, ours, Policy(replay=False)),
        }
        times = means_apart(pair, seconds=1.0)
        work = f"torch step with `replay=False`, MLP with `clip_by_global_norm`, {case}"
        yield Row(work, "unguarded, with `clip_grad_norm_`", times["guarded"], times["plain"], 1.0)

    for work, (make, seconds, target, without_replay) in WORKS.items():
        contenders = {
            "plain": partial(unguarded, make),
            "guarded": partial(guarded, make),
            "`nanguard run`": partial(installed, make),
        }
        if without_replay:
            contenders["`replay=False`"] = partial(guarded, make, Policy(replay=False))
        times = means_apart(contenders, seconds=seconds)
        for name in list(contenders)[1:]:
            most = without_replay if name == "`replay=False`" else target
            yield Row(f"{name} torch {work}", "unguarded", times[name], times["plain"], most)


# The seconds of work in each process, and the targets with the flight recorder and without it.
WORKS = {
    "step, 784-256-10 MLP, batch 64": (partial(training, mlp), 1.0, 1.20, 1.10),
    "step of 3,000 tiny calls outside any module": (partial(training, tiny_calls), 4.0, 1.10, None),
    "evaluation of that MLP, with no update": (evaluation, 4.0, 1.10, None),
    "step, GPT-2, 4 layers, width 256, 8 x 128 tokens": (partial(training, gpt2), 3.0, 1.02, None),
}
