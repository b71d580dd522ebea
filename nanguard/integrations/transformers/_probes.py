"""A tiny run that passes through everything that is patched in transformers."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator

import torch
from transformers.trainer import Trainer
from transformers.training_args import TrainingArguments


class _Model(torch.nn.Linear):
    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": super().forward(x).sum()}


_SAMPLES = [{"x": torch.ones(1)}]


def train() -> None:
    with _trainer() as trainer:
        trainer.train()


def evaluate() -> None:
    with _trainer() as trainer:
        trainer.evaluate(_SAMPLES)


@contextlib.contextmanager
def _trainer() -> Iterator[Trainer]:
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, max_steps=1, save_steps=1, report_to="none", use_cpu=True, disable_tqdm=True
        )
        yield Trainer(_Model(1, 1), args=arguments, train_dataset=_SAMPLES)
