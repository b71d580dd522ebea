import copy
import functools
import gc
import inspect
import io
import pickle
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch_training import (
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
from nanguard.backends.torch import Guard, Policy

SPECIAL = {"Optimizer", "LBFGS", "SparseAdam", "Muon"}
OPTIMIZERS = {
    name: kind
    for name, kind in inspect.getmembers(optim, inspect.isclass)
    if issubclass(kind, optim.Optimizer) and name not in SPECIAL
}
OPTIMIZERS |= {
    "SGD": functools.partial(optim.SGD, momentum=0.9, weight_decay=0.1),
    "Muon": lambda parameters: optim.Muon([each for each in parameters if each.ndim == 2]),
    "foreach Adam": functools.partial(optim.Adam, foreach=True),
    "fused SGD": functools.partial(optim.SGD, momentum=0.9, fused=True),
    "fused AdamW": functools.partial(optim.AdamW, fused=True),
    "fused Adagrad": functools.partial(optim.Adagrad, fused=True),
    "tensor lr": functools.partial(optim.Adam, lr=torch.tensor(0.01)),
}


def train_with_closures(model, optimizer, data):
    return [
        optimizer.step(functools.partial(differentiate, model, optimizer, *each)) for each in data
    ]


@pytest.mark.parametrize("bad_at", [0, 2])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_bad_batch_leaves_no_mark(name, bad_at):
    plain = make_model()
    plain_optimizer = OPTIMIZERS[name](plain.parameters())
    train(plain, plain_optimizer, batches(3))
    guard, model, optimizer = guarded(make_optimizer=OPTIMIZERS[name])
    train(model, optimizer, batches(3, bad_at))
    assert_same(state_of(model, optimizer), state_of(plain, plain_optimizer))
    assert summary(guard) == [(bad_at, "nonfinite", "skip")]


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_skips_a_bad_batch_and_explains_it(search):
    make = functools.partial(optim.LBFGS, lr=0.1, max_iter=3, line_search_fn=search)
    plain = make_model()
    plain_optimizer = make(plain.parameters())
    train_with_closures(plain, plain_optimizer, batches(3))
    guard, model, optimizer = guarded(make_optimizer=make)
    losses = train_with_closures(model, optimizer, batches(3, bad_at=1))
    assert_same(state_of(model, optimizer), state_of(plain, plain_optimizer))
    assert losses[1].isnan()
    assert summary(guard) == [(1, "nonfinite", "skip")]
    assert guard.incidents[0].diagnosis.cause == "bad-input"


def test_lbfgs_is_undone_when_it_steps_out_of_the_domain():
    weight, guard = nn.Parameter(torch.tensor([0.5])), Guard()
    optimizer = guard.protect(optim.LBFGS([weight], lr=5.0))

    def closure():
        optimizer.zero_grad()
        loss = (weight.sqrt() + weight).sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert weight.item() == 0.5
    assert not optimizer.state
    assert (guard.incidents[0].diagnosis.cause, guard.incidents[0].diagnosis.op) == (
        "domain",
        "sqrt",
    )


def test_an_optimizer_that_moves_the_weights_before_its_closure_is_undone():
    class Perturbing(optim.SGD):
        def step(self, closure):
            weights = self.param_groups[0]["params"]
            with torch.no_grad():
                torch._foreach_add_(weights, 0.25)
                with torch.enable_grad():
                    closure()
                torch._foreach_sub_(weights, 0.25)
            super().step()

    guard, model, optimizer = guarded(make_optimizer=Perturbing)
    train_with_closures(model, optimizer, batches(1))
    before = state_of(model, optimizer)
    train_with_closures(model, optimizer, [batch(1, NAN)])
    assert_same(state_of(model, optimizer), before)
    assert summary(guard) == [(1, "nonfinite", "skip")]


@pytest.mark.parametrize("action", ["skip", "sanitize"])
def test_sparse_gradients_that_overflow_only_in_their_sum(action):
    guard, model, optimizer = guarded(
        Policy(action), optim.SparseAdam, nn.Embedding(5, 2, sparse=True)
    )
    for factor in (1.0, 3e38, 1.0):
        optimizer.zero_grad()
        (model(torch.tensor([1, 1, 2])) * 1e-3).sum().backward()
        model.weight.grad._values().fill_(factor)
        optimizer.step()
    assert model.weight.grad.is_sparse
    assert summary(guard) == [(1, "nonfinite", action)]
    assert nanguard.scan([model, optimizer]).finite


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_schedulers_work_and_do_not_warn_after_a_skipped_first_step(scheduler_first):
    guard, model = Guard(), make_model()
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    if not scheduler_first:
        guard.protect(optimizer, model)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    guard.protect(optimizer, model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for each in batches(2, bad_at=0):
            train(model, optimizer, [each])
            scheduler.step()
    assert scheduler.get_last_lr() == [0.125]
    assert summary(guard) == [(0, "nonfinite", "skip")]


@pytest.mark.parametrize(("dtype", "eps"), [(torch.float16, 1e-8), (torch.float32, 0.0)])
def test_an_update_that_divides_zero_by_zero_is_undone(dtype, eps):
    make = functools.partial(optim.Adam, eps=eps)
    guard, model, optimizer = guarded(None, make, nn.Embedding(5, 2).to(dtype))
    before = state_of(model, optimizer)
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert_same(state_of(model, optimizer), before)
    assert guard.incidents[0].diagnosis.cause == "optimizer"


@pytest.mark.parametrize(
    "setting", [{"lr": torch.tensor(NAN)}, {"weight_decay": NAN}, {"momentum": NAN}, {"lr": 1e38}]
)
def test_a_ruinous_setting_is_caught(setting):
    guard, model, optimizer = guarded(make_optimizer=OPTIMIZERS["SGD"])
    train(model, optimizer, batches(1))
    before = state_of(model, optimizer)
    optimizer.param_groups[0].update(setting)
    x, y = batch(1)
    train(model, optimizer, [(x, 1e3 * y)])
    assert_same(state_of(model, optimizer), before)
    assert guard.incidents[0].diagnosis.cause == "optimizer"


def test_float64_has_a_higher_limit():
    guard, model, optimizer = guarded(model=nn.Linear(2, 1).double())
    for size in (1e30, 1e160):
        optimizer.zero_grad()
        (model.weight.sum() * size).backward()
        optimizer.step()
    assert summary(guard) == [(1, "overflow", "skip")]


def test_poisoned_optimizer_state_stops_the_run_before_it_reaches_the_weights():
    model = make_model()
    optimizer = optim.Adam(model.parameters())
    train(model, optimizer, batches(1))
    optimizer.state[model[0].bias]["exp_avg"][0] = NAN
    Guard().protect(optimizer, model)
    with pytest.raises(nanguard.NonFiniteError, match=r"0\.bias\.exp_avg"):
        train(model, optimizer, batches(1))
    assert nanguard.scan(model).finite


def test_a_group_added_later_is_guarded():
    guard, model = Guard(), make_model()
    optimizer = guard.protect(optim.SGD(model[0].parameters()), model)
    optimizer.add_param_group({"params": model[4].parameters()})
    differentiate(model, optimizer, *batch(0))
    model[4].bias.grad[0] = NAN
    optimizer.step()
    assert [each.name for each in guard.incidents[0].tensors] == ["4.bias"]


def test_two_optimizers_on_one_loss_both_skip():
    guard, model = Guard(), make_model()
    optimizers = [
        guard.protect(optim.Adam(part.parameters()), model) for part in (model[:2], model[2:])
    ]
    before = copy.deepcopy(model.state_dict())
    x, y = batch(0)
    (F.mse_loss(model(x), y) + NAN).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert_same(model.state_dict(), before)
    assert len(guard.incidents) == 2


def test_a_second_guard_takes_over():
    first, model, optimizer = guarded()
    second = Guard()
    second.protect(optimizer, model)
    train(model, optimizer, batches(1, bad_at=0))
    assert (len(first.incidents), len(second.incidents)) == (0, 1)


def test_accelerates_wrapper_is_guarded_with_its_scaler():
    from accelerate import Accelerator
    from accelerate.optimizer import AcceleratedOptimizer

    Accelerator(cpu=True)
    guard, model, scaler = Guard(), make_model(), torch.amp.GradScaler("cpu")
    wrapper = AcceleratedOptimizer(optim.Adam(model.parameters()), scaler=scaler)
    assert guard.protect(wrapper, model) is wrapper
    for shift in (0.0, NAN, 0.0, NAN):
        wrapper.zero_grad()
        scaler.scale(model(batch(0)[0]).mean() + shift).backward()
        wrapper.step()
    assert [each.step for each in guard.incidents] == [1, 3]
    assert wrapper.state[model[0].weight]["step"] == 2


def test_pickles_and_copies_hold_nothing_of_the_guard():
    _, model, optimizer = guarded()
    train(model, optimizer, batches(1))
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.save([model, optimizer], file)
        assert b"nanguard" not in file.getvalue() + pickle.dumps([model, optimizer])
    twin, twin_optimizer = copy.deepcopy([model, optimizer])
    before = state_of(model, optimizer)
    train(twin, twin_optimizer, batches(1))
    assert_same(state_of(model, optimizer), before)


def test_the_guard_does_not_keep_an_optimizer_or_its_model_alive():
    guard, model, optimizer = guarded(Policy(rollbacks=1))
    train(model, optimizer, batches(2))
    references = [weakref.ref(model), weakref.ref(optimizer)]
    del model, optimizer
    gc.collect()
    assert [each() for each in references] == [None, None]
    assert not guard.incidents


def test_a_step_without_gradients_is_healthy():
    guard, _, optimizer = guarded()
    optimizer.step()
    assert not guard.skipped


def test_a_line_search_that_meets_nan_leaves_sound_weights():
    weight, guard = nn.Parameter(torch.tensor([0.5, 2.0])), Guard()
    optimizer = guard.protect(optim.LBFGS([weight], lr=50.0, line_search_fn="strong_wolfe"))

    def closure():
        optimizer.zero_grad()
        loss = (weight * weight.log()).sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert weight.tolist() == [0.5, 2.0]
    assert guard.incidents[0].diagnosis.op == "log"


def test_an_optimizer_that_ignores_its_closure_is_guarded():
    class Deaf(optim.SGD):
        def step(self, closure=None):
            super().step()

    guard, model, optimizer = guarded(make_optimizer=Deaf)
    for each in batches(1, bad_at=1):
        differentiate(model, optimizer, *each)
        optimizer.step(print)
    assert summary(guard) == [(1, "nonfinite", "skip")]
    assert nanguard.scan(model).finite


def test_step_keeps_its_signature():
    assert list(inspect.signature(guarded()[2].step).parameters) == ["closure"]


def test_wrong_types_are_named():
    model = make_model()
    optimizer = optim.SGD(model.parameters())
    with pytest.raises(TypeError, match="Optimizer, not Sequential"):
        Guard().protect(model, optimizer)
    with pytest.raises(TypeError, match="Module, not generator"):
        Guard().protect(optimizer, model.parameters())
    with pytest.raises(TypeError, match="GradScaler, not float"):
        Guard().protect(optimizer, model, 2.0)


def test_a_scheduler_neither_undoes_nor_compounds_a_rollbacks_factor():
    make = functools.partial(optim.SGD, lr=0.5)
    guard, model, optimizer = guarded(Policy(patience=1, rollbacks=1), make)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    start = state_of(model, optimizer)
    for each in batches(2, bad_at=2):
        train(model, optimizer, [each])
        scheduler.step()
    assert summary(guard) == [(2, "nonfinite", "rollback")]
    assert_same(state_of(model, optimizer), start)
    for rate in (0.5**4, 0.5**5):
        bias = model[4].bias.detach().clone()
        train(model, optimizer, batches(1))
        torch.testing.assert_close(model[4].bias, bias - 0.5 * rate * model[4].bias.grad)
        scheduler.step()
