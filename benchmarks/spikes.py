"""False alarms of the spike detector on healthy runs, and how many planted spikes it finds.

Run it with `python -m benchmarks.spikes`. It is no timing, so the common table leaves it out.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from nanguard import Policy, scan
from nanguard.core import decision
from nanguard.core.ops import HOST

STEPS = 2500
Series = list[tuple[float, float]]
Task = tuple[nn.Module, Callable[[], torch.Tensor], torch.optim.Optimizer]


def mlp(*sizes: int) -> nn.Module:
    layers = [m for pair in itertools.pairwise(sizes) for m in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def language_model() -> Task:
    """A causal transformer on the characters of Python's `ast` module."""
    text = torch.tensor([min(ord(char), 127) for char in inspect.getsource(ast)])
    block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.1, batch_first=True, norm_first=True)
    model = nn.ModuleList([nn.Embedding(128, 32), nn.Embedding(32, 32), block, nn.Linear(32, 128)])
    mask = nn.Transformer.generate_square_subsequent_mask(32)

    def loss() -> torch.Tensor:
        ids = text[torch.randint(len(text) - 33, (8, 1)) + torch.arange(33)]
        hidden = block(model[0](ids[:, :-1]) + model[1].weight, mask)
        return functional.cross_entropy(model[3](hidden).flatten(0, 1), ids[:, 1:].flatten())

    return model, loss, torch.optim.AdamW(model.parameters(), 3e-3)


def classifier(batch: int, label_noise: float, rows: int) -> Task:
    inputs = torch.randn(rows, 16)
    labels = (inputs @ torch.randn(16, 4) + label_noise * torch.randn(rows, 4)).argmax(1)
    model = mlp(16, 64, 4)

    def loss() -> torch.Tensor:
        chosen = torch.randint(rows, (batch,))
        return functional.cross_entropy(model(inputs[chosen]), labels[chosen])

    return model, loss, torch.optim.Adam(model.parameters(), 3e-3)


def convnet() -> Task:
    patterns = torch.randn(5, 1, 8, 8)
    layers = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 5)
    model = nn.Sequential(*layers)

    def loss() -> torch.Tensor:
        labels = torch.randint(5, (32,))
        images = patterns[labels] + 3 * torch.randn(32, 1, 8, 8)
        return functional.cross_entropy(model(images), labels)

    return model, loss, torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)


def density() -> Task:
    """A Gaussian likelihood, whose loss falls through zero and stays negative."""
    model, truth = mlp(8, 32, 2), torch.randn(8) / 3

    def loss() -> torch.Tensor:
        inputs = torch.randn(32, 8)
        mean, log_variance = model(inputs).unbind(1)
        error = inputs @ truth + 0.1 * torch.randn(32) - mean
        return 0.5 * (log_variance + error**2 / log_variance.exp()).mean()

    return model, loss, torch.optim.Adam(model.parameters(), 2e-3)


TASKS: dict[str, tuple[Callable[[], Task], Callable[[int], float]]] = {
    "character transformer, warm-up and cosine": (
        language_model,
        lambda step: min(step / 200, (1 + math.cos(math.pi * step / STEPS)) / 2),
    ),
    "convnet with BatchNorm, step decay": (convnet, lambda step: 0.3 ** (step // 800)),
    "MLP, noisy labels, batch 16, warm restarts": (
        lambda: classifier(16, 2.0, 4000),
        lambda step: (1 + math.cos(math.pi * (step % 600) / 600)) / 2,
    ),
    "MLP that memorises, loss near zero": (lambda: classifier(32, 0.0, 256), lambda step: 1.0),
    "Gaussian likelihood, negative loss": (density, lambda step: 1.0),
    "MLP, batch 1": (lambda: classifier(1, 0.5, 4000), lambda step: 1.0),
}


def record(name: str, seed: int) -> Series:
    torch.manual_seed(seed)
    make, schedule = TASKS[name]
    model, compute_loss, optimizer = make()
    scheduler, series = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule), []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        series.append((loss.item(), scan([each.grad for each in model.parameters()]).norm))
        optimizer.step()
        scheduler.step()
    return series


def judge(series: Series) -> Iterator[tuple[bool, bool]]:
    """For each step: whether it is called a spike, and whether ten times that step would be."""
    state, policy = decision.State(), Policy()
    for loss, norm in series:
        planted = decision.Reading(10 * loss, True, 10 * norm, False, False)
        found = decision.decide(HOST, policy, state, planted)[1].kind
        actual = planted._replace(loss=loss, norm=norm)
        state, verdict = decision.decide(HOST, policy, state, actual)
        yield bool(verdict.kind), bool(found)


def main(seeds: tuple[int, ...] = (10, 11)) -> None:
    torch.set_num_threads(1)
    print("| run | steps | false alarms | tenfold spikes found |\n|---|---|---|---|")
    for name in TASKS:
        results = np.array([list(judge(record(name, seed))) for seed in seeds])
        alarms, found = results[..., 0], results[:, 64:, 1]
        print(f"| {name} | {alarms.size} | {alarms.sum()} | {found.mean():.1%} |", flush=True)


if __name__ == "__main__":
    main()
