"""A tiny run that passes through everything that is patched in Lightning."""

from __future__ import annotations

import importlib
import tempfile

import torch


def fit(package: str) -> None:
    lightning = importlib.import_module(package)

    class Model(lightning.LightningModule):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.linear = torch.nn.Linear(1, 1)

        def training_step(self, batch: torch.Tensor) -> torch.Tensor:
            self.log("probe", 0.0)
            return self.linear(batch).sum()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.SGD(self.parameters(), 0.1)

    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            callbacks=[lightning.callbacks.ModelCheckpoint(folder, save_last=True)],
        )
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(1, 1)))
