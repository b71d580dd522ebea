"""What a guard adds to a training step on a GPU, beside what clipping and a loss scaler add.

Each variant has a process of its own, since a guard's patches would slow the others' steps too.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.timing import Row, medians
from nanguard.backends.torch import Guard, clip_by_global_norm

NEEDS_GPU = True
REHEARSAL = "fakecuda" in sys.modules
STEPS = 1 if REHEARSAL else 8  # between two waits, since a sync costs by ending the overlap

Task = tuple[nn.Module, torch.Tensor, torch.Tensor]


def transformer() -> Task:
    width, tokens = (24, 4) if REHEARSAL else (768, 1024)
    layer = nn.TransformerEncoderLayer(width, 12, 4 * width, dropout=0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)
    return model, torch.randn(16, tokens, width), torch.randn(16, tokens, width)


def convnet() -> Task:
    width, side = (4, 4) if REHEARSAL else (128, 56)
    blocks = [(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)) for _ in range(16)]
    model = nn.Sequential(*(nn.Sequential(*block, nn.ReLU()) for block in blocks))
    return model, torch.randn(64, width, side, side), torch.randn(64, width, side, side)


def make_steps(
    task: Callable[[], Task],
    *,
    guarded: bool = False,
    fused: bool = False,
    clip: Callable[..., Any] | None = None,
    scaled: bool = False,
) -> Callable[[], None]:
    torch.manual_seed(0)
    model, x, y = (each.cuda() for each in task())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=fused or None)
    scaler = torch.amp.GradScaler(enabled=scaled, init_scale=256.0)
    if guarded:
        Guard().protect(optimizer, model)

    def steps() -> None:
        for _ in range(STEPS):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = F.mse_loss(model(x), y)
            scaler.scale(loss).backward()
            if clip is not None:
                clip(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        torch.cuda.synchronize()

    return steps


_steps: list[Callable[[], None]] = []  # of this process


def prepare(task: Callable[[], Task], options: dict[str, Any]) -> None:
    _steps.clear()
    gc.collect()
    _steps.append(make_steps(task, **options))
    take_steps()


def take_steps() -> None:
    _steps[0]()


def ask(worker: ProcessPoolExecutor) -> None:
    worker.submit(take_steps).result()


def run() -> Iterator[Row]:
    tasks = {"85M transformer, 16 x 1,024 tokens": transformer, "16-layer convnet": convnet}
    variants: dict[str, dict[str, Any]] = {
        "unguarded": {},
        "guarded": {"guarded": True},
        "`clip_grad_norm_`": {"clip": nn.utils.clip_grad_norm_},
        "guarded, `clip_by_global_norm`": {"guarded": True, "clip": clip_by_global_norm},
        "GradScaler": {"scaled": True},
    }
    first = ("fakecuda" if REHEARSAL else "torch",)
    start = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(start(importlib.import_module, first)) for name in variants
        }
        for work, task in tasks.items():
            for kind, fused in (("AdamW", False), ("fused AdamW", True)):
                options = {name: {**each, "fused": fused} for name, each in variants.items()}
                for each in [
                    workers[name].submit(prepare, task, options[name]) for name in workers
                ]:
                    each.result()
                steps = {name: partial(ask, worker) for name, worker in workers.items()}
                times = medians(steps, seconds=0, min_rounds=1 if REHEARSAL else 9, warmup=1)
                plain = times.pop("unguarded") / STEPS
                for name, seconds in times.items():
                    yield Row(f"{name}: {work}, {kind}", "unguarded", seconds / STEPS, plain)
