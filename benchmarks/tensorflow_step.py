"""A step of Keras's `fit`, and an eager one: eight 512 x 512 layers, batch 256, AdamW."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

import nanguard
from benchmarks.timing import Row, medians
from nanguard.backends.tensorflow import Guard
from nanguard.backends.tensorflow._explain import tracing
from nanguard.guard.base import supervisor_of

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


def recorder_rows(width: int = WIDTH, batch: int = BATCH, seconds: float = 10.0) -> Iterator[Row]:
    """What the flight recorder adds. It belongs to the thread, so each contender switches it."""
    layers = [keras.layers.Dense(width, "tanh") for _ in range(LAYERS)]
    model, guard = keras.Sequential([keras.Input((width,)), *layers]), Guard()
    optimizer, x = guard.protect(keras.optimizers.AdamW(1e-4)), tf.random.normal((batch, width))

    def train() -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - x))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    def evaluate() -> None:
        for _ in range(10):
            float(tf.reduce_mean(tf.square(model(x) - x)))

    def switched(work: Callable[[], None], switch: Callable[..., None]) -> Callable[[], None]:
        return lambda: switch(supervisor_of(guard)) or work()

    for name, work in (("step", train), ("evaluation", evaluate)):
        ways = {"on": switched(work, tracing.enlist), "off": switched(work, tracing.dismiss)}
        found = medians(ways, seconds=seconds)
        work_name = f"eager TensorFlow {name} with the flight recorder"
        yield Row(work_name, "replay=False", found["on"], found["off"], 1.10)
    tracing.dismiss(supervisor_of(guard))


def run() -> Iterator[Row]:
    yield from recorder_rows()
    steps = {"plain": fit_step(), "plain XLA": fit_step(xla=True)}
    steps.update({"guarded": fit_step(Guard()), "guarded XLA": fit_step(Guard(), xla=True)})
    nanguard.install()  # it leaves the steps that are traced above as they are
    steps["run"] = fit_step()
    seconds = medians(steps, seconds=15.0)
    for work, name, peer, target in (
        ("guarded Keras fit step", "guarded", "plain", 1.10),
        ("Keras fit step under nanguard run", "run", "plain", 1.10),
        ("guarded Keras fit step, jit_compile=True", "guarded XLA", "plain XLA", 1.10),
    ):
        yield Row(work, "unguarded", seconds[name], seconds[peer], target)
