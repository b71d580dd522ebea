"""A tiny run that passes through everything that is patched in transformers."""

from __future__ import annotations

import tempfile

import torch
from transformers.trainer import Trainer
from transformers.training_args import TrainingArguments


class _Model(torch.nn.Linear):
    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": super().forward(x).sum()}


def train() -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, max_steps=1, save_steps=1, report_to="none", use_cpu=True, disable_tqdm=True
        )
        Trainer(_Model(1, 1), args=arguments, train_dataset=[{"x": torch.ones(1)}]).train()
