"""A step of Keras's `fit`: eight 512 x 512 layers, batch 256, AdamW."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

import nanguard
from benchmarks.timing import Row, medians
from nanguard.backends.tensorflow import Guard

LAYERS, WIDTH, BATCH = 8, 512, 256


def fit_step(guard: Guard | None = None, *, xla: bool = False) -> Callable[[], object]:
    """What `fit` does for each batch, so that contenders can take turns step by step."""
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(WIDTH, "tanh") for _ in range(LAYERS)]
    model = keras.Sequential([keras.Input((WIDTH,)), *layers])
    model.compile(keras.optimizers.AdamW(1e-4), "mse", jit_compile=xla)
    if guard is not None:
        guard.protect(model.optimizer, model)
    pair = np.random.default_rng(0).normal(size=(2, BATCH, WIDTH)).astype("float32")
    data = tf.data.Dataset.from_tensors(tuple(pair)).repeat()
    model.fit(data, steps_per_epoch=2, shuffle=False, verbose=0)
    batches, train = iter(data), model.train_function
    return lambda: float(train(batches)["loss"])


def run() -> Iterator[Row]:
    steps = {"plain": fit_step(), "plain XLA": fit_step(xla=True)}
    steps.update({"guarded": fit_step(Guard()), "guarded XLA": fit_step(Guard(), xla=True)})
    nanguard.install()  # it leaves the steps that are traced above as they are
    steps["run"] = fit_step()
    seconds = medians(steps, seconds=15.0)
    for work, name, peer, target in (
        ("guarded Keras fit step", "guarded", "plain", 1.10),
        ("Keras fit step under nanguard run", "run", "plain", 1.10),
        ("guarded Keras fit step, jit_compile=True", "guarded XLA", "plain XLA", None),
    ):
        yield Row(work, "unguarded", seconds[name], seconds[peer], target)
