import json
import math
import os
import pickle
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

import nanguard
from nanguard import NonFiniteError, Policy
from nanguard.integrations.transformers import GuardCallback
from nanguard.integrations.transformers._patches import PATCHES
from nanguard.patching import patches

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BATCH, ROW = 3, 1
# The option has been renamed.
CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if name in TrainingArguments.__dataclass_fields__
)
DEVICE = os.environ["TEST_DEVICE"]


class Weighted(Trainer):
    """Takes its labels out of the batch and keeps a count, as such subclasses do."""

    calls = 0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.calls += 1
        weights = inputs.pop("weight")
        logits = model(inputs["input_ids"]).logits.float()
        return ((logits.square().mean((1, 2)) + 1) * weights).sqrt().mean()


def samples(steps=6, bad=()):
    ids = torch.randint(11, (steps * BATCH, 5), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": each, "weight": 1.0} for each in ids]
    for step in bad:
        data[step * BATCH + ROW]["weight"] = 0.0
    return data


def make(folder, data, *callbacks, kind=Weighted, dropout=0.0, **options):
    torch.manual_seed(0)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"n_layer": 1, "n_embd": 8, "n_head": 2, "n_positions": 5, "vocab_size": 11}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))
    defaults = {"num_train_epochs": 1, "save_strategy": "no", "report_to": "none"}
    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=BATCH,
        lr_scheduler_type="constant",
        learning_rate=0.01,
        remove_unused_columns=False,
        disable_tqdm=True,
        use_cpu=DEVICE == "cpu",
        dataloader_pin_memory=False,
        **{**defaults, **options},
    )
    trainer = kind(model, arguments, train_dataset=data, callbacks=list(callbacks))
    trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(data)
    return trainer


def train(*args, **kwargs):
    trainer = make(*args, **kwargs)
    trainer.train()
    return trainer


def assert_same(one, other):
    torch.testing.assert_close(one.model.state_dict(), other.model.state_dict(), rtol=0, atol=0)
    states = [each.optimizer.state_dict()["state"] for each in (one, other)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_grad_norm": 0},
        {"gradient_accumulation_steps": 2},
        {CHECKPOINTING: True},
    ],
    ids=str,
)
def test_a_bad_batch_is_skipped_whole_and_explained(tmp_path, options):
    group, callback = options.get("gradient_accumulation_steps", 1), GuardCallback()

    guarded = train(tmp_path, samples(bad=[2]), callback, **options)
    clean = samples()[: 2 * BATCH] + samples()[(2 + group) * BATCH :]

    (incident,) = callback.guard.incidents
    found = incident.diagnosis
    assert (incident.step, incident.action, guarded.calls) == (2 // group, "skip", 6)
    assert (found.cause, found.phase, found.rows) == ("singularity", "backward", [ROW])
    assert "sqrt()" in found.source
    assert_same(guarded, train(tmp_path, clean, **options))


def test_the_nan_loss_that_the_trainer_hides_is_an_incident(tmp_path):
    data = [{"input_ids": each["input_ids"], "labels": each["input_ids"]} for each in samples()]
    for each in data[BATCH : 2 * BATCH]:
        each["labels"] = torch.full((5,), -100)
    callback = GuardCallback()

    trainer = train(tmp_path, data, callback, kind=Trainer)

    (incident,) = callback.guard.incidents
    assert (incident.step, incident.diagnosis.cause) == (1, "empty-reduction")
    assert nanguard.scan(trainer.model).finite


def test_accelerates_loss_scaler_overflows_in_peace(tmp_path):
    data, callback = samples(bad=[]), GuardCallback()
    data[4 * BATCH + ROW]["weight"] = math.nan
    trainer = make(tmp_path, data, callback)
    # accelerate makes a scaler only on a GPU.
    trainer.accelerator.scaler = scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**127)
    trainer.accelerator.unscale_gradients = lambda: scaler.unscale_(trainer.optimizer.optimizer)
    trainer.model.lm_head.register_forward_hook(lambda *call: call[2] * 2.0**6)

    trainer.train()

    assert trainer.optimizer.scaler is scaler
    assert scaler.get_scale() < 2.0**127
    found = [(each.step, each.diagnosis.cause) for each in callback.guard.incidents]
    assert found == [(4, "bad-input")]
    assert nanguard.scan(trainer.model).finite


def test_neither_the_guard_nor_a_replay_changes_the_run(tmp_path):
    healthy = [train(tmp_path, samples(), *each, dropout=0.3) for each in ([GuardCallback()], [])]
    troubled = [
        train(tmp_path, samples(bad=[2]), GuardCallback(Policy(replay=replay)), dropout=0.3)
        for replay in (True, False)
    ]

    assert_same(*healthy)
    assert_same(*troubled)
    assert "training_step" not in vars(healthy[0])


def test_counters_reach_the_history_and_tensorboard(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    options = {"logging_steps": 2, "report_to": "tensorboard"}

    trainer = train(tmp_path, samples(bad=[2]), GuardCallback(), **options)

    assert [each["nanguard/bad_steps"] for each in trainer.state.log_history] == [0, 1, 1, 1]
    events = reader.EventAccumulator(str(next(tmp_path.rglob("events.out.*")).parent)).Reload()
    assert events.Scalars("train/nanguard/bad_steps")[-1].value == 1


def test_a_run_that_stays_bad_stops(tmp_path):
    trainer = make(tmp_path, samples(bad=range(1, 6)), GuardCallback(Policy(patience=3)))

    with pytest.raises(NonFiniteError) as caught:
        trainer.train()

    assert caught.value.incident.step == 3
    assert nanguard.scan(trainer.model).finite


@pytest.mark.parametrize("restore", [False, True])
def test_a_resumed_run_goes_on_counting(tmp_path, restore):
    data, seen = samples(bad=[1, 4]), []
    train(tmp_path, data, GuardCallback(), save_strategy="steps", save_steps=3, max_steps=3)
    callback = GuardCallback(on_incident=seen.append)

    trainer = make(tmp_path, data, callback, restore_callback_states_from_checkpoint=restore)
    trainer.train(resume_from_checkpoint=True)

    assert [each.step for each in callback.guard.incidents] == [1, 4]
    assert [each.step for each in seen] == [4]
    assert trainer.state.log_history[-1]["nanguard/bad_steps"] == 2


def test_checkpoints_resume_with_and_without_the_callback(tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 2}
    train(tmp_path, samples(), max_steps=2, **saving)

    for steps, callbacks in ((4, [GuardCallback()]), (6, [])):
        trainer = make(tmp_path, samples(), *callbacks, max_steps=steps, **saving)
        assert trainer.train(resume_from_checkpoint=True).global_step == steps


class AlwaysSave(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save = True


@pytest.mark.parametrize("others", [[], [AlwaysSave()]], ids=["alone", "before another"])
def test_a_poisoned_checkpoint_replaces_no_good_one(tmp_path, messages, others):
    saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
    callback = GuardCallback(Policy(action="warn"))
    trainer = make(tmp_path, samples(bad=[2]), callback, *others, **saving)
    trainer.save_model()

    trainer.train()
    trainer.save_model()

    assert [each.name for each in tmp_path.glob("checkpoint-*")] == ["checkpoint-2"]
    assert any("no checkpoint is saved at step 4" in each for each in messages())
    for folder, finite in (("checkpoint-2", True), (".", True), ("poisoned", False)):
        assert nanguard.scan(load_file(tmp_path / folder / "model.safetensors")).finite == finite


SCRIPT = """
    import torch
    from transformers import Trainer, TrainingArguments
    from nanguard.backends.torch import Guard

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(1, 1)

        def forward(self, x):
            return {"loss": self.linear(x.log()).square().mean()}

    data = [{"x": torch.tensor([float(index != 5)])} for index in range(12)]
    arguments = TrainingArguments(
        "results", per_device_train_batch_size=4,
        num_train_epochs=1, use_cpu=True, disable_tqdm=True, report_to="none",
    )
    for own in (False, True):
        model, guard = Model(), Guard()
        optimizer = guard.protect(torch.optim.Adam(model.parameters()), model) if own else None
        trainer = Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))
        trainer._get_train_sampler = lambda *_: torch.utils.data.SequentialSampler(data)
        trainer.train()
        assert trainer.state.log_history[-1]["nanguard/bad_steps"] == 1
        assert len(guard.incidents) == own and model.linear.weight.isfinite().all()
"""


def test_nanguard_run_attaches_it_and_defers_to_the_scripts_guard(run_script, tmp_path):
    done = run_script(SCRIPT, "--out", "out")

    assert done.returncode == 0, done.stderr
    lines = (tmp_path / "out" / "incidents.jsonl").read_text().splitlines()
    found = [json.loads(line)["diagnosis"] for line in lines]
    assert [(each["op"], each["file"], each["rows"]) for each in found] == [
        ("log", "train.py", [1])
    ] * 2


def test_an_added_callback_is_slow_to_stop(installed, tmp_path):
    trainer = train(tmp_path, samples(steps=10, bad=range(1, 8)))

    assert [each.action for each in installed] == ["skip"] * 7
    assert trainer.state.global_step == 10


def test_every_probe_fires():
    assert [each.target for each in PATCHES if not each.fires()] == []


def test_uninstall_removes_the_added_callback_and_every_patch(tmp_path):
    nanguard.uninstall()  # Earlier tests' callbacks are garbage, and this removes their patches.
    places = [each.locate() for each in PATCHES if each.module in sys.modules]
    before, in_force, seen = [getattr(*each) for each in places], patches.applied(), []
    assert set(PATCHES).isdisjoint(in_force)

    nanguard.install(on_incident=seen.append)
    try:
        trainer = train(tmp_path, samples(bad=[2]))
    finally:
        nanguard.uninstall()

    assert [(each.step, each.diagnosis.rows) for each in seen] == [(2, [ROW])]
    assert not any(isinstance(each, GuardCallback) for each in trainer.callback_handler.callbacks)
    assert [getattr(*each) for each in places] == before
    assert set(patches.applied()) <= set(in_force)
    trainer = train(tmp_path, samples(bad=[2]))
    assert not nanguard.scan(trainer.model).finite


def test_a_callback_pickled_by_an_earlier_release_loads_and_guards(tmp_path):
    """The file holds `GuardCallback(Policy(patience=2))`, after one bad step."""
    stored = (Path(__file__).parent / "data" / "transformers_callback_v1.pickle").read_bytes()
    assert b"nanguard.integrations._escort" in stored
    callback = pickle.loads(stored)

    trainer = train(tmp_path, samples(bad=[2]), callback)

    assert nanguard.scan(trainer.model).finite
    assert [each.step for each in callback.guard.incidents] == [0, 3]
    assert callback.guard.incidents[1].diagnosis.rows == [ROW]
