import copy

import pytest
import torch
from torch import nn
from torch_training import (
    INF,
    NAN,
    assert_same,
    batch,
    batches,
    guarded,
    make_model,
    state_of,
    summary,
    train,
)

import nanguard
from nanguard.backends.torch import Guard, Policy


class Stateful(nn.Linear):
    """Has one buffer of each awkward kind."""

    def __init__(self):
        super().__init__(4, 2)
        self.register_buffer("last", torch.zeros(8, 4))
        self.register_buffer("mask", torch.tensor([0.0, -INF]))
        self.register_buffer("spread", torch.ones(1).expand(5))
        self.register_buffer("table", torch.ones(1 << 17))
        self.register_buffer("graph", torch.eye(2).to_sparse())
        self.register_buffer("late_mask", None)

    def forward(self, x):
        self.last = x
        self.table[0] += x.sum()
        if self.late_mask is None:
            self.late_mask = torch.full((3,), -INF)
        return super().forward(x)


def test_awkward_buffers_are_restored_and_masks_raise_no_alarm():
    guard, model, optimizer = guarded(model=Stateful())
    train(model, optimizer, batches(2))
    before, bad = state_of(model, optimizer), batch(5, NAN)
    guard.watch(train)(model, optimizer, [bad])
    assert_same(state_of(model, optimizer), before)
    assert summary(guard) == [(2, "nonfinite", "skip")]
    assert bad[0].isnan().any(), "the batch shared its memory with a buffer"


@pytest.mark.parametrize("action", ["skip", "sanitize"])
def test_a_variance_that_overflows_beside_a_finite_loss(action):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))
    guard, model, optimizer = guarded(Policy(action), model=model)
    guard.watch(train)(model, optimizer, [batch(0, 1e20)])
    assert summary(guard) == [(0, "nonfinite", action)]
    assert [each.name for each in guard.incidents[0].tensors] == ["0.running_var"]
    assert guard.incidents[0].diagnosis.cause == "overflow"
    assert nanguard.scan(model).finite


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_skip_does_not_undo_a_checkpoint_loaded_since_the_last_update(steps_before):
    donor = make_model()
    train(donor, torch.optim.SGD(donor.parameters()), batches(4))
    _, model, optimizer = guarded()
    train(model, optimizer, batches(steps_before))
    model.load_state_dict(donor.state_dict())
    train(model, optimizer, [batch(0, NAN)])
    assert_same(model.state_dict(), donor.state_dict())


def test_a_nan_written_before_the_first_module_runs_is_not_taken_for_an_edit():
    guard, model, optimizer = guarded()
    model[1].running_mean += NAN
    train(model, optimizer, batches(1))
    assert not guard.skipped, "the batch itself was good"
    assert nanguard.scan(model).finite


def test_optimizers_that_take_turns_do_not_undo_each_others_statistics():
    guard, model, first = guarded()
    second = guard.protect(torch.optim.SGD(model.parameters()), model)
    train(model, first, batches(3))
    before = copy.deepcopy(model.state_dict())
    train(model, second, [batch(0, NAN)])
    assert_same(model.state_dict(), before)


def test_a_model_converted_after_protect():
    _, model, optimizer = guarded()
    model.double()
    before = state_of(model, optimizer)
    train(model, optimizer, [[each.double() for each in batch(0, NAN)]])
    assert_same(state_of(model, optimizer), before)


def test_lazy_modules_survive_a_bad_first_batch():
    model = nn.Sequential(nn.LazyLinear(6), nn.LazyBatchNorm1d(), nn.LazyLinear(2))
    guard, model, optimizer = guarded(model=model)
    train(model, optimizer, batches(2, bad_at=0))
    assert summary(guard) == [(0, "nonfinite", "skip")]
    assert nanguard.scan(model).finite


def test_several_models():
    guard, body, head = Guard(), nn.BatchNorm1d(4, affine=False), make_model()
    optimizer = guard.protect(torch.optim.SGD(head.parameters()), [body, head])
    train(nn.Sequential(body, head), optimizer, batches(1, bad_at=1))
    assert nanguard.scan([body, head]).finite


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this release has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_protected_model_can_be_scripted():
    _, model, optimizer = guarded()
    train(model, optimizer, batches(1))
    x, _ = batch(0)
    assert_same(torch.jit.script(model.eval())(x), model(x))
