import os

import numpy as np
import pytest
import torch
from harness import FEATURES, Probe, Run

from nanguard.backends.torch import Guard, clip_by_global_norm
from nanguard.backends.torch._internals.versions import CAN_TRACE, GradScaler

DEVICE = os.environ.get("TEST_DEVICE", "cpu")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.full((FEATURES, 1), 0.1))
        self.b = torch.nn.Parameter(torch.zeros(1))
        self.register_buffer("mean", torch.zeros(FEATURES))

    def forward(self, x, y, scale, shift, root):
        self.mean.lerp_(x.mean(dim=0), 0.1)
        error = ((x @ self.w + self.b - y) ** 2).mean()
        return scale * error + shift + 1e-3 * (root * (self.w**2).sum()).sqrt()


class Loop(Run):
    Guard = Guard
    framework = "torch"
    fused = False

    def __init__(self, guard=None, *, optimizer="adam", lr=0.05, watch=True):
        self.model = Model()
        kind = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[optimizer]
        self.optimizer = kind(
            self.model.parameters(), lr=lr, **({"fused": True} if self.fused else {})
        )
        self.observe = guard.observe if guard and not watch else lambda loss: loss
        if guard:
            guard.protect(self.optimizer, self.model)
        self.train = guard.watch(self.update) if guard and watch else self.update

    def differentiate(self, *batch):
        self.optimizer.zero_grad()
        loss = self.observe(self.model(*batch))
        loss.backward()
        return loss

    def update(self, *batch):
        loss = self.differentiate(*batch)
        self.optimizer.step()
        return loss

    def step(self, batch):
        self.train(*map(torch.tensor, batch))

    def weights(self):
        return [each.detach().cpu().numpy().copy() for each in self.model.parameters()]

    def state(self):
        moments = [value for state in self.optimizer.state.values() for value in state.values()]
        tensors = *self.model.state_dict().values(), *moments
        return [each.cpu().numpy().copy() for each in tensors if each is not None]

    def set_lr(self, lr):
        self.optimizer.param_groups[0]["lr"] = lr

    def set_w(self, w):
        self.model.w.data.copy_(torch.as_tensor(w))


class Closure(Loop):
    def update(self, *batch):
        return self.optimizer.step(lambda: self.differentiate(*batch))


class Fused(Loop):
    """On a GPU, its steps are decided there."""

    fused = True


class LoopProbe(Probe):
    Guard = Guard

    def __init__(self, guard, *, max_norm=None, adam_epsilon=None, loss_scale=None):
        self.guard, self.max_norm = guard, max_norm
        self.w = torch.nn.Parameter(torch.zeros(3))
        if adam_epsilon is None:
            self.optimizer = torch.optim.SGD([self.w], lr=1.0)
        else:
            self.optimizer = torch.optim.Adam([self.w], lr=1.0, eps=adam_epsilon)
        if loss_scale and not hasattr(torch.amp, "GradScaler"):
            pytest.skip("this release scales losses on CUDA only")
        self.scaler = GradScaler(DEVICE, loss_scale) if loss_scale else GradScaler(enabled=False)
        guard.protect(self.optimizer)

    def step(self, gradient, observe=()):
        self.w.data.zero_()
        self.optimizer.zero_grad()
        for loss in observe:
            self.guard.observe(loss)
        copy = self.w.clone()
        copy.register_hook(lambda ones: ones * torch.tensor(gradient, device=DEVICE))
        self.scaler.scale(copy.sum()).backward()
        if self.max_norm:
            clip_by_global_norm([self.w], self.max_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return self.w.detach().cpu().numpy().copy()


EXPLAINS = CAN_TRACE
PROBES = {"loop": LoopProbe}
RUNS = {"loop": Loop, "closure": Closure} | ({"fused": Fused} if DEVICE == "cuda" else {})


def clip(arrays, max_norm):
    clipped, norm = clip_by_global_norm([torch.tensor(np.array(each)) for each in arrays], max_norm)
    return [each.cpu().numpy() for each in clipped], float(norm)
