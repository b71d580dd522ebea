"""A traced step of a small GPT-2, and the same step under PyTorch's own anomaly detection."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import nanguard
from benchmarks.timing import Row, medians
from nanguard.backends.torch import Guard

LAYERS, WIDTH, BATCH, TOKENS, VOCABULARY = 4, 256, 8, 128, 4096


def run() -> Iterator[Row]:
    torch.manual_seed(0)
    config = GPT2Config(
        n_layer=LAYERS,
        n_embd=WIDTH,
        n_head=4,
        n_positions=TOKENS,
        vocab_size=VOCABULARY,
        bos_token_id=0,
        eos_token_id=0,
    )
    model = GPT2LMHeadModel(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batch = torch.randint(VOCABULARY, (BATCH, TOKENS))

    def step() -> None:
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()

    def traced() -> None:
        assert nanguard.explain(step) is None

    def detect_anomaly() -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            with torch.autograd.detect_anomaly():
                step()

    contenders = {"plain": step, "traced": traced, "detect_anomaly": detect_anomaly}
    seconds = medians(contenders, warmup=2)
    plain = seconds["plain"]
    yield Row("traced torch step, small GPT-2", "plain", seconds["traced"], plain, target=1.5)
    yield Row("that step under detect_anomaly", "plain", seconds["detect_anomaly"], plain)
    for length in (250, 1000):
        yield recurrent(length)


def recurrent(length: int) -> Row:
    model, x = torch.nn.GRU(16, 32), torch.rand(length, 8, 16) + 1
    bad = x.clone()
    bad[length // 2, 3, 0] = -1

    def step(x: torch.Tensor, guard: Guard | None) -> None:
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)
        if guard is not None:
            guard.protect(optimizer, model)
        optimizer.zero_grad()
        model(x.log())[0].mean().backward()
        optimizer.step()
        assert guard is None or guard.incidents[0].diagnosis.rows == [3]

    logging.getLogger("nanguard").disabled = True
    contenders = {"plain": lambda: step(x, None), "explained": lambda: step(bad, Guard())}
    seconds = medians(contenders, seconds=1, min_rounds=3, warmup=1)
    work = f"a bad step of a GRU of {length:,} time steps, with its explanation"
    return Row(work, "plain", seconds["explained"], seconds["plain"], target=20)
