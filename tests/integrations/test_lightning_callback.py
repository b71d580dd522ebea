import copy
import csv
import json
import math
import os
import pickle
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

import nanguard
from nanguard import NonFiniteError, Policy
from nanguard.integrations.lightning import GuardCallback
from nanguard.integrations.lightning._patches import PATCHES
from nanguard.patching import patches

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

ROW = 2
DEVICE = os.environ["TEST_DEVICE"]


class Model(pl.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(dropout))
        self.samples = torchmetrics.SumMetric()
        self.outputs, self.calls = [], 0

    def loss(self, batch):
        inputs, weights = batch
        return ((self.net(inputs).float().square() + 1) * weights).sqrt().mean()

    def training_step(self, batch, batch_index):
        self.calls += 1
        self.outputs.append(batch_index)
        self.samples.update(len(batch[0]))
        self.log("batches", 1.0, on_step=False, on_epoch=True, reduce_fx="sum")
        return {"loss": self.loss(batch)}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Adversaries(Model):
    """Two optimizers, of which the second meets the fault."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.critic = nn.Linear(3, 1)

    def training_step(self, batch, batch_index):
        self.calls += 1
        losses = (lambda: self.critic(batch[0]).float().square().mean(), lambda: self.loss(batch))
        for optimizer, loss in zip(self.optimizers(), losses, strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss())
            self.clip_gradients(optimizer, 0.5, "value")
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters(), lr=0.01) for each in (self.critic, self.net)]


def batches(count=6, bad=()):
    generator = torch.Generator().manual_seed(0)
    data = [(torch.randn(5, 3, generator=generator), torch.ones(5, 1)) for _ in range(count)]
    for index in bad:
        data[index][1][ROW] = 0
    return data


def fit(model, data, *callbacks, resume=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saving = any(isinstance(each, ModelCheckpoint) for each in callbacks)
    trainer = pl.Trainer(
        **{"max_epochs": 1, **quiet, **options},
        accelerator=DEVICE,
        devices=1,
        callbacks=list(callbacks),
        enable_checkpointing=saving,
    )
    trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=None), ckpt_path=resume)
    return trainer


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


def assert_explained(callback, step):
    (incident,) = callback.guard.incidents
    found = incident.diagnosis
    assert (incident.step, incident.action) == (step, "skip")
    assert (found.cause, found.phase, found.rows) == ("singularity", "backward", [ROW])
    assert "sqrt()" in found.source


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gradient_clip_val": 0.1},
        {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"},
        {"precision": "bf16-mixed"},
        {"accumulate_grad_batches": 2},
    ],
    ids=str,
)
def test_a_bad_batch_is_skipped_whole_and_explained(options):
    group = options.get("accumulate_grad_batches", 1)
    guarded, reference, callback = Model(), Model(), GuardCallback()

    trainer = fit(guarded, batches(bad=[2]), callback, **options)
    expected = fit(reference, batches()[:2] + batches()[2 + group :], **options)

    assert_explained(callback, 2 // group)
    assert_same(guarded, reference)
    states = [each.optimizers[0].state_dict()["state"] for each in (trainer, expected)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_loss_scaler_overflows_in_peace_and_a_bad_input_is_explained():
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**22)
    model, callback, data = Model(), GuardCallback(), batches(14)
    data[12][0][ROW] = math.nan

    fit(model, data, callback, plugins=MixedPrecision("16-mixed", DEVICE, scaler))

    (incident,) = callback.guard.incidents
    assert (incident.step, incident.diagnosis.cause) == (12, "bad-input")
    assert incident.diagnosis.rows == [ROW]
    assert scaler.get_scale() < 2.0**22
    assert nanguard.scan(model).finite


def test_a_healthy_run_keeps_its_bits():
    guarded = fit(Model(dropout=0.5), batches(), GuardCallback(), gradient_clip_val=0.1)
    plain = fit(Model(dropout=0.5), batches(), gradient_clip_val=0.1)

    assert_same(guarded.lightning_module, plain.lightning_module)


def test_a_replay_leaves_no_mark_on_metrics_attributes_callbacks_or_random_state():
    class Counter(pl.Callback):
        passes = 0

        def on_after_backward(self, trainer, module):
            self.passes += 1

    counter = Counter()
    trainer = fit(Model(dropout=0.5), batches(bad=[2]), GuardCallback(), counter)
    unreplayed = fit(Model(dropout=0.5), batches(bad=[2]), GuardCallback(Policy(replay=False)))

    model = trainer.lightning_module
    assert (model.calls, model.outputs, counter.passes) == (6, list(range(6)), 6)
    assert (model.samples.compute(), trainer.callback_metrics["batches"]) == (30, 6)
    assert_same(model, unreplayed.lightning_module)


def test_manual_optimisation_with_two_optimizers():
    model, reference, callback = Adversaries(), Adversaries(), GuardCallback()

    trainer = fit(model, batches(bad=[2]), callback)
    fit(reference, batches()[:2] + batches()[3:])

    assert_explained(callback, 2)
    assert_same(model.net, reference.net)
    assert (trainer.global_step, model.calls) == (12, 6)
    assert all(each.requires_grad for each in model.parameters())


def logged_bad_steps(logger):
    with Path(logger.log_dir, "metrics.csv").open() as file:
        counts = [row["nanguard/bad_steps"] for row in csv.DictReader(file)]
    return [float(count) for count in counts if count]


@pytest.mark.parametrize(("every", "expected"), [(2, [0, 1, 1]), (50, [1])])
def test_counters_reach_the_logger(tmp_path, every, expected):
    logger = CSVLogger(tmp_path)

    trainer = fit(
        Model(), batches(bad=[2]), GuardCallback(), logger=logger, log_every_n_steps=every
    )

    assert logged_bad_steps(logger) == expected
    assert trainer.callback_metrics["nanguard/incidents"] == 1


def test_a_run_that_stays_bad_stops_and_logs_why(tmp_path):
    model, logger = Model(), CSVLogger(tmp_path)

    with pytest.raises(NonFiniteError) as caught:
        fit(model, batches(bad=range(1, 6)), GuardCallback(Policy(patience=3)), logger=logger)

    assert caught.value.incident.step == 3
    assert logged_bad_steps(logger) == [3]
    assert nanguard.scan(model).finite


def test_a_resumed_run_goes_on_counting_also_after_a_second_fit(tmp_path):
    first, path = GuardCallback(), tmp_path / "saved.ckpt"
    fit(Model(), batches(2), first)
    fit(Model(), batches(bad=[2]), first).save_checkpoint(path)

    second = GuardCallback()
    trainer = fit(Model(), batches(bad=[1]), second, resume=path, max_epochs=2)

    assert [each.step for each in second.guard.incidents] == [2, 7]
    assert trainer.callback_metrics["nanguard/bad_steps"] == 2
    assert "GuardCallback" in torch.load(path, weights_only=True)["callbacks"]


def test_a_poisoned_checkpoint_replaces_no_good_one(tmp_path, messages):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=2, save_last=True)

    trainer = fit(Model(), batches(bad=[2]), GuardCallback(Policy(action="warn")), saver)

    assert not nanguard.scan(trainer.lightning_module).finite
    assert sorted(each.name for each in tmp_path.iterdir()) == ["epoch=0-step=2.ckpt", "last.ckpt"]
    assert Path(saver.best_model_path).is_file()
    assert any("no checkpoint is saved at step 4" in each for each in messages())

    trainer.save_checkpoint(tmp_path / "last.ckpt")

    assert nanguard.scan(torch.load(tmp_path / "last.ckpt")["state_dict"]).finite
    assert (tmp_path / "poisoned-last.ckpt").is_file()


def test_a_mask_cached_in_a_buffer_does_not_block_checkpoints(tmp_path):
    class Masking(Model):
        def on_train_epoch_end(self):
            self.register_buffer("mask", torch.full((2, 2), -math.inf).triu(1))

    fit(Masking(), batches(2), GuardCallback(), ModelCheckpoint(tmp_path))

    assert [each.name for each in tmp_path.iterdir()] == ["epoch=0-step=2.ckpt"]


def test_it_survives_pickling_as_spawned_workers_need():
    callback = GuardCallback(Policy(patience=1))
    trainer = fit(Model(), batches(2), callback)
    copy.deepcopy(trainer.lightning_module)

    with pytest.raises(NonFiniteError):
        fit(Model(), batches(bad=[1]), pickle.loads(pickle.dumps(callback)))


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(TypeError, match="Policy"):
        GuardCallback("skip")


SCRIPT = """
    import json, sys
    import pytorch_lightning as pl
    import torch

    class Model(pl.LightningModule):
        def __init__(self, manual):
            super().__init__()
            self.automatic_optimization = not manual
            self.net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))

        def training_step(self, batch, index):
            weights = torch.ones(4, 1)
            weights[1] = float(index != 2 or self.global_rank != 1)
            loss = ((self.net(batch).square() + 1) * weights).log().mean()
            if self.automatic_optimization:
                return loss
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    for manual in (False, True):
        model = Model(manual)
        trainer = pl.Trainer(
            max_epochs=1, accelerator="cpu", devices=2, strategy="ddp", logger=False,
            accumulate_grad_batches=1 if manual else 2, enable_progress_bar=False,
        )
        trainer.fit(model, torch.utils.data.DataLoader(torch.randn(48, 3), batch_size=4))
        weights = trainer.strategy.all_gather(model.net[0].weight.detach())
        assert torch.equal(*weights) and weights.isfinite().all()
        assert trainer.callback_metrics["nanguard/bad_steps"] == 1
        trainer.save_checkpoint(trainer.checkpoint_callback.best_model_path)
"""


def test_nanguard_run_attaches_it_on_two_ranks_of_the_older_package(run_script, tmp_path):
    done = run_script(SCRIPT, "--out", "out")

    assert done.returncode == 0, done.stderr
    lines = (tmp_path / "out" / "incidents.rank1.jsonl").read_text().splitlines()
    incidents = [json.loads(line) for line in lines]
    assert [(each["step"], each["rank"]) for each in incidents] == [(1, 1), (2, 1)]
    for found in (each["diagnosis"] for each in incidents):
        assert (found["op"], found["file"], found["rows"]) == ("log", "train.py", [1])


def test_every_probe_fires():
    assert [each.target for each in PATCHES if not each.fires()] == []


def test_uninstall_removes_the_added_callback_and_every_patch():
    nanguard.uninstall()  # Earlier tests' callbacks are garbage, and this removes their patches.
    places = [each.locate() for each in PATCHES if each.module in sys.modules]
    before, in_force, seen = [getattr(*each) for each in places], patches.applied(), []
    assert set(PATCHES).isdisjoint(in_force)

    nanguard.install(on_incident=seen.append)
    try:
        trainer = fit(Model(), batches(bad=[2]))
    finally:
        nanguard.uninstall()

    assert [(each.step, each.diagnosis.rows) for each in seen] == [(2, [ROW])]
    assert not any(isinstance(each, GuardCallback) for each in trainer.callbacks)
    assert [getattr(*each) for each in places] == before
    assert set(patches.applied()) <= set(in_force)
    trainer = fit(Model(), batches(bad=[2]))
    assert not nanguard.scan(trainer.lightning_module).finite


def test_a_callback_pickled_by_an_earlier_release_loads_and_guards():
    """The file holds `GuardCallback(Policy(patience=2))`, after one bad step."""
    stored = (Path(__file__).parent / "data" / "lightning_callback_v1.pickle").read_bytes()
    assert b"nanguard.integrations._escort" in stored
    callback = pickle.loads(stored)

    trainer = fit(Model(), batches(bad=[2]), callback)

    assert nanguard.scan(trainer.lightning_module).finite
    assert [each.step for each in callback.guard.incidents] == [0, 3]
    assert callback.guard.incidents[1].diagnosis.rows == [ROW]
