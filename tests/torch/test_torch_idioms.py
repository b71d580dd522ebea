"""Idioms of third-party training code, under `nanguard.install`."""

import types
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset
from torch_training import NAN, batch, batches, make_model

import nanguard


@pytest.fixture(autouse=True)
def _no_failure_of_its_own(caplog):
    yield
    assert not [each for each in caplog.get_records("call") if "failed (" in each.getMessage()]


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def linear():
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    return model, optim.SGD(model.parameters(), 0.1)


def rows(bad=13):
    x = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
    x[bad, 1] = NAN
    return x


def test_a_replay_leaves_no_mark_on_hooks_that_refuse_a_second_pass(installed):
    """As Opacus keeps its per-sample gradients."""
    model, optimizer = linear()
    model.weight.forwards, model.weight.has_samples = 0, False

    def count(module, *_):
        vars(module.weight)["forwards"] += 1

    def collect(_):
        if model.weight.has_samples:
            raise ValueError("gradients must not accumulate")
        model.weight.has_samples = True

    model.register_forward_hook(count)
    model.weight.register_hook(collect)
    for x, y in batches(3, bad_at=1):
        update(optimizer, F.mse_loss(model(x), y))
        model.weight.has_samples = False
    assert model.weight.forwards == 4
    assert installed[0].diagnosis.rows == [3]


def test_a_replay_leaves_no_mark_on_the_owner_of_a_hook(installed):
    class Curvature:
        inputs = 0

        def note(self, *_):
            vars(self)["inputs"] = self.inputs + 1

    (model, optimizer), curvature = linear(), Curvature()
    model.register_forward_pre_hook(curvature.note)
    update(optimizer, model(batch(0, NAN)[0]).sum())
    assert (curvature.inputs, installed[0].diagnosis.rows) == (1, [3])


def test_variables_that_cannot_be_read_cost_neither_protection_nor_names(installed):
    class Compiled:
        @property
        def __dict__(self):
            raise AttributeError("__dict__")

    unreadable, model = Compiled(), make_model()  # noqa: F841
    for x, y in batches(3, bad_at=2):
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        for each in model.parameters():
            each.data -= 0.1 * each.grad
    assert nanguard.scan(model).finite
    assert installed[0].diagnosis.detail.startswith("x held NaN")


def test_a_field_of_a_named_tuple_is_named(installed):
    class Transitions(NamedTuple):
        observations: torch.Tensor
        rewards: torch.Tensor

    data = Transitions(*batch(0, NAN))
    model, optimizer = linear()
    update(optimizer, F.mse_loss(model(data.observations), data.rewards))
    assert installed[0].diagnosis.detail.startswith("data.observations held NaN")


@pytest.mark.parametrize("convert", [torch.autograd.Variable, lambda x: torch.tensor(x.numpy())])
def test_a_sample_is_found_through_a_conversion_that_the_log_does_not_see(installed, convert):
    model, optimizer = linear()
    for (x,) in DataLoader(TensorDataset(rows()), 8, shuffle=True):
        update(optimizer, model(convert(x)).sum())
    assert installed[0].diagnosis.samples == [13]


def test_rows_are_not_counted_within_one_image_of_a_list(installed):
    model, optimizer = linear()
    data = list(rows(bad=13).view(4, 6, 4))
    for images in DataLoader(data, 2, collate_fn=list):
        update(optimizer, model(torch.cat(images)).sum())
    found = installed[0].diagnosis
    assert (found.samples, found.rows) == ([2], None)


def test_a_stack_of_loss_terms_is_no_batch(installed):
    """As a PINN has one for its equation and one for its boundary."""
    model, optimizer = linear()
    x, source = torch.rand(8, 4), torch.ones(8, 2)
    source[5] = -1
    u = model(x)
    errors = [u - source.sqrt(), u[:2, :]]
    update(optimizer, torch.stack([each.square().mean() for each in errors]).sum())
    found = installed[0].diagnosis
    assert (found.rows, found.batch_size) == ([5], 8)


def test_a_fault_inside_nested_transforms_is_explained_and_leaves_no_mark(installed):
    """As in MAML."""
    (model, optimizer), calls = linear(), []

    def loss(weights, x):
        return torch.func.functional_call(model, weights, x).square().mean()

    def adapted(x):
        calls.append(None)
        weights = dict(model.named_parameters())
        gradients = torch.func.grad(loss)(weights, x)
        return loss({name: each - 0.1 * gradients[name] for name, each in weights.items()}, x)

    for (tasks,) in DataLoader(TensorDataset(rows(bad=13).view(12, 2, 4)), 4):
        update(optimizer, torch.func.vmap(adapted)(tasks).mean())
    found = installed[0].diagnosis
    assert (found.cause, found.samples, len(calls)) == ("bad-input", [6], 3)
    assert "functional_call" in found.source


LIBRARY = """
import collections, torch

class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)

def learn(model, optimizer, buffer):
    sample = collections.UserDict(observations=buffer.pop())
    model(sample["observations"]).sum().backward()
    optimizer.step()
"""


@pytest.mark.skipif(torch.__version__ < "2.4", reason="`as_subclass` fails under a dispatch mode")
def test_a_library_that_draws_its_own_batch_has_its_variable_and_its_line_named(
    installed, tmp_path
):
    library = {}
    exec(compile(LIBRARY, str(tmp_path / "site-packages" / "agent.py"), "exec"), library)
    buffer = iter([rows().as_subclass(library["Tagged"])])
    library["learn"](*linear(), types.SimpleNamespace(pop=buffer.__next__))
    found = installed[0].diagnosis
    assert found.detail.startswith("sample['observations'] held NaN")
    assert found.origin.endswith("agent.py:11")


def test_a_nan_is_followed_across_an_unrecorded_call_as_a_guess(installed):
    """PyTorch 2.3 shows no mode an index such as `output[mask]`."""
    model, optimizer = linear()
    for (x,) in DataLoader(TensorDataset(rows()), 8):
        output = model(x)
        with torch._C.DisableTorchFunction():
            output = output[torch.arange(8) > 1]
        update(optimizer, output.sum())
    found = installed[0].diagnosis
    assert (found.cause, found.samples) == ("bad-input", [13]) and "a guess" in found.detail
