"""`nanguard run` on unmodified scripts, which share one process."""

import json

SCRIPT = """
import copy, json, pickle, sys
import jax, jax.numpy as jnp, numpy as np

X = np.ones((4, 3), "f")
BAD = X.copy()
BAD[2, 0] = np.nan
W = np.full(3, 0.5, "f")
marks = {}

def loss_fn(w, x):
    return jnp.mean((x @ w - 1) ** 2)

def scenario(function):
    count = lambda: len(open("out/incidents.jsonl").readlines()) if marks else 0
    before = count()
    result = function()
    marks[function.__name__] = None
    finite = all(np.isfinite(each).all() for each in jax.tree.leaves(result))
    marks[function.__name__] = [finite, before, count()]

@scenario
def by_hand():
    step = jax.jit(lambda w, x: w - 0.1 * jax.grad(loss_fn)(w, x))
    return step(step(step(W, X), BAD), X)

@scenario
def a_gradient_that_is_not_applied():
    assert np.isnan(jax.jit(jax.grad(loss_fn))(W, BAD)).any()

import optax
from flax.training.dynamic_scale import DynamicScale
from nanguard.backends.jax import Guard

def fit(init, update, compile=jax.jit, prepare=lambda grads: grads):
    @compile
    def step(w, state, x):
        updates, state = update(prepare(jax.grad(loss_fn)(w, x)), state, w)
        return optax.apply_updates(w, updates), state

    return step(*step(*step(W, init(W), X), BAD), X)

@scenario
def unpacked_with_separate_clipping():
    clip = optax.clip_by_global_norm(1.0)
    return fit(*optax.sgd(0.1, 0.9), prepare=lambda g: clip.update(g, clip.init(g))[0])

@scenario
def accumulated():
    tx = optax.MultiSteps(optax.sgd(0.1), 2)
    return fit(tx.init, tx.update)

@scenario
def made_anew_in_each_step_without_jit():
    return fit(optax.sgd(1.0).init, lambda *a: optax.sgd(0.1).update(*a), lambda step: step)

@scenario
def guarded_by_the_script():
    return fit(*optax.chain(Guard().protect(optax.sgd(0.1))))

@scenario
def a_loss_scalers_overflow():
    tx = optax.sgd(0.1)

    @jax.jit
    def step(w, scaler):
        half = lambda w: loss_fn(w.astype("float16"), X.astype("float16")).astype("f")
        scaler, _, _, grads = scaler.value_and_grad(half)(w)
        return optax.apply_updates(w, tx.update(grads, tx.init(w))[0]), scaler

    w, scaler = step(W, DynamicScale(scale=2.0**20))
    assert scaler.scale == 2.0**19
    return w

@scenario
def a_loss_scalers_growth():
    tx = optax.sgd(0.0)

    @jax.jit
    def step(scale):
        grads = DynamicScale(scale=scale).value_and_grad(loss_fn)(W, X).grad
        return tx.update(grads, tx.init(W))[0]

    return [step(scale) for scale in [2.0] * 80 + [64.0]]

def init(params):
    return ()

def update(updates, state, params=None):
    return updates, state

tx = optax.GradientTransformation(init, update)
assert pickle.loads(pickle.dumps(tx.update)) is update
assert copy.deepcopy(tx).init(W) == ()
print(json.dumps(marks))
"""


def test_scripts_of_many_styles(run_script, tmp_path):
    done = run_script(SCRIPT, "--out", "out")
    assert done.returncode == 0, done.stderr
    log = [json.loads(line) for line in (tmp_path / "out/incidents.jsonl").read_text().splitlines()]
    marks = json.loads(done.stdout)
    assert all(finite for finite, _, _ in marks.values())
    found = {
        name: [(each["step"], each["action"]) for each in log[start:end]]
        for name, (_, start, end) in marks.items()
    }
    quiet = ("a_gradient_that_is_not_applied", "a_loss_scalers_overflow", "a_loss_scalers_growth")
    assert found == {name: [] if name in quiet else [(1, "skip")] for name in marks}
    assert log[0]["diagnosis"]["rows"] == [2]
