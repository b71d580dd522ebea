"""A traced step of a small GPT-2, and the same step under PyTorch's own anomaly detection."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import nanguard
from benchmarks.timing import Row, medians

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
