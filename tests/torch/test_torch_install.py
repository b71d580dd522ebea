"""`nanguard.install` and `uninstall` in a running process, and what the adapter relies on."""

import ast
import gc
from pathlib import Path

import pytest
import torch
from torch import optim
from torch_training import NAN, assert_same, batch, batches, guarded, make_model, state_of, train

import nanguard
from nanguard.backends.torch import Guard, _internals, _protect
from nanguard.backends.torch._thread import inside_backward


def modes():
    return torch._C._len_torch_dispatch_stack()


@pytest.mark.parametrize("scheduled", [False, True])
def test_an_optimizer_made_before_install_is_guarded_each_time(scheduled):
    model = make_model()
    optimizer = optim.Adam(model.parameters())
    if scheduled:
        optim.lr_scheduler.StepLR(optimizer, 1)
    train(model, optimizer, batches(1))
    step, before, seen = vars(optimizer).get("step"), state_of(model, optimizer), []
    for _ in range(2):
        nanguard.install(on_incident=seen.append)
        try:
            train(model, optimizer, [batch(1, NAN)])
        finally:
            nanguard.uninstall()
        assert_same(state_of(model, optimizer), before)
        assert vars(optimizer).get("step") is step
    assert len(seen) == 2
    train(model, optimizer, [batch(1, NAN)])
    assert not nanguard.scan(model[0]).finite


def test_uninstall_removes_the_forward_hooks(installed):
    model = make_model()
    optimizer = optim.Adam(model.parameters())
    train(model, optimizer, batches(2, bad_at=1))
    nanguard.uninstall()
    assert not torch.nn.modules.module._global_forward_pre_hooks


def test_a_scalers_own_step_is_patched_only_while_a_guard_needs_it():
    class Scaler(torch.amp.GradScaler):
        def step(self, optimizer):
            return super().step(optimizer)

    own, model = Scaler.step, make_model()
    optimizer = Guard().protect(optim.SGD(model.parameters()), model, Scaler("cpu"))
    assert Scaler.step is not own and "scale" not in vars(Scaler)
    del optimizer
    nanguard.uninstall()
    assert Scaler.step is own


def test_tracing_ends_with_training():
    train(*guarded()[1:], batches(2, bad_at=1))
    gc.collect()
    assert modes() == 0


def test_protection_reaches_explaining_through_one_module():
    trees = [ast.parse(each.read_text()) for each in Path(_protect.__file__).parent.glob("*.py")]
    imports = [node for tree in trees for node in ast.walk(tree) if type(node) is ast.ImportFrom]
    names = {f"{node.module}.{each.name}" for node in imports for each in node.names}
    assert {each for each in names if "_explain" in each} == {
        "nanguard.backends.torch._explain.interface"
    }


def test_a_backward_pass_is_told_from_the_code_around_it():
    weight, seen = torch.ones(1, requires_grad=True), []
    weight.register_hook(lambda _: seen.append(inside_backward()))
    weight.sum().backward()
    assert (seen, inside_backward()) == ([True], False)


def test_a_stamp_changes_when_a_gradient_is_added_to():
    weight = torch.ones(1, requires_grad=True)
    weight.sum().backward()
    stamp = _internals.stamp([weight.grad])
    assert _internals.stamp([weight.grad]) == stamp
    weight.sum().backward()
    assert _internals.stamp([weight.grad]) != stamp
