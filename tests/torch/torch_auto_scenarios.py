"""Ordinary training code, for `nanguard run --out out`. Prints each scenario's incidents."""

import copy
import gc
import inspect
import json
import pickle
import weakref
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn, optim
from torch_training import NAN, assert_same, batch, batches, make_model, state_of, train

import nanguard
from nanguard.backends.torch import Guard


def survives(model, optimizer):
    train(model, optimizer, batches(1))
    before = state_of(model, optimizer)
    train(model, optimizer, [batch(1, NAN)])
    assert_same(state_of(model, optimizer), before)


def plain_loop():
    model = make_model()
    optimizer = optim.Adam(model.parameters())
    assert list(inspect.signature(optimizer.step).parameters) == ["closure"]
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
    survives(model, optimizer)
    scheduler.step()
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, batches(1))


def copied_model_and_optimizer():
    model = make_model()
    survives(*copy.deepcopy([model, optim.Adam(model.parameters())]))


def frozen_backbone():
    backbone, head = make_model().requires_grad_(False), nn.Linear(2, 2)
    optimizer = optim.Adam(head.parameters())
    survives(nn.Sequential(backbone, head), optimizer)


def bare_parameter():
    weight = torch.zeros(3, requires_grad=True)
    optimizer = optim.SGD([weight])
    weight.sqrt().sum().backward()
    optimizer.step()
    assert not weight.any()


def scaler():
    model, scaler = make_model(), torch.amp.GradScaler("cpu")
    optimizer = optim.Adam(model.parameters())
    for x, y in batches(2, bad_at=1):
        optimizer.zero_grad()
        scaler.scale(F.mse_loss(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert nanguard.scan(model).finite
    assert b"nanguard" not in pickle.dumps(scaler)


def value_clipping():
    model = make_model()
    optimizer = optim.Adam(model.parameters())
    model[1].bias.sqrt().sum().backward()
    nn.utils.clip_grad_value_(model.parameters(), 1.0)
    optimizer.step()
    assert not optimizer.state


def subclass_calling_super():
    class Counting(optim.Adam):
        def step(self):
            return super().step()

    model = make_model()
    survives(model, Counting(model.parameters()))


def wrapper_around_an_optimizer():
    class Wrapper(optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {})
            self.base = optim.Adam(self.param_groups)

        def step(self):
            self.base.step()

    model = make_model()
    survives(model, Wrapper(model.parameters()))


def scripts_own_guard():
    guard, model = Guard(), make_model()
    survives(model, guard.protect(optim.Adam(model.parameters()), model))
    assert len(guard.incidents) == 1


def compiled_model():
    class BuildsModules(nn.Sequential):
        def forward(self, x):
            return nn.Tanh()(super().forward(x))

    model = BuildsModules(*make_model())
    optimizer = optim.Adam(model.parameters())
    survives(torch.compile(model, backend="eager", fullgraph=True), optimizer)


def scripted_model():
    model = getattr(torch.jit, "script", lambda it: it)(make_model())  # PyTorch 2.16 has none.
    survives(model, optim.Adam(model.parameters()))


def two_networks():
    generator, critic = make_model(), nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    optimizers = optim.Adam(generator.parameters()), optim.Adam(critic.parameters())
    for x, _ in batches(3, bad_at=1):
        fake = generator(x)
        for optimizer, sample in zip(optimizers[::-1], (fake.detach(), fake), strict=True):
            optimizer.zero_grad()
            critic(sample).square().mean().backward()
            optimizer.step()
        assert nanguard.scan([generator, critic]).finite


def pickles_are_plain():
    class KeepsEverything(optim.SGD):
        def __getstate__(self):
            return vars(self)

    model = make_model()
    optimizer = optim.Adam(model.parameters())
    train(model, optimizer, batches(1))
    assert b"nanguard" not in pickle.dumps([model, optimizer])
    train(*copy.deepcopy([model, KeepsEverything(model.parameters())]), batches(1))


def optimizers_are_freed():
    model = make_model()
    gc.disable()
    for _ in range(3):
        optimizer = optim.Adam(model.parameters())
        train(model, optimizer, batches(1))
        reference = weakref.ref(optimizer)
        del optimizer
        assert reference() is None
    gc.enable()


def evaluation_on_bad_data():
    model = make_model()
    optimizer = optim.Adam(model.parameters())
    for each in batches(2):
        train(model.train(), optimizer, [each])
        with torch.inference_mode():
            model.eval()(batch(0, NAN)[0])


def incidents():
    log = Path("out", "incidents.jsonl")
    lines = log.read_text().splitlines() if log.exists() else []
    return [[each["step"], each["tensors"][0]["name"]] for each in map(json.loads, lines)]


seen = {}
for name, scenario in list(globals().items()):
    is_local = inspect.isfunction(scenario) and scenario.__module__ == __name__
    if is_local and scenario not in (survives, incidents):
        earlier = len(incidents())
        scenario()
        seen[name] = incidents()[earlier:]
print(json.dumps(seen))
