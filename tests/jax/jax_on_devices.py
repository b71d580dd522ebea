"""Run by test_jax_devices.py, since the number of devices is fixed when JAX starts."""

import json

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax_toys import CLEAN, SPOILED, assert_same, loss_fn, train, weights

from nanguard.backends.jax import Guard, Policy

jax.config.update("jax_num_cpu_devices", 4)
MESH = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Auto,))
EVERYWHERE, BY_ROWS = NamedSharding(MESH, P()), NamedSharding(MESH, P("data"))


def make_step(tx, pool_loss=lambda loss: loss, pool_grads=lambda grads: grads):
    def step(params, opt_state, x):
        loss, grads = jax.value_and_grad(lambda params: pool_loss(loss_fn(params, x)))(params)
        updates, opt_state = tx.update(pool_grads(grads), opt_state, params)
        return optax.apply_updates(params, updates), opt_state, loss

    return step


def mean(tree):
    return jax.lax.pmean(tree, "data")


def sharded_jit(tx):
    shardings = (BY_ROWS, BY_ROWS, BY_ROWS)
    step = jax.jit(make_step(tx), in_shardings=shardings, donate_argnums=(0, 1))
    return step, lambda state: jax.device_put(state, BY_ROWS), lambda x: jax.device_put(x, BY_ROWS)


def explicit(tx):
    """The types name a mesh that the script never sets."""
    mesh = jax.make_mesh((4,), ("data",), axis_types=(AxisType.Explicit,))
    whole, rows = NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))
    step = jax.jit(make_step(tx))
    return step, lambda state: jax.device_put(state, whole), lambda x: jax.device_put(x, rows)


def shard_map(tx):
    specs = {"in_specs": (P(), P(), P("data")), "out_specs": P()}
    step = jax.jit(jax.shard_map(make_step(tx, pool_loss=mean), mesh=MESH, **specs))
    return step, lambda state: jax.device_put(state, EVERYWHERE), lambda x: x


def pmap(tx):
    def replicate(state):
        return jax.tree.map(lambda each: np.stack([each] * 4), state)

    step = jax.pmap(make_step(tx, pool_grads=mean), "data")
    return step, replicate, lambda x: x.reshape(4, 2, -1)


def check(style):
    guard = Guard(Policy(patience=2, rollbacks=1))
    tx = guard.protect(optax.sgd(0.1, momentum=0.9))
    step, place, split = style(tx)

    def run(batches):
        return train(guard.watch(step), place((weights(), tx.init(weights()))), map(split, batches))

    assert_same(run(SPOILED), run(CLEAN))
    assert_same(run([CLEAN[0], SPOILED[1], SPOILED[1]]), run([]))
    first = guard.incidents[0]
    actions = [each.action for each in guard.incidents]
    return [first.step, first.rank, first.diagnosis.cause, first.diagnosis.rows, actions]


STYLES = sharded_jit, explicit, shard_map, pmap
print(json.dumps({style.__name__: check(style) for style in STYLES}))
