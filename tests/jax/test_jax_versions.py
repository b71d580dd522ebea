"""A JAX that cannot be guarded is refused by name, and can still be scanned."""

import gc
import re
import subprocess
import sys
import types

import jax
import pytest
from jax._src import pjit

from nanguard.backends.jax import Guard, _patches, _versions
from nanguard.patching import patches

SUPPORTED = "jax>=0.10.2,<0.13"
REFUSAL = f"JAX {re.escape(jax.__version__)}: .*{SUPPORTED}"

# Another release, as far as its number goes. It is changed as soon as JAX has defined it.
OTHER_RELEASE = """
import sys

class Renumber:
    def find_spec(self, name, *_):
        if name == "jax._src" and "jax.version" in sys.modules:
            sys.modules["jax"].__version__ = "0.99.0"
            sys.modules["jax"].__version_info__ = (0, 99, 0)

sys.meta_path.insert(0, Renumber())
import jax
"""


@pytest.fixture
def unhooked():
    """Takes off the hooks that earlier tests hold, and has the next guard check its own."""

    def reset():
        gc.collect()
        holders = [each for one in patches._applications.values() for each in one.holders.values()]
        for holder in holders:
            patches.release(holder)
        patches.remove_unheld()
        _patches._check_dispatch.cache_clear()
        _patches.check_gradient_hook.cache_clear()
        return holders

    holders = reset()
    yield
    reset()
    if holders:
        _patches.apply_hooks(*holders)


def watch_something():
    return Guard().watch(abs)


@pytest.mark.parametrize("version", [(0, 6, 2), (0, 10, 1), (0, 13, 0), (1, 0, 0)])
def test_versions_outside_the_range_are_refused(monkeypatch, version):
    monkeypatch.setattr(jax, "__version_info__", version)
    with pytest.raises(RuntimeError, match=REFUSAL), _versions.supported():
        pass


def test_a_hook_that_cannot_be_installed_is_refused(unhooked, monkeypatch):
    monkeypatch.delattr(pjit, "_run_python_pjit")
    with pytest.raises(RuntimeError, match=REFUSAL):
        watch_something()


@pytest.mark.parametrize("name", ["_pjit_call_impl_python", "vjp"])
def test_a_hook_that_does_not_fire_is_refused_every_time(unhooked, monkeypatch, name):
    locate = patches.Patch.locate

    def somewhere_else(patch, owner=None):
        elsewhere = types.SimpleNamespace(**{name: abs}), name
        return elsewhere if patch.target.endswith(f":{name}") else locate(patch, owner)

    monkeypatch.setattr(patches.Patch, "locate", somewhere_else)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"went past the hook.*{SUPPORTED}"):
            watch_something()


@pytest.mark.parametrize("tracing", [False, True], ids=["disable_jit", "tracing"])
def test_the_first_hooks_may_be_applied_in_any_context(unhooked, tracing):
    watched = []
    if tracing:
        jax.eval_shape(lambda: watched.append(watch_something()))
    else:
        with jax.disable_jit():
            watched.append(watch_something())
    assert watched[0](-1) == 1
    assert "jax._src.api:vjp" in [each.target for each in patches.applied()]


def test_another_release_is_scanned_but_not_guarded():
    script = f"""{OTHER_RELEASE}
import nanguard
print(nanguard.scan(jax.numpy.array([1.0, float("nan")])).nan)
from nanguard.backends.jax import Guard
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "1\n"
    assert re.search(f"RuntimeError: .*JAX 0.99.0: .*{SUPPORTED}", done.stderr)


def test_run_stops_at_the_import_of_another_release(run_script):
    done = run_script(f"{OTHER_RELEASE}print('unguarded')")
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search(f"JAX 0.99.0: .*{SUPPORTED}", done.stderr)


def test_checking_the_hooks_leaves_the_devices_to_the_script(run_script):
    done = run_script(
        "import jax\njax.config.update('jax_num_cpu_devices', 3)\nprint(jax.device_count('cpu'))"
    )
    assert done.stdout == "3\n", done.stderr
