"""Samples and validation losses under the trainers."""

import lightning.pytorch as pl
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

from nanguard.integrations import lightning, transformers

pytestmark = pytest.mark.filterwarnings("ignore")


def table(bad):
    x = torch.ones(24, 3) + torch.arange(24.0)[:, None]
    x[bad, 1] = -1
    return x


def outline(callback):
    found = [(each.action, each.diagnosis) for each in callback.guard.incidents]
    return [(action, each.op, each.samples) for action, each in found]


def test_lightning():
    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(3, 1)

        def training_step(self, x):
            return self.net(x.log()).mean()

        def validation_step(self, x):
            self.log("val_loss", self.net(x.sqrt()).mean())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    callback = lightning.GuardCallback()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    options = {"num_sanity_val_steps": 0, "accumulate_grad_batches": 2, "accelerator": "cpu"}
    trainer = pl.Trainer(max_epochs=1, callbacks=[callback], **options, **quiet)
    trainer.fit(Model(), DataLoader(table(13), 4, shuffle=True), DataLoader(table(21), 4))
    assert outline(callback) == [("skip", "log", [13]), ("warn", "sqrt", [21])]


def test_transformers(tmp_path):
    class Model(nn.Linear):
        def forward(self, x, labels):
            return {"loss": super().forward(x.log()).mean()}

    def samples(bad):
        return [{"x": x, "labels": 0} for x in table(bad)]

    options = {"num_train_epochs": 1, "gradient_accumulation_steps": 2, "use_cpu": True}
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
    arguments = TrainingArguments(
        tmp_path, save_strategy="no", report_to="none", **options, **sizes
    )
    callback = transformers.GuardCallback()
    trainer = Trainer(Model(3, 1), arguments, train_dataset=samples(13), callbacks=[callback])
    trainer.train()
    trainer.evaluate(samples(21))
    assert outline(callback) == [("skip", "log", [13]), ("warn", "log", [21])]
