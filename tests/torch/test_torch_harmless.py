"""Features of PyTorch that must work under `nanguard.install` as they do without it."""

import collections
import pickle
import random
import traceback
import types

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch._subclasses import FakeTensorMode
from torch.utils.data import DataLoader
from torch_training import NAN

from nanguard import NonFiniteError
from nanguard.patching import patches
from nanguard.patching.tracebacks import hide_own_frames


@pytest.fixture(autouse=True)
def _no_failure_of_its_own(caplog):
    yield
    assert not [each for each in caplog.get_records("call") if "failed (" in each.getMessage()]


def train(model, loss_of=None, bad=1):
    optimizer = optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        x = torch.full((3, 4), NAN if step == bad else 0.5)
        optimizer.zero_grad()
        (loss_of(x) if loss_of else model(x).sum()).backward()
        optimizer.step()


class Quantized(torch.Tensor):
    """Like torchao's tensors, it has codes and scales, and takes few operations."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scales):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype)
        made.codes, made.scales = codes, scales
        return made

    def __tensor_flatten__(self):
        return ["codes", "scales"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return Quantized(**parts)

    @classmethod
    def __torch_dispatch__(cls, function, kinds, args, kwargs=None):
        if function is not torch.ops.aten.detach.default:
            raise NotImplementedError(function)
        return cls(args[0].codes, args[0].scales)


def quantized(scale=1.0):
    return Quantized(torch.ones(4, dtype=torch.int8), torch.tensor([scale]))


def test_quantized_weights_and_odd_buffers_stop_no_run(installed):
    model = nn.Linear(4, 2)
    model.base = nn.Parameter(quantized(), requires_grad=False)
    model.register_buffer("table", quantized())
    model.register_buffer("ragged", torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]))
    model.register_buffer("unset", torch.tensor(NAN))
    train(model)
    assert model.weight.isfinite().all()


def test_a_quantized_tensor_is_judged_by_its_scales():
    from nanguard.backends.torch._arrays import scan_tensors

    assert scan_tensors(["w"], [quantized()]).finite
    assert not scan_tensors(["w"], [quantized(NAN)]).finite


@pytest.mark.parametrize("mode", [lambda: torch.device("meta"), FakeTensorMode])
def test_a_dry_run_passes(installed, mode):
    with mode():
        model = nn.Sequential(nn.Linear(4, 2), nn.BatchNorm1d(2))
        train(model)
    assert model[0].weight.grad.shape == (2, 4)


@pytest.mark.skipif(not hasattr(torch.utils, "swap_tensors"), reason="new in PyTorch 2.2")
def test_weights_and_gradients_may_be_swapped(installed):
    model = nn.Linear(4, 2)
    train(model, bad=None)
    gradient, model.weight.grad = model.weight.grad, None
    for tensor in (gradient, model.weight):
        torch.utils.swap_tensors(tensor, torch.zeros(2, 4))
        assert not tensor.any()


def test_a_lazy_layer_that_never_runs_and_a_vectorized_jacobian_cause_no_message(installed):
    model = nn.ModuleList([nn.Linear(4, 2), nn.LazyLinear(2)])
    train(model, lambda x: model[0](x).sum(), bad=None)
    assert "1.weight" in model.state_dict()
    found = torch.autograd.functional.jacobian(model[0], torch.ones(4), vectorize=True)
    assert torch.equal(found, model[0].weight)


def test_a_patch_survives_the_pickling_of_its_class(installed):
    """cloudpickle takes a script's optimizer class by value, with all that its `step` refers to."""
    application = next(iter(patches._applications.values()))
    assert pickle.loads(pickle.dumps(application)) is application
    load, (process, address) = application.__reduce__()
    assert not load(process + 1, address).active


def test_a_replay_leaves_no_mark_on_classes_tables_and_generators(installed):
    seen, generator, tally = collections.defaultdict(list), torch.Generator(), np.zeros(1)
    draws, gradients = types.SimpleNamespace(numpy=np.random.default_rng(0)), []

    class Counted(torch.autograd.Function):
        passes = 0

        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            Counted.passes += 1
            return gradient

    class Expert(nn.Linear):
        calls, losses = 0, collections.deque()

        def forward(self, x):
            Expert.calls += 1
            tally[0] += 1
            self.add_module(f"extra{len(list(self.children()))}", nn.Identity())
            seen["draws"].append((draws.numpy.random(), torch.rand(1, generator=generator).item()))
            self.losses.append((y := super().forward(x)).square().sum())
            return y

    model = Expert(4, 2)
    model.weight.register_hook(lambda gradient: gradients.append(None))
    train(model, lambda x: Counted.apply(model(x)).sum() + Expert.losses.popleft())
    counts = Expert.calls, Counted.passes, tally[0], len(gradients), len(list(model.children()))
    assert counts == (3,) * 5 and not Expert.losses
    again, numpy = torch.Generator(), np.random.default_rng(0)
    assert seen["draws"] == [(numpy.random(), torch.rand(1, generator=again).item()) for _ in "abc"]


def test_fetching_a_sample_again_leaves_no_mark_on_the_data_set(installed):
    class Samples:
        def __init__(self):
            self.x, self.uses = torch.ones(6, 4), torch.zeros(6)
            self.x[3] = NAN
            self.transforms = [types.SimpleNamespace(random=random.Random(0))]

        def __len__(self):
            return 6

        def __getitem__(self, index):
            self.uses[index] += 1
            return self.x[index] + sum(each.random.random() for each in self.transforms)

    model, samples = nn.Linear(4, 2), Samples()
    batches = iter(DataLoader(samples, 2))
    train(model, lambda _: model(next(batches)).sum())
    assert samples.uses.tolist() == [1] * 6
    expected = random.Random(0)
    assert samples.transforms[0].random.random() == [expected.random() for _ in range(7)][-1]


def test_nan_that_reaches_nothing_stops_no_run_until_it_is_trained(installed):
    model = nn.Linear(4, 2)
    codes = torch.full((8,), 255, dtype=torch.uint8).view(torch.bfloat16)
    model.codes = nn.Parameter(codes, requires_grad=False)
    model.unused = nn.Parameter(torch.tensor(NAN))
    start, scales = model.weight.clone(), iter([1, 1, model.unused])
    train(model)
    assert model.weight.isfinite().all() and not torch.equal(model.weight, start)
    with pytest.raises(NonFiniteError, match="unused"):
        train(model, lambda x: model(x).sum() * next(scales), bad=None)


def test_tensors_that_cannot_be_read_are_left_alone(installed):
    class Sealed(torch.Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl

        @classmethod
        def __torch_dispatch__(cls, function, *_):
            if function is not torch.ops.aten.detach.default:
                raise NotImplementedError(function)
            return torch.Tensor._make_wrapper_subclass(cls, (2,))

    model = nn.Linear(4, 2)
    odd = [torch.Tensor._make_wrapper_subclass(Sealed, (2,))]
    if hasattr(torch, "float4_e2m1fn_x2"):
        odd.append(torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
    for number, tensor in enumerate(odd):
        model.register_buffer(f"buffer{number}", tensor)
        model.register_parameter(f"weight{number}", nn.Parameter(tensor, requires_grad=False))
    train(model)
    assert model.weight.isfinite().all()


def test_the_default_device_can_be_set_back(installed):
    torch.set_default_device("cpu")
    try:
        train(nn.Linear(4, 2))
    finally:
        torch.set_default_device(None)
    assert not [
        it for it in torch.overrides._get_current_function_mode_stack() if "device" in vars(it)
    ]


def test_the_printed_traceback_shows_no_detour_through_the_recorder(installed):
    with pytest.raises(RuntimeError) as caught:
        nn.Linear(4, 2)(torch.ones(4)).backward()
    hide_own_frames(caught.value)
    names = [each.name for each in traceback.extract_tb(caught.value.__traceback__)]
    assert names[1:] == ["backward", "backward", "_make_grads"]


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_buffer_that_cannot_be_compared_does_not_hinder_a_skip(installed):
    model = nn.Linear(2, 2)
    model.register_buffer("rotation", torch.ones(2, dtype=torch.complex32))
    optimizer = optim.SGD(model.parameters(), 0.1)
    model(torch.full((2, 2), NAN)).sum().backward()
    optimizer.step()
    assert [each.action for each in installed] == ["skip"] and model.weight.isfinite().all()
