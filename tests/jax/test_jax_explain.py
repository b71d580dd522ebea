"""The recorder follows a fault through JAX's transformations, to the line marked `# here`."""

import functools
import runpy

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax_toys import batch, loss_fn, weights

import nanguard

X = batch(0)
X[3] = 0


def root_of_square(h):
    return jnp.sqrt(h * h)  # here


def in_scan(h):
    return lax.scan(lambda h, _: (h * 2, root_of_square(h)), h, length=2)[1][1]


def in_cond(h):
    return lax.cond(h.size > h[3], root_of_square, jnp.sin, h)


def in_while(h):
    def body(carry):
        return carry[0] + 1, 1 / (h + carry[0] - 1)  # here

    return h + lax.while_loop(lambda c: c[0] < 2, body, (0.0, h))[1]


@jax.custom_jvp
def with_own_derivative(h):
    return h


@with_own_derivative.defjvp
def _(primals, tangents):
    slope = 1 / primals[0]  # here
    return primals[0], tangents[0] * slope


def all_masked(h):
    return jax.nn.logsumexp(jnp.where(X != 0, h[:, None], -jnp.inf), axis=1)  # here


def hidden(h):
    return jnp.where(h != 0, jnp.log(h * h), 0)  # here


CASES = [
    (in_scan, "singularity", "backward", "sqrt"),
    (in_cond, "singularity", "backward", "sqrt"),
    (jax.vmap(root_of_square), "singularity", "backward", "sqrt"),
    (jax.checkpoint(root_of_square), "singularity", "backward", "sqrt"),
    (with_own_derivative, "singularity", "backward", "div"),
    (lambda h: h + in_while(lax.stop_gradient(h)), "singularity", "forward", "div"),
    (all_masked, "all-masked", "forward", "log"),
    (hidden, "masked-branch", "backward", "log"),
]


@pytest.mark.parametrize("compile_", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
@pytest.mark.parametrize(("layer", "cause", "phase", "op"), CASES)
def test_the_line_the_cause_and_the_row(compile_, layer, cause, phase, op):
    gradient = compile_(jax.grad(lambda params, x: layer(x @ params["w"]).sum()))
    found = nanguard.explain(gradient, weights(), X)
    assert (found.cause, found.phase, found.op, found.rows) == (cause, phase, op, [3])
    assert found.source.endswith("# here")


def test_the_iteration_is_named():
    assert "iteration 1 of while_loop" in nanguard.explain(in_while, jnp.array(X[:, 0])).detail


def test_the_function_runs_once_on_real_values():
    seen = []

    def step(params, x):
        seen.append(float(loss_fn(params, x)))
        return seen[-1]

    assert nanguard.explain(step, weights(), batch(0)) is None
    assert seen == [pytest.approx(float(loss_fn(weights(), batch(0))))]
    found = nanguard.explain(step, weights(), batch(0, 6))
    assert (found.cause, found.rows) == ("bad-input", [6])


def test_a_bad_weight_is_told_from_bad_data():
    model = nn.Dense(1, use_bias=False)
    broken = {"params": {"kernel": jnp.full((4, 1), jnp.nan)}}
    loss = jax.jit(lambda x, anything: model.apply(anything, x).sum())
    loss(X, broken)  # traced before, as it would be in a run
    found = nanguard.explain(jax.grad(loss, argnums=1), X, broken)
    assert (found.cause, found.module) == ("bad-parameter", "Dense")
    assert "params.kernel" in found.detail


def test_an_unguarded_update_is_its_own_phase():
    tx = optax.sgd(lambda step: jnp.sqrt(step - 1.0))
    found = nanguard.explain(lambda g: tx.update(g, tx.init(g))[0], jnp.ones(4))
    assert (found.cause, found.phase) == ("domain", "update")


def test_explain_refuses_tracers():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: nanguard.explain(jnp.log, x))(np.ones(2))


@pytest.mark.parametrize(
    ("product", "shapes", "bad", "rows"),
    [
        (lambda w, x: w @ x, [(2, 4), (4, 8)], (1, 6), [6]),
        (jax.vmap(lambda w, x: x @ w), [(2, 4), (2, 8, 4)], (1, 6, 3), [6]),
        (lambda w, x: w @ x, [(2, 4), (4,)], 1, None),
    ],
    ids=["features first", "ensemble", "one sample"],
)
def test_rows_are_not_counted_along_features_or_members(product, shapes, bad, rows):
    w, x = (np.ones(shape, "f") for shape in shapes)
    x[bad] = np.nan
    found = nanguard.explain(jax.grad(lambda w, x: (product(w, x) ** 2).sum()), jnp.array(w), x)
    assert (found.cause, found.rows) == ("bad-input", rows)


def test_an_observation_outside_a_support_is_bad_input():
    def loss(params, x):
        inside = jnp.greater(x, -9).all(axis=1)
        return -jnp.where(inside, jnp.nan_to_num(x) @ params["w"], -jnp.inf).sum()

    found = nanguard.explain(jax.value_and_grad(loss), weights(), batch(0, 6))
    assert (found.cause, found.rows) == ("bad-input", [6])


def test_a_decomposition_goes_by_its_public_name():
    found = nanguard.explain(jax.grad(lambda m: jnp.linalg.eigh(m)[1][0, 1]), jnp.eye(2))
    assert (found.op, found.cause) == ("eigh", "singularity")
    assert "eigenvalues" in found.detail


def test_a_custom_derivative_may_have_static_arguments():
    @functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 4))
    def root(x, power, axis=None, weights=None, signed=False):
        return x ** (1 / power)  # here

    root.defjvp(lambda power, _, __, primals, tangents: (root(primals[0], power), tangents[0]))

    @jax.jit
    def loss(x):
        return lax.scan(lambda h, _: (root(h, 2, signed=False), None), x, length=1)[0].sum()

    found = nanguard.explain(loss, -jnp.ones(3))
    assert (found.cause, found.source[-6:]) == ("domain", "# here")


def test_small_arrays_beside_the_batch_do_not_hide_its_rows():
    def loss(params, x, shift, scale):
        return jnp.sum((x - params["w"]) ** 2) * jnp.sum(params["v"] * scale + shift)

    params, x = {"w": jnp.ones((1, 3)), "v": jnp.ones(2)}, jnp.ones((5, 3)).at[4, 0].set(jnp.nan)
    assert nanguard.explain(jax.grad(loss), params, x, jnp.ones(2), jnp.zeros(2)).rows == [4]


def test_a_step_that_a_library_compiles_is_reported_at_the_users_line(installed, tmp_path):
    library = tmp_path / "site-packages" / "fitting.py"
    library.parent.mkdir()
    library.write_text(
        "import jax\n"
        "def loss(w, x): return jax.numpy.log(x @ w).sum()\n"
        "@jax.jit\n"
        "def fit(w, x): return w - jax.grad(loss)(w, x)\n"
    )
    runpy.run_path(str(library))["fit"](jnp.ones(2), -jnp.ones((3, 2)))  # here
    found = installed[0].diagnosis
    assert found.source.endswith("# here") and found.origin.endswith("fitting.py:2")
