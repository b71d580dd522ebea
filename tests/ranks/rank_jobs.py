"""Run on two ranks by torchrun: `rank_jobs.py FOLDER MODULE`. Each rank writes, as JSON, what the
module's `scenarios` give."""

import datetime
import importlib
import json
import logging
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

RANK = int(os.environ.get("RANK", 0))
NAN = float("nan")
said = []


class Net(nn.Module):
    """`shift=nan` spoils the loss alone, and `root=0` the first layer's gradients alone."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4, affine=False)

    def forward(self, x, shift=0.0, root=1.0):
        hidden = self.first(x.to(self.last.bias.dtype))
        penalty = (root * hidden.float().square().mean()).sqrt()
        normal = self.norm(hidden.to(self.norm.running_mean.dtype)).to(hidden.dtype)
        return {"loss": self.last(normal).float().square().mean() + penalty + shift}


def batch(seed, poison=False):
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(2 * seed + RANK))
    x[2, 1] = NAN if poison else x[2, 1]
    return x


def batches(faulty):
    """Four good ones, and if `faulty` three between them that are bad on rank 1."""
    mine = RANK == 1
    faults = [{"x": batch(9, mine)}, {"shift": NAN if mine else 0.0}, {"root": 1.0 - mine}]
    for seed in range(4):
        yield {"x": batch(seed)}
        if faulty and seed < 3:
            yield {"x": batch(9), **faults[seed]}


def numbers(tensors):
    return [value for each in tensors for value in each.detach().flatten().tolist()]


def listed(incidents):
    return [[each.step, each.action] for each in incidents]


def causes(incidents):
    return [[each.rank, each.diagnosis and each.diagnosis.cause] for each in incidents]


def fit_with_lightning(strategy):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, arguments, index):
            return self.net(**arguments)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = pl.Trainer(
        strategy=strategy,
        devices=2,
        max_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Module()
    trainer.fit(module, torch.utils.data.DataLoader(list(batches(True)), batch_size=None))
    return module


def main():
    listener = logging.Handler()
    listener.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("nanguard").addHandler(listener)
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=90))  # A hang must fail.
    results = {}
    for name in sys.argv[2:]:
        for scenario, run in importlib.import_module(name).scenarios(Path(sys.argv[1])):
            print("scenario", scenario, flush=True)
            results[scenario] = run()
            Path(sys.argv[1], f"rank{RANK}.json").write_text(json.dumps({**results, "said": said}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
