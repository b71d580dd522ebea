"""The contract's training run in DyNet."""

import dynet_config
import numpy as np
from harness import FEATURES, Probe, Run

if dynet_config.get() is None:
    dynet_config.set(mem=64, random_seed=1)

import dynet as dy

from nanguard.backends.dynet import Guard, clip_by_global_norm


class DyNetRun(Run):
    Guard = Guard
    framework = "dynet"

    def __init__(self, guard=None, *, optimizer="adam", lr=0.05, watch=True):
        self.model = dy.ParameterCollection()
        self.w = self.model.add_parameters((1, FEATURES), init=0.1, name="w")
        self.b = self.model.add_parameters(1, init=0.0, name="b")
        self.trainer = {"adam": dy.AdamTrainer, "sgd": dy.SimpleSGDTrainer}[optimizer](
            self.model, lr
        )
        self.trainer.set_clip_threshold(0)
        self.observer = None if watch else guard
        self.train = self._train
        if guard is not None:
            self.trainer = guard.protect(self.trainer, self.model)
            self.train = guard.watch(self._train) if watch else self._train

    def _train(self, batch):
        dy.renew_cg()
        x, y = (dy.inputTensor(each.T, batched=True) for each in (batch.x, batch.y))
        error = dy.mean_batches(dy.square(dy.affine_transform([self.b, self.w, x]) - y))
        penalty = dy.sqrt(dy.squared_norm(self.w) * float(batch.root))
        loss = error * float(batch.scale) + float(batch.shift) + penalty * 1e-3
        if self.observer is not None:
            self.observer.observe(loss)
        loss.backward()
        self.trainer.update()
        return loss.value()

    def step(self, batch):
        return self.train(batch)

    def weights(self):
        return [self.w.as_array().reshape(FEATURES, 1), self.b.as_array()]

    def state(self):
        return self.weights()

    def set_lr(self, lr):
        self.trainer.learning_rate = lr

    def set_w(self, w):
        self.w.set_value(np.reshape(w, (1, FEATURES)))


class DyNetProbe(Probe):
    Guard = Guard
    has_loss_scale = False

    def __init__(self, guard, *, max_norm=None, adam_epsilon=None):
        self.guard, self.max_norm, self.model = guard, max_norm, dy.ParameterCollection()
        self.w = self.model.add_parameters(3, init=0.0, name="w")
        if adam_epsilon is None:
            trainer = dy.SimpleSGDTrainer(self.model, 1.0)
        else:
            trainer = dy.AdamTrainer(self.model, 1.0, eps=adam_epsilon)
        trainer.set_clip_threshold(0)
        self.trainer = guard.protect(trainer, self.model)

    def step(self, gradient, observe=()):
        dy.renew_cg()
        self.w.zero()
        # `scale_gradient` leaves the loss at 0, whatever the gradient.
        dy.esum([dy.scale_gradient(self.w[at], g) for at, g in enumerate(gradient)]).backward()
        for loss in observe:
            self.guard.observe(loss)
        if self.max_norm:
            clip_by_global_norm(self.model, self.max_norm)
        self.trainer.update()
        return self.w.as_array()


RUNS = {"dynet": DyNetRun}
PROBES = {"dynet": DyNetProbe}
clip = clip_by_global_norm
