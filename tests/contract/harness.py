"""What the contract suite needs from each adapter: one tiny training run, the same in all.

`harness_<framework>.py` has a `Run` subclass for each way of running that framework, in a dict
`RUNS` by name, and `clip(arrays, max_norm)`, which gives the adapter's `clip_by_global_norm` on
NumPy arrays as (list of NumPy arrays, float). Likewise `PROBES` has its `Probe` subclasses.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

ROWS, FEATURES = 8, 4


class Batch(NamedTuple):
    """Faults travel in the batch, so that a replay meets them again. All are float32 arrays."""

    x: np.ndarray  # [ROWS, FEATURES]
    y: np.ndarray  # [ROWS, 1]
    scale: np.ndarray  # 0-d, like the next two
    shift: np.ndarray
    root: np.ndarray


def batch(seed, *, scale=1.0, shift=0.0, root=1.0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(ROWS, FEATURES))
    y = x @ np.array([[1.0], [-2.0], [0.5], [3.0]]) + 0.3 * rng.normal(size=(ROWS, 1))
    return Batch(*(np.asarray(each, np.float32) for each in (x, y, scale, shift, root)))


class Run(ABC):
    """Trains, in float32, from w = full([FEATURES, 1], 0.1) and b = zeros([1]), on

        loss = scale * mean((x @ w + b - y) ** 2) + shift + 1e-3 * sqrt(root * sum(w ** 2))

    with no clipping. So `shift=nan` spoils the loss alone, and `root=0` the gradient of w alone.
    Where the framework has buffers, the forward pass also updates one from `x`, as BatchNorm
    does, which the loss does not use.

    `__init__(self, guard=None, *, optimizer="adam", lr=0.05, watch=True)`: `guard` is an instance
    of `Guard`, or None for an unguarded run. `optimizer` is "adam", or "sgd" without momentum.
    With `watch=False` the run calls `guard.observe(loss)` instead.
    """

    Guard: type
    framework: str
    compiled = False  # then a healthy run equals an unguarded one only to rounding

    @abstractmethod
    def step(self, batch):
        """One attempted update."""

    @abstractmethod
    def weights(self):
        """Copies of w and b, as NumPy arrays."""

    @abstractmethod
    def state(self):
        """Copies of the weights, the buffers and as much optimizer state as can be read."""

    @abstractmethod
    def set_lr(self, lr):
        """As a scheduler would."""

    @abstractmethod
    def set_w(self, w):
        """Overwrites w behind the guard's back."""


class Probe(ABC):
    """Shows what one given gradient does to three float32 weights, under descent at a rate of 1.

    `__init__(self, guard, *, max_norm=None, adam_epsilon=None, loss_scale=None)`: with `max_norm`
    the step clips by the adapter's `clip_by_global_norm`; with `adam_epsilon` the optimizer is
    Adam; with `loss_scale` it runs under the framework's dynamic scaler, which starts there.
    """

    Guard: type
    has_epsilon = has_loss_scale = True

    @abstractmethod
    def step(self, gradient, observe=()):
        """Sets the weights to 0, and updates them from a finite loss that has this gradient.

        Each of `observe` goes to `guard.observe` first. Returns the weights, as a NumPy array.
        """


def poisoned(seed, row=3, value=np.nan):
    clean = batch(seed)
    clean.x[row, 1] = value
    return clean


FAULTS = {
    "input": poisoned,
    "loss": lambda seed: batch(seed, shift=np.nan),
    "gradient": lambda seed: batch(seed, root=0.0),
    "overflow": lambda seed: batch(seed, scale=1e25),
}


def train(run, batches):
    for each in batches:
        run.step(batch(each) if isinstance(each, int) else each)
    return run


def assert_same(left, right, *, exact=True):
    for one, other in zip(left, right, strict=True):
        assert np.isfinite(one).all()
        np.testing.assert_allclose(one, other, rtol=0 if exact else 1e-4, atol=0 if exact else 1e-6)


def is_finite(run):
    return all(np.isfinite(each).all() for each in run.state())
