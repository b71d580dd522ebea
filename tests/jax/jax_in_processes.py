"""One of two processes that train together, for test_jax_devices.py: RANK ADDRESS."""

import json
import sys

import jax
import optax
from jax_toys import batch, loss_fn, weights

from nanguard import NonFiniteError
from nanguard.backends.jax import Guard, Policy

RANK = int(sys.argv[1])
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(sys.argv[2], 2, RANK, coordinator_bind_address=sys.argv[2])
guard = Guard(Policy(patience=2, rollbacks=1))
tx = guard.protect(optax.sgd(0.1))


def step(params, x):
    grads = jax.lax.pmean(jax.grad(loss_fn)(params, x), "data")
    return optax.apply_updates(params, tx.update(grads, tx.init(params))[0])


step, params = guard.watch(jax.pmap(step, "data")), {"w": weights()["w"][None]}
try:
    for at, culprit in enumerate([None, 0, None, 1, 1, None, 1, 1]):
        params = step(params, batch(at, 3 if culprit == RANK else None)[None])
except NonFiniteError:
    incidents = [[each.step, each.rank, each.action] for each in guard.incidents]
    print(json.dumps([incidents, params["w"].tolist()]))
