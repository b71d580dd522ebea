import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_training import (
    INF,
    NAN,
    assert_same,
    batch,
    batches,
    differentiate,
    guarded,
    make_model,
    state_of,
    summary,
    train,
)

import nanguard
from nanguard.backends.torch import Guard, Policy, clip_by_global_norm

CLIPS = {
    "norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1.0),
    "value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 1.0),
    "by hand": lambda model: [each.grad.data.clamp_(-1, 1) for each in model.parameters()],
    "ours": lambda model: clip_by_global_norm(model.parameters(), 1.0),
}


@pytest.mark.parametrize("clip", CLIPS)
def test_clipping_neither_hides_nor_spreads_a_fault(clip):
    guard, model, optimizer = guarded()
    (model(batch(0)[0]).mean() + model[1].bias.sqrt().sum()).backward()
    CLIPS[clip](model)
    optimizer.step()
    assert guard.skipped
    assert guard.incidents[0].tensors == [{"name": "1.bias", "nan": 0, "posinf": 6, "neginf": 0}]


@pytest.mark.parametrize(("clip", "action"), [("norm", "skip"), ("ours", "clip")])
def test_only_our_clip_saves_a_step_whose_norm_overflows(clip, action):
    guard, model, optimizer = guarded()
    (model(batch(0)[0]).square().mean() * 1e30).backward()
    CLIPS[clip](model)
    optimizer.step()
    assert summary(guard) == [(0, "overflow", action)]
    assert nanguard.scan([model, optimizer]).finite


def test_our_clip_reports_an_overflow_in_gradients_set_by_hand():
    guard, model, optimizer = guarded()
    model[0].bias.grad = torch.full((6,), 1e30)
    clip_by_global_norm([model[0].bias.grad], 1.0)
    optimizer.step()
    assert summary(guard) == [(0, "overflow", "clip")]
    assert "0.bias" in guard.incidents[0].found


@pytest.mark.parametrize(
    "given", [lambda m: m, nn.Module.parameters, lambda m: dict(m.named_parameters())]
)
def test_our_clip_takes_parameters_for_their_gradients(given):
    ours, theirs = make_model(), make_model()
    for model in (ours, theirs):
        model(batch(0)[0]).square().sum().backward()
    _, norm = clip_by_global_norm(given(ours), 0.5)
    assert norm.item() == pytest.approx(nn.utils.clip_grad_norm_(theirs.parameters(), 0.5).item())
    assert_same(list(ours.parameters()), list(theirs.parameters()))
    for one, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(one.grad, other.grad)


def test_our_clip_handles_mixed_dtypes_sparse_tensors_and_none():
    sparse = torch.sparse_coo_tensor([[1, 1]], [1e4, 3e4], (3,), check_invariants=True)
    grads = {"half": torch.tensor([3e4], dtype=torch.float16), "sparse": sparse, "none": None}
    clipped, norm = clip_by_global_norm(grads, 5e-3)
    assert clipped is grads
    assert norm.item() == pytest.approx(5e4, rel=1e-3)
    assert grads["half"].item() == pytest.approx(3e-3, rel=1e-2)
    assert sparse.to_dense().tolist() == pytest.approx([0, 4e-3, 0], rel=1e-3)


def test_a_write_that_leaves_no_version_is_seen():
    guard, model, optimizer = guarded()
    differentiate(model, optimizer, *batch(0))
    model[0].weight.grad.numpy()[0, 0] = INF
    optimizer.step()
    assert guard.skipped


def test_a_nan_loss_with_zero_gradients_is_seen_without_help():
    guard, model, optimizer = guarded()
    F.cross_entropy(model(batch(0)[0]), torch.full((8,), -100)).backward()
    optimizer.step()
    assert [each.name for each in guard.incidents[0].tensors] == ["loss"]


@pytest.mark.parametrize("other_passes", [1, 20])
def test_only_its_own_passes_count_however_many_others_come_between(other_passes):
    guard, model, optimizer = guarded()
    other = make_model()
    for shift in (0.0, NAN):
        optimizer.zero_grad()
        (model(batch(0)[0]).mean() + shift).backward()
        for _ in range(other_passes):
            other(batch(0, NAN)[0]).mean().backward()
        optimizer.step()
        for _ in range(other_passes):
            other(batch(0)[0]).mean().backward()
    assert summary(guard) == [(1, "nonfinite", "skip")]


def test_a_nan_loss_in_a_later_part_is_seen_though_it_adds_only_zeros():
    guard, model, optimizer = guarded()
    differentiate(model, optimizer, *batch(0))
    F.cross_entropy(model(batch(1)[0]), torch.full((8,), -100)).backward()
    optimizer.step()
    assert guard.skipped


def test_an_activation_with_a_mask_is_not_taken_for_a_loss():
    guard, model, optimizer = guarded()
    scores = model(batch(0)[0]) + torch.tensor([0.0, -INF])
    scores.backward(torch.ones(8, 2))
    optimizer.step()
    assert not guard.incidents


@pytest.mark.parametrize("bad_part", [0, 2])
def test_one_bad_part_skips_an_accumulated_update_and_is_the_one_replayed(bad_part):
    guard, model, optimizer = guarded()
    before = state_of(model, optimizer)

    @guard.watch
    def step(index, x, y):
        F.mse_loss(model(x), y).backward()
        if index == 2:
            optimizer.step()
            optimizer.zero_grad()

    for index, each in enumerate(batches(2, bad_part)):
        step(index, *each)
    assert_same(state_of(model, optimizer), before)
    assert summary(guard) == [(0, "nonfinite", "skip")]
    assert guard.incidents[0].diagnosis.rows == [3]


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_batch_that_the_script_drops_itself_does_not_cost_the_next(set_to_none):
    guard, model, optimizer = guarded(model=nn.Linear(4, 2))
    for x, y in batches(1, bad_at=0):
        optimizer.zero_grad(set_to_none)
        loss = F.mse_loss(model(x), y)
        loss.backward()
        if loss.isfinite():
            optimizer.step()
    assert not guard.incidents


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(reentrant):
    guard, model, optimizer = guarded()
    for x, y in batches(2, bad_at=1):
        optimizer.zero_grad()
        F.mse_loss(checkpoint(model, x.requires_grad_(), use_reentrant=reentrant), y).backward()
        optimizer.step()
    assert summary(guard) == [(1, "nonfinite", "skip")]


def test_an_observed_loss_counts_for_its_own_update_only():
    guard, model, optimizer = guarded()
    for shift in (NAN, None):
        loss = model(batch(0)[0]).mean()
        if shift is not None:
            guard.observe(loss + shift)
        gradients = torch.autograd.grad(loss, list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient.contiguous()
        optimizer.step()
    assert summary(guard) == [(0, "nonfinite", "skip")]


def test_a_spike_is_not_clipped_again_after_the_scripts_own_clip():
    guard, model, optimizer = guarded(Policy(spike="clip"), lambda p: torch.optim.SGD(p, lr=1e-4))
    train(model, optimizer, batches(1) * 70)
    x, y = batch(0)
    differentiate(model, optimizer, x, 1e3 * y)
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    assert summary(guard) == [(70, "spike", "clip")]
    assert nanguard.scan([each.grad for each in model.parameters()]).norm == pytest.approx(0.01)


def train_scaled(data, guard=None, *, fused=False, scale=2.0**10, extra=lambda model: 0.0):
    model, scaler = make_model(), torch.amp.GradScaler("cpu", init_scale=scale)
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)

    def step(x, y):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(x), y) + extra(model)
        scaler.scale(loss).backward()
        if not fused:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    if guard is not None:
        guard.protect(optimizer, model, scaler)
        step = guard.watch(step)
    for each in data:
        step(*each)
    return state_of(model, optimizer), scaler.get_scale()


def singular(model):
    return (model[1].bias * 0).sqrt().sum()


@pytest.mark.parametrize("fused", [False, True])
class TestGradScaler:
    def test_ordinary_overflows_are_counted_but_are_no_incidents(self, fused):
        guard, data = Guard(), batches(14)
        ours = train_scaled(data, guard, fused=fused, scale=2.0**26)
        assert_same(ours, train_scaled(data, fused=fused, scale=2.0**26))
        assert ours[1] < 2.0**20
        assert not guard.incidents
        assert guard.state_dict()["optimizers"][0]["step"] == 14

    def test_a_scale_that_overflows_the_loss_itself_is_no_incident(self, fused):
        guard = Guard()
        train_scaled(batches(3), guard, fused=fused, scale=2.0**127, extra=lambda model: 10.0)
        assert not guard.incidents

    def test_a_bad_batch_is_an_incident_and_leaves_even_the_scale_alone(self, fused):
        guard = Guard()
        ours = train_scaled(batches(4, bad_at=2), guard, fused=fused)
        assert_same(ours, train_scaled(batches(4), fused=fused))
        assert summary(guard) == [(2, "nonfinite", "skip")]
        assert guard.incidents[0].diagnosis.rows == [3]

    def test_a_rollback_restores_a_collapsed_scale(self, fused):
        guard, data = Guard(Policy(rollbacks=1)), batches(1) * 19
        _, scale = train_scaled(data, guard, fused=fused, extra=singular)
        assert summary(guard) == [(18, "nonfinite", "rollback")]
        assert scale >= 2.0**9

    def test_a_collapsing_scale_stops_the_run(self, fused):
        with pytest.raises(nanguard.NonFiniteError, match="scale has collapsed") as stop:
            train_scaled(batches(1) * 40, Guard(), fused=fused, extra=singular)
        assert stop.value.incident.diagnosis.op == "sqrt"


def test_the_clip_of_freed_gradients_is_not_taken_for_that_of_new_ones():
    """A new tensor often gets the address, and so the `id`, of one that has just been freed."""
    guard, model, optimizer = guarded()
    for x, y in batches(5):
        others = [torch.full((2,), NAN) for _ in range(200)]
        clip_by_global_norm(others, 1.0)
        del others
        differentiate(model, optimizer, x, y)
        optimizer.step()
    assert not guard.incidents
