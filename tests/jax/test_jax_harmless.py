"""Under `install`, a script that works keeps working, and what is not held back is said."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState
from jax_toys import CLEAN, SPOILED, assert_same, batch, loss_fn, make_step, train, weights

import nanguard
from nanguard.backends.jax import Guard, Policy
from nanguard.guard import run


@pytest.fixture
def seen():
    """The incidents under `install`, with no time spent on replays."""
    incidents = []
    nanguard.install(Policy(replay=False), on_incident=incidents.append)
    yield incidents
    nanguard.uninstall()


def steps_to_the_end(tx):
    state, calls = TrainState.create(apply_fn=None, params=weights(), tx=tx), 0
    step = jax.jit(lambda state, x: state.apply_gradients(grads=jax.grad(loss_fn)(state.params, x)))
    while state.step < len(SPOILED):
        state, calls = step(state, SPOILED[int(state.step)]), calls + 1
    assert nanguard.scan(state.params).finite
    return calls


def test_a_count_of_steps_goes_on(seen):
    assert steps_to_the_end(optax.sgd(0.1)) == 4


def test_under_a_guard_it_goes_on_from_the_second_bad_step():
    assert steps_to_the_end(Guard(Policy(replay=False)).protect(optax.sgd(0.1))) == 5


def test_a_lane_that_diverges_costs_the_others_nothing(installed):
    def fit(rate, shift):
        tx = optax.sgd(rate)

        def body(state, x):
            return make_step(tx, lambda p, x: loss_fn(p, x) + shift)(*state, x)[:2], None

        return jax.lax.scan(body, (weights(), tx.init(weights())), np.stack(CLEAN * 4))[0][0]["w"]

    # The second lane overflows, and the third has a bad loss with good gradients.
    found = jax.jit(jax.vmap(fit))(np.float32([0.1, 1e6, 0.1]), np.float32([0, 0, np.inf]))
    tx = optax.sgd(0.1)
    alone = train(jax.jit(make_step(tx)), (weights(), tx.init(weights())), CLEAN * 4)[0]["w"]
    np.testing.assert_allclose(found[0], alone, atol=1e-5)
    assert np.isfinite(found).all()
    assert (found[2] == 0.5).all()
    assert {each.action for each in installed} == {"skip"}


@pytest.mark.parametrize("style", ["zero_nans", "nan_to_num"])
def test_nan_that_the_script_removes_is_said_once(seen, messages, style):
    tx = optax.chain(
        optax.zero_nans() if style == "zero_nans" else optax.identity(), optax.sgd(1.0)
    )

    @jax.jit
    def step(w, root, slope):
        grads = jax.grad(lambda w: jnp.sqrt(root * w[0] ** 2) + slope * (w[1] - 1))(w)
        grads = jnp.nan_to_num(grads) if style == "nan_to_num" else grads
        return optax.apply_updates(w, tx.update(grads, tx.init(w))[0])

    for _ in range(2):
        assert step(jnp.ones(2), 0.0, 1.0).tolist() == [1, 0]
    assert (seen, len(messages())) == ([], 1)
    assert step(jnp.ones(2), 0.0, np.inf).tolist() == [1, 1]


def test_a_result_is_no_state_for_sharing_one_name_with_the_batch(seen):
    tx = optax.sgd(0.1)

    @jax.jit
    def step(params, data):
        params, _, loss = make_step(tx)(params, tx.init(params), data["x"] + data["scores"])
        return params, {"loss": loss, "scores": jnp.full((8, 4), -jnp.inf) * params["w"] ** 2}

    step(weights(), {"x": batch(0), "scores": batch(1)})
    assert seen == []


@pytest.mark.parametrize("compile_", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_an_update_outside_the_call_of_its_gradients_is_guarded(seen, messages, compile_):
    gradient, params = compile_(jax.grad(loss_fn)), weights()
    for x in SPOILED:
        params = {"w": params["w"] - 0.1 * gradient(params, x)["w"]}
    assert nanguard.scan(params).finite
    assert [each.action for each in seen] == ["skip"]
    assert "not held back" in messages()[-1]


@pytest.mark.parametrize("compile_", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_a_bad_first_update_by_hand_is_taken_back(installed, compile_):
    gradient = compile_(jax.grad(loss_fn))

    def fit(params, batches):
        for x in batches:
            params = {"w": params["w"] - 0.1 * gradient(params, x)["w"]}
        return params

    # The second batch meets the spoiled weights, and is lost too.
    found = fit(jax.device_get(weights()), [batch(9, 5), batch(8), *CLEAN])
    assert_same(found, fit(weights(), CLEAN))
    assert [(each.step, each.diagnosis.rows) for each in installed] == [(0, [5])]


def per_example(params, x):
    return jax.vmap(jax.grad(loss_fn), (None, 0))(params, x[:, None])["w"].mean(axis=0)


def accumulated(params, x):
    def add(total, part):
        return total + jax.grad(loss_fn)(params, part)["w"], None

    return jax.lax.scan(add, jnp.zeros(4), x.reshape(2, 4, 4))[0]


def jacobian(params, x):
    return jax.jacrev(loss_fn)(params, x)["w"]


@pytest.mark.parametrize("pool", [per_example, accumulated, jacobian])
def test_an_update_by_hand_of_pooled_gradients_is_guarded(seen, pool):
    @jax.jit
    def step(params, velocity, x):
        velocity = 0.9 * velocity + pool(params, x)
        return {"w": params["w"] - 0.1 * velocity}, velocity, None

    start = weights(), jnp.zeros(4)
    assert_same(train(step, start, SPOILED), train(step, start, CLEAN))
    assert [each.step for each in seen] == [1]


def test_an_update_by_hand_under_pmap_is_guarded(seen):
    def update(w, x):
        return w - 0.1 * jax.lax.pmean(jax.grad(loss_fn)({"w": w}, x)["w"], "devices")

    assert (jax.pmap(update, "devices")(np.ones((1, 4), "f"), batch(0, 5)[None]) == 1).all()
    assert len(seen) == 1


def test_a_sampler_may_reject_its_own_nan(seen):
    @jax.jit
    def move(w, x):
        def drift(carry, _):
            at, speed = carry
            return (at + speed, speed - jax.grad(loss_fn)({"w": at}, x)["w"]), None

        end = jax.lax.scan(drift, (w, jnp.ones(4)), length=2)[0][0]
        return jnp.where(jnp.isfinite(end).all(), end, w)

    move(jnp.ones(4), batch(0, 5))
    assert seen == []


def test_an_update_inside_a_custom_derivative_runs_and_is_named(seen, messages):
    tx = optax.sgd(0.1)
    solve = jax.custom_jvp(lambda w, x: make_step(tx)(w, tx.init(w), x)[0])
    solve.defjvp(lambda primals, tangents: (solve(*primals), tangents[0]))
    assert_same(jax.jit(solve)(weights(), batch(0, 5)), weights())
    assert "not reported" in messages()[0]
    jax.jit(jax.checkpoint(make_step(tx)))(weights(), tx.init(weights()), batch(0, 5))
    assert len(seen) == 1


def test_what_a_script_forbids_itself_does_not_bind_the_guard(seen):
    tx = optax.sgd(0.1)
    step, state = jax.jit(make_step(tx)), (weights(), tx.init(weights()))
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        state = train(step, state, CLEAN)
        with jax.no_tracing(True):
            train(step, state, SPOILED)
            with pytest.raises(RuntimeError, match="no_tracing"):
                step(*state, batch(0)[:3])
    assert [each.step for each in seen] == [4]


def test_a_total_that_takes_a_skipped_loss_is_named(seen, messages):
    tx = optax.sgd(0.1)
    step, state, total = jax.jit(make_step(tx)), (weights(), tx.init(weights())), 0.0
    for x in SPOILED:
        *state, loss = step(*state, x)
        total += loss
    assert "the script's `total` has not been finite" in messages()[-1]


def test_an_evaluation_is_known_by_what_it_computes(seen):
    tx = optax.sgd(0.1)
    state = weights(), tx.init(weights())
    score = jax.jit(lambda params, x: loss_fn(params, x))
    spread = jax.jit(lambda params, x: x.mean())
    score(state[0], batch(0))
    params, _ = train(jax.jit(make_step(tx)), state, CLEAN)
    spread(params, batch(0, 1))
    score(params, batch(0))
    assert seen == []
    score(params, batch(0, 1))
    score(params, batch(0))
    assert [each.action for each in seen] == ["warn"]


def test_gradients_that_train_nothing_are_left_alone(seen):
    saliency = jax.jit(jax.grad(loss_fn, argnums=1))
    attack = jax.jit(lambda x: x + 0.1 * jnp.sign(jax.grad(loss_fn, argnums=1)(weights(), x)))
    for function in (lambda x: saliency(weights(), x), attack):
        results = [function(jnp.array(x)) for x in (*CLEAN, batch(3, 5))]
        assert np.isnan(results[-1][5]).all()
    assert seen == []


def test_a_carried_value_that_a_skip_lets_through_is_named(installed, messages):
    tx = optax.sgd(0.1)

    @jax.jit
    def step(params, hidden, x):
        new = make_step(tx)(params, tx.init(params), x + hidden)[0]
        return new, jnp.tanh(x.T @ x @ hidden)

    params, hidden = step(weights(), jnp.ones(4), batch(0, 5))
    step(params, hidden, batch(1))
    assert "hidden comes from a skipped step" in messages()[1]
    assert [each.diagnosis.cause == "bad-input" for each in installed] == [True, False]


def test_a_stop_saves_the_last_good_weights(tmp_path):
    tx = Guard(Policy(action="raise", replay=False), out=tmp_path).protect(optax.sgd(0.1))
    step = jax.jit(make_step(tx), donate_argnums=0)
    params, opt_state, _ = step(weights(), tx.init(weights()), batch(0))
    with pytest.raises(nanguard.NonFiniteError) as caught:
        step(params, opt_state, batch(1, 2))
    assert_same(eval(str(caught.value).partition("load them with ")[2].splitlines()[0]), params)


def test_a_last_trial_that_stalls_is_another_model(installed):
    tx = optax.sgd(0.1)
    step = jax.jit(make_step(tx))
    for batches in (CLEAN, [batch(0, 1)] * 5):
        params = weights()
        train(step, (params, tx.init(params)), batches)
    assert run.happened("stalled")
    assert run.happened("learning")


def test_statistics_from_a_separate_gradient_call_are_held_back(installed, messages):
    tx = optax.sgd(0.1)

    @jax.jit
    def gradient(params, stats, x):
        loss, grads = jax.value_and_grad(loss_fn)(params, x)
        mean = 0.9 * stats["mean"] + 0.1 * x.mean(0)
        return grads, {"mean": mean, "total": stats["total"] + loss}

    @jax.jit
    def apply(params, grads):
        return optax.apply_updates(params, tx.update(grads, tx.init(params))[0])

    def run(batches):
        params, stats = weights(), {"mean": jnp.zeros(4), "total": jnp.float32(0)}
        tx.init(params)
        for x in batches:
            grads, stats = gradient(params, stats, x)
            params = apply(params, grads)
        return params, stats["mean"], stats["total"]

    *kept, total = run([batch(0), batch(9, bad_row=5), batch(1)])
    assert_same(kept, list(run([batch(0), batch(1)])[:2]))
    assert np.isnan(total)  # The script's own sum of losses is its own affair.
    assert "step 1 skipped; weights and optimizer are untouched" in messages()[0]
