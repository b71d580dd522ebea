"""A healthy call returns before it has been read, and what is found later is as exact."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax_toys import CLEAN, assert_same, batch, loss_fn, make_step, summary, train, weights

import nanguard
from nanguard.backends.jax import Guard, Policy
from nanguard.backends.jax._compile.program import Program
from nanguard.backends.jax._compile.rewrite import Rewriter


@pytest.fixture
def reads(monkeypatch):
    done, read = [], Program.read
    monkeypatch.setattr(Program, "read", lambda *args: done.append(1) or read(*args))
    return done


def test_a_call_is_read_by_the_next_until_one_is_bad(reads):
    guard = Guard()
    tx = guard.protect(optax.sgd(0.1))
    step = guard.watch(jax.jit(make_step(tx), donate_argnums=0))
    state, counts, buffer = (weights(), tx.init(weights())), [], batch(0)
    for x in (*CLEAN, batch(3, 6), batch(4)):
        buffer[:] = x
        # JAX reads an aligned array in place, after the call has returned.
        state = jax.block_until_ready(train(step, state, [buffer]))
        buffer[:] = 0  # as a loader that fills one array does
        counts.append(len(reads))
    assert counts == [1, 1, 2, 3, 5]
    assert summary(guard) == [(3, "skip")]
    assert guard.incidents[0].diagnosis.rows == [6]


def test_a_separate_gradient_call_is_not_waited_for(reads):
    incidents = []
    nanguard.install(Policy(replay=False), on_incident=incidents.append)
    try:
        tx = optax.sgd(0.1)
        gradient = jax.jit(jax.grad(lambda params, x, shift: loss_fn(params, x) + shift))
        apply = jax.jit(lambda w, g: optax.apply_updates(w, tx.update(g, tx.init(w))[0]))
        params = apply(weights(), gradient(weights(), batch(0), 0.0))
        given = jax.device_put((batch(1), np.inf))
        with jax.transfer_guard("disallow"):
            after = apply(params, gradient(params, *given))
        assert len(reads) == 1
    finally:
        nanguard.uninstall()
    assert_same(after, params)
    assert [each.tensors[0].name for each in incidents] == ["loss"]


def test_joined_tensors_are_counted_apart():
    guard = Guard(Policy(replay=False))
    tx = guard.protect(optax.sgd(0.1, momentum=0.9))
    params = {
        name: np.ones(shape, "f") for name, shape in zip("abcd", [(3, 2), 5, (), 5], strict=True)
    }
    grads = jax.tree.map(np.copy, params)
    grads["a"][1], grads["d"][:3] = np.nan, [np.inf, -np.inf, np.inf]
    jax.jit(tx.update)(grads, tx.init(params), params)
    assert [tuple(each.values()) for each in guard.incidents[0].tensors] == [
        ("a", 2, 0, 0),
        ("d", 0, 2, 1),
    ]


@pytest.mark.own_failure
def test_a_step_that_cannot_be_rewritten_still_skips(monkeypatch, messages):
    monkeypatch.setattr(Rewriter, "run", lambda *_: 1 / 0)
    tx = Guard().protect(optax.sgd(0.1))
    step = jax.jit(make_step(tx))
    assert_same(train(step, (weights(), tx.init(weights())), [batch(0, 1)] * 2)[0], weights())
    (message,) = messages()
    assert "ZeroDivisionError" in message


def unknown_to_xla(x):
    return jax.ffi.ffi_call("no_such_kernel", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


def too_large_for_memory(x):
    return x + jnp.sort(jax.lax.iota("float32", 2**58) * x.sum())[0]


@pytest.mark.own_failure
@pytest.mark.parametrize("failing", [unknown_to_xla, too_large_for_memory])
def test_a_step_whose_checks_fail_in_xla_still_skips(monkeypatch, messages, failing):
    run = Rewriter.run
    monkeypatch.setattr(Rewriter, "run", lambda *a: run(*a[:3], [*a[3][:-1], failing(a[3][-1])]))
    tx = Guard().protect(optax.sgd(0.1))
    step = jax.jit(make_step(tx))
    assert_same(train(step, (weights(), tx.init(weights())), [batch(0, 1)] * 2)[0], weights())
    (message,) = messages()
    assert "could not be run with its checks" in message


@pytest.mark.parametrize("failing", [unknown_to_xla, too_large_for_memory])
def test_a_steps_own_failure_in_xla_is_not_blamed_on_the_checks(messages, failing):
    tx = Guard().protect(optax.sgd(0.1))
    step = jax.jit(make_step(tx, lambda params, x: loss_fn(params, failing(x))))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"no_such_kernel|RESOURCE_EXHAUSTED"):
        step(weights(), tx.init(weights()), batch(0))
    assert messages() == []


def test_a_loop_is_replayed_in_silence_from_what_fed_it():
    guard, logged = Guard(), []
    tx = guard.protect(optax.sgd(0.1))

    def body(params, x):
        jax.lax.cond(x[0, 0] < 9, lambda: jax.debug.callback(logged.append, 1), lambda: None)
        return make_step(tx)(params, tx.init(params), x)[0], None

    @jax.jit
    def epoch(params, data):
        return jax.lax.scan(body, params, jnp.sqrt(data))[0]  # here

    data = np.abs(np.stack(CLEAN))
    data[2, 4, 1] = -1
    epoch(weights(), data)
    found = guard.incidents[0].diagnosis
    assert (found.cause, found.rows, found.source[-6:]) == ("domain", [4], "# here")
    assert len(logged) == 3


def test_a_failed_check_and_a_bad_evaluation_are_explained(installed):
    tx = optax.sgd(0.1)

    def checked(params, x):
        x = eqx.error_if(x, x[0, 0] > 99, "too large")
        return loss_fn(params, eqx.error_if(x, ~jnp.isfinite(x).all(), "not finite"))

    step, state = eqx.filter_jit(make_step(tx, checked)), (weights(), tx.init(weights()))
    for x, text in ((batch(0) + 200, "too large"), (batch(0, 2), "not finite")):
        with pytest.raises(Exception, match=text):
            step(*state, x)

    @jax.jit
    def eval_step(params, x):
        return {"loss": loss_fn(params, x), "best": jnp.inf}

    step(*state, batch(0))
    for x in (batch(0), batch(1, 7), batch(2)):
        eval_step(weights(), x)
    found = [(each.action, each.diagnosis.cause, each.diagnosis.rows) for each in installed]
    assert found == [("warn", "bad-input", [2]), ("warn", "bad-input", [7])]


def test_momentum_that_is_spoiled_between_steps_does_not_reach_the_weights():
    guard = Guard(Policy(replay=False))
    tx = guard.protect(optax.sgd(0.1, momentum=0.9))
    step = jax.jit(make_step(tx))
    params, opt_state = train(step, (weights(), tx.init(weights())), CLEAN)
    assert_same(step(params, jax.tree.map(lambda m: m * jnp.nan, opt_state), batch(0))[0], params)
    assert summary(guard) == [(3, "skip")]
