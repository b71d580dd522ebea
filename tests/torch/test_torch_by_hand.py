"""Weights that no optimizer trains are protected where their gradients are made."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch_training import NAN, assert_same, batch, batches, make_model, train

import nanguard


def through_data(model, loss):
    model.zero_grad(set_to_none=False)
    loss.backward()
    for each in model.parameters():
        each.data -= 0.1 * each.grad


def with_grad(model, loss):
    weights = list(model.parameters())
    for each, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        each.data -= 0.1 * gradient


def run(update, data):
    model = make_model()
    for x, y in data:
        update(model, F.mse_loss(model(x), y))
    return model


@pytest.mark.parametrize("update", [through_data, with_grad])
def test_a_bad_batch_leaves_no_mark_and_a_healthy_run_keeps_its_bits(update, request):
    plain = run(update, batches(5))
    incidents = request.getfixturevalue("installed")
    assert_same(run(update, batches(5)).state_dict(), plain.state_dict())
    assert not incidents
    model = run(update, batches(5, bad_at=3))
    assert_same(list(model.parameters()), list(plain.parameters()))
    assert_same(model[1].running_var, plain[1].running_var)
    assert [(each.step, each.diagnosis.rows) for each in incidents] == [(3, [3])]


def test_the_message_says_what_was_not_held_back(installed, messages):
    run(through_data, batches(3, bad_at=2))
    (message,) = messages()
    assert "momentum" in message and "untouched" not in message


def test_a_bad_first_batch_is_undone_once_the_weights_turn_out_to_be_trained(installed):
    assert nanguard.scan(run(through_data, batches(4, bad_at=0))).finite


def test_the_finite_part_of_a_gradient_still_trains(installed):
    weight = torch.tensor([0.0, 1.0], requires_grad=True)
    for _ in range(8):
        (weight * weight).sqrt().sum().backward()
        weight.data -= 0.1 * weight.grad.nan_to_num()
        weight.grad = None
    assert weight.tolist() == pytest.approx([0.0, 0.2])


def test_the_weights_are_not_kept_alive(installed):
    reference = weakref.ref(run(through_data, batches(4))[0].weight)
    assert reference() is None


@pytest.mark.parametrize("trained_before", [False, True])
def test_gradients_that_train_nothing_are_left_alone(installed, messages, trained_before):
    model = make_model()
    if trained_before:
        train(model, optim.SGD(model.parameters(), 0.1), batches(2))
    model.eval()
    for x, _ in batches(4, bad_at=3):
        model.zero_grad()
        model(x.requires_grad_()).sum().backward()
        (again,) = torch.autograd.grad(model(x).sum(), x)
        bad = bool(x.isnan().any())
        assert [bool(g.isnan().any()) for g in (x.grad, again, model[0].weight.grad)] == [bad] * 3
    assert not installed and not [each for each in messages() if "zeroed" in each]


def test_a_weight_beside_an_optimizer_is_protected(installed):
    model, scale = make_model(), torch.ones(1, requires_grad=True)
    optimizer = optim.Adam(model.parameters())
    for x, y in batches(5, bad_at=4):
        optimizer.zero_grad()
        F.mse_loss(model(x) * scale, y).backward()
        optimizer.step()
        scale.data -= 0.1 * scale.grad
        scale.grad = None
    assert scale.isfinite().all()


def test_master_weights_keep_their_whole_skip(installed):
    model = nn.Linear(4, 2).bfloat16()
    masters = [each.detach().float() for each in model.parameters()]
    optimizer = optim.Adam(masters, 0.1)
    for x, y in batches(4, bad_at=4):
        before = copy.deepcopy(masters)
        model.zero_grad()
        F.mse_loss(model(x.bfloat16()).float(), y).backward()
        for master, each in zip(masters, model.parameters(), strict=True):
            master.grad = each.grad.float()
        optimizer.step()
        for master, each in zip(masters, model.parameters(), strict=True):
            each.data.copy_(master)
    assert_same(masters, before)
    assert len(installed) == 1


def test_an_optimizer_takes_over_from_updates_by_hand(installed):
    model = run(through_data, batches(3))
    optimizer = optim.Adam(model.parameters())
    train(model, optimizer, [batch(0, NAN)])
    assert len(installed) == 1 and not optimizer.state


def test_an_optimizer_of_another_library_is_protected_from_its_first_batch(installed):
    class Momentum:
        def __init__(self, weights):
            self.velocities = {each: torch.zeros_like(each) for each in weights}

        def zero_grad(self):
            for each in self.velocities:
                each.grad = None

        def step(self):
            for each, velocity in self.velocities.items():
                each.data -= 0.1 * velocity.lerp_(each.grad, 0.1)

    model = make_model()
    train(model, Momentum(model.parameters()), batches(3, bad_at=0))
    assert nanguard.scan(model).finite and len(installed) == 1


def test_an_optimizer_made_after_a_bad_first_pass(installed):
    model = make_model()
    F.mse_loss(model(batch(0, NAN)[0]), batch(0)[1]).backward()
    optim.Adam(model.parameters()).step()
    assert nanguard.scan(model).finite


def test_an_input_that_is_refilled_for_each_map_is_left_alone(installed):
    model, x = make_model().eval(), torch.zeros(8, 4, requires_grad=True)
    for values, _ in batches(6, bad_at=6):
        x.data.copy_(values)
        x.grad = None
        model(x).sum().backward()
    assert x.grad.isnan().any() and not installed


def test_an_optimizer_that_only_clears_the_gradients(installed):
    model = make_model()
    optimizer = optim.SGD(model.parameters(), 0.1)
    for x, y in batches(5, bad_at=5):
        optimizer.zero_grad()
        F.mse_loss(model(x), y).backward()
        for each in model.parameters():
            each.data -= 0.1 * each.grad
    assert nanguard.scan(model).finite and len(installed) == 1
    train(model, optimizer, batches(1, bad_at=1))
    assert len(installed) == 2


@pytest.mark.skipif(torch.__version__ < "2.6", reason="its compiler cannot switch modes")
@pytest.mark.parametrize("replay", [False, True])
def test_compiled_transforms_and_mode_switches_keep_one_graph(installed, replay):
    nanguard.install(nanguard.Policy(replay=replay))
    torch.compiler.reset()
    model = make_model()
    train(model, optim.SGD(model.parameters(), 0.1), batches(2))

    @torch.compile(backend="eager", fullgraph=True)
    def slope(x):
        model.eval()
        return torch.func.grad(lambda each: each.sin().sum())(nn.Identity()(model(x)))

    x = batch(0)[0]
    assert_same(slope(x), model(x).cos())
