"""`protect` and `watch` on the ways in which people write a step."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training import train_state
from jax_toys import (
    CLEAN,
    FEATURES,
    SPOILED,
    assert_same,
    assert_skip_is_whole,
    batch,
    loss_fn,
    make_step,
    summary,
    train,
    weights,
)

import nanguard
from nanguard import NonFiniteError
from nanguard.backends.jax import Guard, Policy, clip_by_global_norm
from nanguard.backends.jax._compile.program import Program


@pytest.fixture
def guard():
    return Guard(Policy(replay=False))


def start(tx):
    return lambda: (weights(), tx.init(weights()))


def test_the_state_is_the_optimizers_own(guard):
    plain = optax.inject_hyperparams(optax.adam)(0.1)
    tx = guard.protect(plain)
    assert guard.protect(tx) is tx
    assert type(tx) is type(plain)
    state = tx.init(weights())
    assert state.hyperparams["learning_rate"] == pytest.approx(0.1)
    assert serialization.to_bytes(state) == serialization.to_bytes(plain.init(weights()))
    lowered = guard.watch(jax.jit(make_step(tx))).lower(weights(), state, batch(0))
    assert "callback" not in lowered.as_text()


def test_accumulation_loses_only_the_bad_batch(guard):
    tx = guard.protect(optax.MultiSteps(optax.sgd(0.1, momentum=0.9), 2))
    assert not tx.has_updated(tx.init(weights()))
    assert_skip_is_whole(guard, jax.jit(make_step(tx)), start(tx))


def test_updates_need_not_look_like_the_gradients(guard):
    tx = guard.protect(optax.lookahead(optax.sgd(0.1), 2, 0.5))

    @jax.jit
    def step(params, opt_state, x):
        updates, opt_state = tx.update(jax.grad(loss_fn)(params.fast, x), opt_state, params)
        return updates, opt_state

    params = optax.LookaheadParams.init_synced(weights())
    updates, _ = step(params, tx.init(params), batch(0, 5))
    np.testing.assert_array_equal(jax.tree.leaves(updates), 0)


def test_a_python_float_is_a_gradient_too(guard):
    tx = guard.protect(optax.sgd(0.1))
    assert tx.update({"b": float("nan")}, tx.init({"b": 1.0}))[0]["b"] == 0
    assert guard.skipped


def test_a_step_compiled_ahead_of_time_is_guarded(guard):
    tx = guard.protect(optax.sgd(0.1, momentum=0.9))
    compiled = jax.jit(make_step(tx)).lower(*start(tx)(), batch(0)).compile()
    assert_skip_is_whole(guard, compiled, start(tx))


def test_an_exported_step_skips_by_itself(guard):
    tx = guard.protect(optax.sgd(0.1, momentum=0.9))
    exported = jax.export.export(jax.jit(lambda w, s, x: tx.update(w, tx.init(w))[0]))
    updates = exported(weights(), 0, 0).call({"w": jnp.full(FEATURES, jnp.nan)}, 0, 0)
    np.testing.assert_array_equal(updates["w"], 0)


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1, use_bias=False)(nn.BatchNorm(False, use_bias=False, use_scale=False)(x))


class State(train_state.TrainState):
    batch_stats: dict


def test_linen_batch_stats_are_checked_and_put_back_under_donation(guard):
    model, tx = Normed(), guard.protect(optax.sgd(0.1))
    variables = jax.device_get(jax.jit(model.init)(jax.random.key(0), batch(0)))

    def step(state, x):
        def loss(params):
            given = {"params": params, "batch_stats": state.batch_stats}
            y, changed = model.apply(given, x, mutable=["batch_stats"])
            return jnp.mean((y - 1) ** 2), changed

        (value, changed), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
        return state.apply_gradients(grads=grads, **changed), value

    def fresh():
        return [jax.device_put(State.create(apply_fn=None, tx=tx, **variables))]

    step = guard.watch(jax.jit(step, donate_argnums=0))
    assert_skip_is_whole(guard, step, fresh)
    # The variance overflows, which leaves the loss and the gradients finite.
    (given,) = fresh()
    state, loss = step(given, np.sign(batch(0)) * np.float32(1e19))
    assert np.isfinite(loss)
    assert jax.tree.leaves(given.params)[0].is_deleted()
    assert_same([state], fresh())
    assert guard.incidents[-1].tensors[0].name == "state.batch_stats.BatchNorm_0.var"


@pytest.mark.parametrize("compile_", [nnx.jit, lambda step: step], ids=["jit", "eager"])
def test_nnx_objects_are_put_back(guard, compile_):
    tx = guard.protect(optax.sgd(0.1, momentum=0.9))

    @guard.watch
    @compile_
    def step(model, optimizer, x):
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - 1) ** 2))(model)
        optimizer.update(model, grads)
        return loss

    def run(batches):
        model = nnx.BatchNorm(FEATURES, use_scale=False, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for x in batches:
            step(model, optimizer, x)
        return nnx.state((model, optimizer))

    assert_same(run(SPOILED), run(CLEAN))
    assert summary(guard) == [(1, "skip")]


def test_equinox_may_donate_everything():
    guard = Guard()
    tx = guard.protect(optax.sgd(0.1, momentum=0.9))

    @eqx.filter_jit(donate="all")
    def step(model, opt_state, x):
        loss, grads = eqx.filter_value_and_grad(lambda m: jnp.mean(jax.vmap(m)(x) ** 2))(model)
        updates, opt_state = tx.update(grads, opt_state)
        return eqx.apply_updates(model, updates), opt_state, loss

    def fresh():
        model = eqx.nn.Linear(FEATURES, 1, use_bias=False, key=jax.random.key(0))
        return model, tx.init(model)

    def on_device(model, opt_state, x):
        images = jnp.array(x)
        return step(model, opt_state, images)

    assert_skip_is_whole(guard, on_device, fresh)
    assert guard.incidents[0].diagnosis.rows == [5]
    assert guard.incidents[0].diagnosis.detail.startswith("images held NaN")


def test_separate_jits_for_gradient_and_update():
    guard = Guard()
    tx = guard.protect(optax.sgd(0.1, momentum=0.9))
    gradient, update = jax.jit(jax.value_and_grad(loss_fn)), jax.jit(tx.update)

    @guard.watch
    def step(params, opt_state, x):
        loss, grads = gradient(params, x)
        updates, opt_state = update(grads, opt_state)
        return optax.apply_updates(params, updates), opt_state, loss

    assert_skip_is_whole(guard, step, start(tx))
    assert (guard.incidents[0].diagnosis.cause, guard.incidents[0].diagnosis.rows) == (
        "bad-input",
        [5],
    )


def test_without_jit_a_step_is_explained_and_rolled_back():
    guard = Guard(Policy(patience=2, rollbacks=1))
    tx = guard.protect(optax.sgd(0.1, momentum=0.9))
    state = train(guard.watch(make_step(tx)), start(tx)(), [batch(0), batch(1, 5), batch(2, 5)])
    assert summary(guard) == [(1, "skip"), (2, "rollback")]
    assert guard.incidents[0].diagnosis.rows == [5]
    assert_same(state, start(tx)())


def test_a_bad_loss_that_only_the_host_sees_is_undone_or_owned_up_to(guard):
    tx = guard.protect(optax.sgd(0.1))
    jitted = jax.jit(make_step(tx, lambda params, x: loss_fn(params, x) + x[0, 0] * 0))

    @guard.watch
    def step(params, opt_state, x, penalty):
        params, opt_state, loss = jitted(params, opt_state, x)
        return params, opt_state, float(loss) + penalty

    assert_same(step(*start(tx)(), batch(0), np.nan)[0], weights())
    assert guard.skipped
    forgetful = guard.watch(lambda x: jitted(*start(tx)(), x)[2] + np.nan)
    forgetful(batch(0))
    assert summary(guard) == [(0, "skip"), (1, "warn")]


def test_a_watched_epoch_keeps_its_good_steps(guard):
    tx = guard.protect(optax.sgd(0.1, momentum=0.9))
    epoch = guard.watch(lambda *given: (*train(make_step(tx), given[:2], given[2]),))
    assert_same(epoch(*start(tx)(), [*CLEAN, batch(0, 5)]), epoch(*start(tx)(), CLEAN))


def test_observing_after_the_step_does_not_cost_the_next_one(guard):
    tx = guard.protect(optax.sgd(0.1))
    step, state = jax.jit(make_step(tx)), start(tx)()
    for x in SPOILED:
        *state, loss = step(*state, x)
        guard.observe(loss)
    guard.observe(float("nan"))
    step(*state, batch(0))
    assert summary(guard) == [(1, "skip"), (4, "skip")]


def test_a_stop_leaves_donated_state_usable():
    guard = Guard(Policy(action="raise", replay=False))
    tx = guard.protect(optax.sgd(0.1, momentum=0.9))
    state = start(tx)()
    with pytest.raises(NonFiniteError):
        jax.jit(make_step(tx), donate_argnums=(0, 1))(*state, batch(0, 5))
    assert_same(state, start(tx)())


def test_other_state_is_put_back_but_keys_go_on(guard):
    tx = guard.protect(optax.sgd(0.1))

    @guard.watch
    @jax.jit
    def step(params, average, key, hidden, total, x):
        key, noise = jax.random.split(key)
        hidden = jnp.tanh(x.T @ x @ hidden)
        loss, grads = jax.value_and_grad(loss_fn)(
            params, x + hidden + jax.random.key_data(noise)[0] % 2
        )
        params = optax.apply_updates(params, tx.update(grads, tx.init(params))[0])
        average = optax.incremental_update(params, average, 0.5)
        return params, average, key, hidden, total + loss, loss

    state = train(
        step, (weights(), weights(), jax.random.key(0), np.ones(4, "f"), np.float32(0)), CLEAN
    )
    after = train(step, state, [batch(0, 5)])
    assert after.pop(2) != state.pop(2)
    assert_same(after, state)


@pytest.mark.parametrize("in_scan", [False, True])
@pytest.mark.parametrize("corrected", ["average", "unbiased"])  # before and after its source
def test_state_that_is_made_from_other_state_is_put_back(guard, corrected, in_scan):
    tx = guard.protect(optax.sgd(0.1))

    def step(params, stats, x):
        count, hidden = stats["count"] + 1, 0.9 * stats["hidden"] + 0.1 * x.mean(0)
        stats = {"count": count, "hidden": hidden, corrected: hidden / (1 - 0.9**count)}
        return make_step(tx)(params, tx.init(params), x)[0], stats

    @jax.jit
    def call(params, stats, x):
        if in_scan:
            return jax.lax.scan(lambda it, x: (step(*it, x), None), (params, stats), x[None])[0]
        return step(params, stats, x)

    zeros = jnp.zeros(FEATURES)
    state = call(weights(), {"count": 0, "hidden": zeros, corrected: zeros}, batch(0))
    assert_same(call(*state, batch(1, bad_row=2)), state)


def test_two_optimizers_decide_apart(guard):
    tx = guard.protect(optax.sgd(0.1))

    @guard.watch
    @jax.jit
    def step(critic, actor, x, y):
        critic = make_step(tx)(critic, tx.init(critic), x)[0]
        loss = lambda actor, y: loss_fn(critic, y * actor.sum())  # noqa: E731
        return critic, make_step(tx, loss)(actor, tx.init(actor), y)[0]

    critic, actor = step(weights(), np.ones(2, "f"), batch(0, 5), batch(1))
    assert_same(critic, weights())
    assert np.isfinite(actor).all()
    assert (actor != 1).all()
    assert summary(guard) == [(0, "skip")]


def test_gradients_are_judged_before_the_users_clipping(guard):
    tx = guard.protect(optax.sgd(0.1))

    @jax.jit
    def step(params, slope):
        grads = jax.grad(lambda params: jnp.sum(params["w"] * slope))(params)
        grads = jax.tree.map(lambda each: jnp.clip(each, -1, 1), grads)
        return optax.apply_updates(params, tx.update(grads, tx.init(params))[0])

    assert_same(step(weights(), np.array([1, np.inf, 1, 1], "f")), weights())
    assert guard.incidents[0].tensors == [{"name": "w", "nan": 0, "posinf": 1, "neginf": 0}]


def test_our_clipping_tames_an_overflowing_norm(guard):
    tx = guard.protect(optax.sgd(1.0))

    @jax.jit
    def update(grads):
        return tx.update(clip_by_global_norm(grads, 2.0)[0], tx.init(grads))[0]

    np.testing.assert_allclose(update(np.full(4, 3e38, "f")), -1, rtol=1e-5)
    assert [(each.kind, each.action) for each in guard.incidents] == [("overflow", "clip")]


@pytest.mark.parametrize("donated", [(), (0, 1)], ids=["copying", "in place"])
def test_large_updates_are_proved_or_verified(guard, donated):
    """Large enough that the update runs only after the decision, on the strength of a probe."""
    tx = guard.protect(optax.inject_hyperparams(optax.adam)(0.1))
    plain = optax.adam(0.1)
    params = np.ones((128, 128), "f")

    @functools.partial(jax.jit, donate_argnums=donated)
    def step(params, opt_state, grads, settings):
        opt_state.hyperparams.update(settings)
        updates, opt_state = tx.update(grads, opt_state, params)
        return optax.apply_updates(params, updates), opt_state

    def attempt(corner, rate=0.1, eps=1e-8):
        grads = params.copy()
        grads[77, 99] = corner
        return step(params, tx.init(params), grads, {"learning_rate": rate, "eps": eps})

    expected = params + jax.jit(plain.update)(params, plain.init(params))[0]
    np.testing.assert_allclose(attempt(1.0)[0], expected, rtol=1e-6)
    np.testing.assert_allclose(attempt(1.0, eps=0.0)[0], expected, rtol=1e-6)
    for fault in ({"corner": 0.0, "eps": 0.0}, {"corner": 1.0, "rate": np.nan}, {"corner": 1e21}):
        after, opt_state = attempt(**fault)
        assert_same((after, opt_state.inner_state), (params, plain.init(params)))
    assert summary(guard) == [(2, "skip"), (3, "skip"), (4, "skip")]


def test_the_checks_take_little_more_memory_than_the_gradients(guard, monkeypatch):
    programs, read = [], Program.read
    monkeypatch.setattr(Program, "read", lambda *args: programs.append(args[0]) or read(*args))
    tx, params = guard.protect(optax.adam(0.1)), [jnp.ones((300, 300)) for _ in range(6)]

    def loss(params, x):
        return functools.reduce(jnp.matmul, params, x).mean()

    step, x = jax.jit(make_step(tx, loss), donate_argnums=(0, 1)), jnp.full((2, 300), jnp.nan)
    *state, _ = step(params, tx.init(params), x)
    assert [each["nan"] for each in guard.incidents[0].tensors] == [90_000] * 6
    (program,) = programs
    compiled = program.run.lower(program.head([]), None, *jax.tree.leaves(state), x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5 * sum(w.nbytes for w in state[0])


def test_the_padding_between_joined_tensors_is_neither_counted_nor_a_fault(guard):
    tx = guard.protect(optax.adam(0.1, eps=0.0))  # which makes NaN of zeros
    grads = {"a": np.ones(33, "f"), "b": np.ones((), "f"), "c": np.ones((2, 32), "f")}
    update = jax.jit(lambda grads: tx.update(grads, tx.init(grads))[0])
    assert update(grads)["b"] < 0
    grads["a"][32], grads["c"][1, :2] = np.nan, -np.inf
    assert update(grads)["b"] == 0
    assert guard.incidents[0].tensors == [
        {"name": "a", "nan": 1, "posinf": 0, "neginf": 0},
        {"name": "c", "nan": 0, "posinf": 0, "neginf": 2},
    ]


@pytest.mark.parametrize(
    ("dtype", "gradient", "skipped"), [("float16", 9000.0, True), ("bfloat16", 1.0, False)]
)
def test_half_precision_results_are_verified(guard, dtype, gradient, skipped):
    tx = guard.protect(optax.adam(0.1, eps=1e-4))
    params = np.ones(4, jnp.dtype(dtype))
    grads = np.full(4, gradient, "float16" if skipped else "float32")
    assert nanguard.scan(jax.jit(tx.update)(grads, tx.init(params), params)).finite
    assert guard.skipped == skipped


def test_state_that_is_infinite_by_design_raises_no_alarm(guard):
    tx = guard.protect(optax.lbfgs())

    @guard.watch
    @jax.jit
    def step(params, opt_state, x):
        def loss(params):  # NaN where the line search first looks
            return loss_fn(params, x) + 0 * jnp.sqrt(0.25 - jnp.sum((params["w"] - 0.5) ** 2))

        value, grads = jax.value_and_grad(loss)(params)
        updates, opt_state = tx.update(
            grads, opt_state, params, value=value, grad=grads, value_fn=loss
        )
        return optax.apply_updates(params, updates), opt_state, value

    params, _ = train(step, start(tx)(), [batch(0)])
    assert loss_fn(params, batch(0)) < loss_fn(weights(), batch(0))
    assert guard.incidents == []


def test_an_update_can_be_differentiated(guard):
    def after_one_step(tx):
        adapt = lambda w: loss_fn(make_step(tx)(w, tx.init(w), batch(0))[0], batch(1))  # noqa: E731
        return jax.jit(jax.grad(adapt))(weights())

    assert_same(after_one_step(guard.protect(optax.sgd(0.1))), after_one_step(optax.sgd(0.1)))


def test_guarded_gradients_cover_a_hand_written_update():
    guard = Guard()

    @jax.jit
    def step(w, velocity, x, rate=0.1):
        loss, grads = guard.value_and_grad(lambda w: loss_fn({"w": w}, x))(w)
        velocity = 0.9 * velocity + grads
        return w - rate * velocity, velocity, loss

    def fresh():
        return weights()["w"], np.zeros(FEATURES, "f")

    assert_skip_is_whole(guard, lambda *args: step(*args, 0.1), fresh)
    assert guard.incidents[0].diagnosis.rows == [5]
    assert_same(step(*fresh(), batch(0), np.nan)[:2], fresh())
    assert guard.incidents[1].diagnosis.cause == "optimizer"


def test_guarded_gradients_are_zero_on_a_skip_without_jit():
    guard = Guard()
    gradient = guard.grad(lambda params, x: (loss_fn(params, x), "aux"), has_aux=True)
    assert_same(gradient(weights(), batch(0))[0], jax.grad(loss_fn)(weights(), batch(0)))
    grads, aux = gradient(weights(), batch(0, 5))
    assert (grads["w"].tolist(), aux) == ([0] * FEATURES, "aux")
    assert summary(guard) == [(1, "skip")]
    assert guard.incidents[0].diagnosis.rows == [5]
