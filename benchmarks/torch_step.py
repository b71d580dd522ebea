"""What a guard adds to a PyTorch training step, with the API and under `nanguard run`."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.timing import Row, medians
from nanguard.backends.torch import Guard, _auto, clip_by_global_norm

Task = tuple[nn.Module, Callable[[], torch.Tensor]]
Step = Callable[[], object]

MAX_NORM = 0.01  # low enough that every step is clipped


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
            clip(model.parameters(), MAX_NORM)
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


def run() -> Iterator[Row]:
    clip = nn.utils.clip_grad_norm_
    plain = {"mlp": make_step(mlp), "gpt2": make_step(gpt2), "clip": make_step(mlp, clip=clip)}
    backward = torch.autograd.backward
    guarded = {
        "mlp": make_step(mlp, guarded=True),
        "gpt2": make_step(gpt2, guarded=True),
        "clip": make_step(mlp, guarded=True, clip=clip_by_global_norm),
    }
    _auto.install()
    automatic = {"mlp": make_step(mlp), "gpt2": make_step(gpt2)}
    for key, work, peer, target, seconds in (
        ("mlp", "784-256-10 MLP, batch 64", "unguarded", 1.10, 5),
        ("clip", "that MLP with `clip_by_global_norm`", "unguarded, `clip_grad_norm_`", 1.00, 5),
        ("gpt2", "GPT-2, 4 layers, width 256, 8 x 128 tokens", "unguarded", 1.02, 40),
    ):
        contenders = {"plain": without_hooks(plain[key], backward), "guarded": guarded[key]}
        if key in automatic:
            contenders["`nanguard run`"] = automatic[key]
        times = medians(contenders, seconds=seconds)
        for name in list(contenders)[1:]:
            yield Row(f"{name} torch step, {work}", peer, times[name], times["plain"], target)
