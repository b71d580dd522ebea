"""Trains with torch, JAX, TensorFlow and DyNet in one process, under one policy and one log.

    python examples/mixed_frameworks.py [FOLDER]

Each fits the same line to the same batches, one of which holds a NaN.
"""

import sys
import tempfile
from pathlib import Path

import dynet as dy
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import tensorflow as tf
import torch

import nanguard
import nanguard.backends.dynet
import nanguard.backends.jax
import nanguard.backends.tensorflow
import nanguard.backends.torch

TRUE_WEIGHTS = np.array([1.0, -2.0, 0.5], np.float32)
STEPS, BAD_STEP, BAD_ROW, RATE = 30, 4, 2, 0.2


def batches():
    rng = np.random.default_rng(0)
    for step in range(STEPS):
        x = rng.normal(size=(8, 3)).astype(np.float32)
        y = x @ TRUE_WEIGHTS
        if step == BAD_STEP:
            x[BAD_ROW, 1] = np.nan
        yield x, y


def train_torch(policy, out):
    guard = nanguard.backends.torch.Guard(policy, out=out)
    model = torch.nn.Linear(3, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    optimizer = guard.protect(torch.optim.SGD(model.parameters(), RATE), model)

    @guard.watch
    def step(x, y):
        optimizer.zero_grad()
        loss = (model(x)[:, 0] - y).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    for x, y in batches():
        step(torch.from_numpy(x), torch.from_numpy(y))
    return guard, model.weight


def train_jax(policy, out):
    guard = nanguard.backends.jax.Guard(policy, out=out)
    tx = guard.protect(optax.sgd(RATE))

    @guard.watch
    @jax.jit
    def step(w, state, x, y):
        loss, grads = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(w)
        updates, state = tx.update(grads, state, w)
        return optax.apply_updates(w, updates), state, loss

    w = jnp.zeros(3)
    state = tx.init(w)
    for x, y in batches():
        w, state, _ = step(w, state, x, y)
    return guard, w


def train_tensorflow(policy, out):
    guard = nanguard.backends.tensorflow.Guard(policy, out=out)
    w = tf.Variable(tf.zeros((3, 1)))
    optimizer = guard.protect(keras.optimizers.SGD(RATE))

    @guard.watch
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(tf.matmul(x, w)[:, 0] - y))
        optimizer.apply_gradients([(tape.gradient(loss, w), w)])
        return loss

    for x, y in batches():
        step(tf.constant(x), tf.constant(y))
    return guard, w


def train_dynet(policy, out):
    guard = nanguard.backends.dynet.Guard(policy, out=out)
    model = dy.ParameterCollection()
    w = model.add_parameters((1, 3), init=0.0, name="w")
    trainer = guard.protect(dy.SimpleSGDTrainer(model, RATE), model)
    trainer.set_clip_threshold(0)

    @guard.watch
    def step(x, y):
        dy.renew_cg()
        error = w * dy.inputTensor(x.T, batched=True) - dy.inputTensor(y, batched=True)
        dy.mean_batches(dy.square(error)).backward()
        trainer.update()

    for x, y in batches():
        step(x, y)
    return guard, model


def main(out):
    policy = nanguard.Policy(action="skip", patience=3)
    weights = {"numpy": TRUE_WEIGHTS}
    for train in (train_torch, train_jax, train_tensorflow, train_dynet):
        guard, trained = train(policy, out)
        (incident,) = guard.incidents
        weights[incident.framework] = trained
        print(f"{incident.framework}: step {incident.step}, rows {incident.diagnosis.rows}")
    print(nanguard.scan(weights))
    print("log:", Path(out, "incidents.jsonl"))
    return weights


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="nanguard-"))
