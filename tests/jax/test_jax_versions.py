"""A newer JAX is probed, and one whose hooks fail gets the wrapper on public API."""

import gc
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax_toys import CLEAN, SPOILED, assert_same, batch, make_step, summary, train, weights

import nanguard
from nanguard.backends.jax import Guard, Policy, _modes, _versions
from nanguard.backends.jax._public import supervisor
from nanguard.patching import patches

needs_hooks = pytest.mark.skipif(not _versions.RELEASES.at_least(0, 6), reason="JAX is too old")


@pytest.fixture
def probed_anew():
    """Takes off the hooks that earlier tests hold, and has the next guard probe its own."""

    def reset():
        gc.collect()
        of_jax = [each for each in patches._applications.values() if "jax" in each.patch.module]
        holders = [holder for each in of_jax for holder in each.holders.values()]
        for holder in holders:
            patches.release(holder)
        patches.remove_unheld()
        _modes.mode.cache_clear()
        supervisor._say_unhooked.cache_clear()
        return holders

    holders = reset()
    yield
    reset()
    Guard()._supervisor.hold(*holders)


def pretend_release(monkeypatch, installed):
    monkeypatch.setattr(_modes, "RELEASES", _versions.RELEASES._replace(installed=installed))


@pytest.fixture
def unhooked(probed_anew, monkeypatch):
    pretend_release(monkeypatch, "0.5.3")
    yield
    monkeypatch.undo()


def test_a_release_that_is_too_old_is_refused_by_name(probed_anew, monkeypatch):
    with monkeypatch.context() as patch:
        pretend_release(patch, "0.4.29")
        with pytest.raises(RuntimeError, match=re.escape("JAX 0.4.29") + r".*0\.4\.30 to"):
            Guard()


@needs_hooks
def test_a_newer_release_is_probed_in_any_context(probed_anew, monkeypatch):
    pretend_release(monkeypatch, "7.0.0")
    with jax.disable_jit():
        assert _modes.mode().why_unhooked is None
    _modes.mode.cache_clear()
    jax.eval_shape(lambda: _modes.mode() and None)
    assert _modes.mode().why_unhooked is None


@needs_hooks
@pytest.mark.parametrize("name", ["_pjit_call_impl_python", _versions.VJP])
def test_a_hook_that_does_not_fire_leaves_the_wrapper(probed_anew, name):
    locate = patches.Patch.locate

    def somewhere_else(patch, owner=None):
        elsewhere = types.SimpleNamespace(**{name: abs}), name
        return elsewhere if patch.target.endswith(f":{name}") else locate(patch, owner)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(patches.Patch, "locate", somewhere_else)
        assert "went past the hook" in _modes.mode().why_unhooked
    with pytest.raises(RuntimeError, match=r"cannot explain JAX.*fail their probes"):
        nanguard.explain(jnp.log, jnp.zeros(2))


def test_the_wrapper_makes_a_watched_skip_whole_and_says_once_what_it_lacks(unhooked, messages):
    guard = Guard()
    tx = guard.protect(optax.sgd(0.1, momentum=0.9))

    def step(params, opt_state, mean, x):
        params, opt_state, loss = make_step(tx)(params, opt_state, x)
        return params, opt_state, 0.5 * mean + x.mean(axis=0), loss

    watched = guard.watch(jax.jit(step, donate_argnums=(0, 1, 2)))
    runs = [
        train(watched, (weights(), tx.init(weights()), jnp.zeros(4)), b) for b in (SPOILED, CLEAN)
    ]
    assert_same(*runs)
    assert summary(guard) == [(1, "skip")]
    assert sum("protection alone" in each for each in messages()) == 1
    assert [each for each in patches.applied() if "jax" in each.module] == []


def test_the_wrapper_counts_a_step_of_vmap_once_and_can_end_a_script(unhooked):
    guard = Guard(Policy(patience=2))
    tx = guard.protect(optax.sgd(0.1))
    step = jax.jit(jax.vmap(lambda x: make_step(tx)(weights(), tx.init(weights()), x)[0]["w"]))
    lanes = np.stack([batch(0), batch(1, 3)])
    assert (step(lanes) == 0.5).all(axis=1).tolist() == [False, True]
    assert summary(guard) == [(0, "skip")]
    with pytest.raises(Exception, match="2 bad steps in a row"):
        jax.block_until_ready(step(lanes))
    assert summary(guard) == [(0, "skip"), (1, "raise")]


def test_probing_leaves_the_devices_to_the_script(run_script):
    done = run_script(
        "import os, jax\n"
        "os.environ['XLA_FLAGS'] = '--xla_force_host_platform_device_count=3'\n"
        "print(jax.device_count('cpu'))"
    )
    assert done.stdout == "3\n", done.stderr
