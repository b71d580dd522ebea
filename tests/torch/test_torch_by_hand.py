"""Weights that no optimizer trains are protected where their gradients are made."""

import copy
import weakref

import numpy as np
import pytest
import scipy.optimize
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
def test_compiled_transforms_and_mode_switches_keep_one_graph(installed, replay, monkeypatch):
    # The compiler switches this off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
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


def loss_of(weights, x, y):
    return F.mse_loss((x @ weights[0]).tanh() @ weights[1], y)


def through_backward(weights, x, y):
    weights = [each.detach().requires_grad_() for each in weights]
    loss_of(weights, x, y).backward()
    return [each.grad for each in weights]


def through_autograd(weights, x, y):
    weights = [each.detach().requires_grad_() for each in weights]
    return torch.autograd.grad(loss_of(weights, x, y), weights)


def through_func(weights, x, y):
    return torch.func.grad(loss_of)(weights, x, y)


def renewing(gradients_of, data, rule=torch.positive):
    torch.manual_seed(0)
    weights = [torch.randn(4, 8), torch.randn(8, 2)]
    for x, y in data:
        gradients = gradients_of(weights, x, y)
        weights = [w - 0.1 * rule(g) for w, g in zip(weights, gradients, strict=True)]
    return weights


each_way = pytest.mark.parametrize("way", [through_backward, through_autograd, through_func])


@each_way
@pytest.mark.parametrize("rule", [torch.positive, torch.sign])
def test_weights_that_are_new_tensors_at_each_step(way, rule, request):
    plain = renewing(way, batches(20), rule)
    incidents = request.getfixturevalue("installed")
    assert_same(renewing(way, batches(20, bad_at=18), rule), plain)
    (incident,) = incidents
    assert (incident.step, incident.diagnosis.rows) == (18, [3])
    assert incident.diagnosis.detail.startswith("x held NaN")


@each_way
def test_a_bad_first_batch_of_such_weights_is_undone(installed, messages, way):
    assert nanguard.scan(renewing(way, batches(4, bad_at=0))).finite
    assert "They are restored" in messages()[0]


def test_a_weight_that_is_made_from_its_own_gradient_is_explained(installed):
    data, weight = batches(3, bad_at=3), torch.ones(4, 2, requires_grad=True)
    for x, y in data:
        F.mse_loss(x @ weight, y).backward()
        weight = (weight - 0.1 * weight.grad).detach().requires_grad_()
    assert weight.isfinite().all() and installed[0].diagnosis.rows == [3]


def test_func_grad_of_weights_that_are_updated_in_place(installed):
    model = nn.Linear(4, 2)
    weights = dict(model.named_parameters())

    def loss(x, y, weights):
        return F.mse_loss(output := torch.func.functional_call(model, weights, x), y), output

    for x, y in batches(4, bad_at=3):
        (gradients,), _ = torch.func.grad_and_value(loss, (2,), has_aux=True)(x, y, weights)
        for name, each in weights.items():
            each.data -= 0.1 * gradients[name]
    assert nanguard.scan(model).finite and installed[0].diagnosis.rows == [3]


def test_a_model_that_is_called_with_other_weights_keeps_its_own(installed):
    model = nn.Linear(4, 2)
    own, weights = list(model.parameters()), dict(model.state_dict())

    def loss(weights, x, y):
        return F.mse_loss(torch.func.functional_call(model, weights, x), y)

    for x, y in batches(3, bad_at=3):
        gradients = torch.func.grad(loss)(weights, x, y)
        weights = {name: each - 0.1 * gradients[name] for name, each in weights.items()}
    assert nanguard.scan(weights).finite and installed[0].diagnosis.rows == [3]
    assert list(map(id, model.parameters())) == list(map(id, own))


def test_a_grid_a_sampler_and_a_solver_keep_their_nan(installed, messages):
    def slope(values):
        x = torch.as_tensor(values).clone().requires_grad_()
        (value := (x.sqrt() * torch.arange(1, len(x) + 1)).sum()).backward()
        return value.item(), x.grad.numpy()

    for size in (1, 2):
        assert all(
            np.isnan(slope([at] * size)[1]).all() == (at < 0) for at in (3.0, 2.0, 1.0, -1.0)
        )
    torch.manual_seed(0)
    position, momentum = torch.full((64,), 4.0), torch.randn(64)
    for _ in range(5):
        momentum -= 0.01 * torch.from_numpy(slope(position)[1])
        position = position + momentum
    assert momentum.isnan().any()
    scipy.optimize.minimize(slope, np.full(3, 1.5), jac=True, method="L-BFGS-B")
    assert not installed and not messages()


def in_float16(data, scale=1.0, backs_off=False):
    torch.manual_seed(0)
    model = nn.Linear(4, 2).half()
    for x, y in data:
        model.zero_grad()
        (F.mse_loss(model(x.half()).float(), y) * scale).backward()
        if backs_off and not all(each.grad.isfinite().all() for each in model.parameters()):
            scale /= 4
            continue
        for each in model.parameters():
            each.data -= (0.1 * each.grad.float() / scale).half()
    return list(model.parameters())


needs_half = pytest.mark.skipif(torch.__version__ < "2.2", reason="no float16 products on a CPU")


@needs_half
def test_float16_weights_are_protected(request):
    plain = in_float16(batches(4))
    incidents = request.getfixturevalue("installed")
    assert_same(in_float16(batches(4, bad_at=3)), plain)
    assert [each.diagnosis.rows for each in incidents] == [[3]]


@needs_half
def test_a_loss_scale_of_the_scripts_own_still_sees_its_overflows(request, messages):
    data = batches(12)
    data[8][0].mul_(100)
    plain = in_float16(data, 2.0**20, backs_off=True)
    incidents = request.getfixturevalue("installed")
    assert_same(in_float16(data, 2.0**20, backs_off=True), plain)
    assert not [each for each in incidents if each.kind != "spike"]


@needs_half
def test_a_float16_overflow_that_the_script_ignores_is_undone(installed, messages):
    data = batches(8)
    data[3][0].mul_(5000)
    data[7][0].mul_(5000)
    assert nanguard.scan(in_float16(data)).finite
    assert "made float16 weights non-finite" in messages()[0]


def through_vmap(weight, x):
    return torch.func.vmap(torch.func.grad(lambda w, row: (w * row).square().sum()), (None, 0))(
        weight, x
    ).mean(0)


def of_one_number(weight, x):
    return torch.func.grad(lambda w: (w * x).square().mean())(weight)


@pytest.mark.parametrize("way", [through_vmap, of_one_number])
def test_weights_that_die_unprotected_are_named_once(installed, messages, way):
    weight = torch.ones(())
    for x, _ in batches(14, bad_at=1):
        weight = weight - 0.01 * way(weight, x)
    (message,) = messages()
    assert "has not protected them" in message
