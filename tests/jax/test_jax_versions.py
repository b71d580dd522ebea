"""A JAX that cannot be guarded is refused by name, and can still be scanned."""

import re
import subprocess
import sys

import jax
import pytest
from jax._src import api, pjit

from nanguard.backends.jax import Guard, _calls, _gradients, _internals, _versions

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
def unhooked(monkeypatch):
    """Has the next guard install its hooks again, and takes those out afterwards."""
    Guard()
    for module in (_calls, _gradients):
        monkeypatch.setattr(module, "install", module.install.__wrapped__)
    for owner, name in [
        (pjit, "_pjit_call_impl_python"),
        (pjit, "_run_python_pjit"),
        (jax.stages.Traced, "lower"),
        (jax.stages.Lowered, "compile"),
    ]:
        monkeypatch.setattr(owner, name, getattr(owner, name).__wrapped__)
    monkeypatch.setattr(api, "vjp", api.vjp.args[0])


@pytest.mark.parametrize("version", [(0, 6, 2), (0, 10, 1), (0, 13, 0), (1, 0, 0)])
def test_versions_outside_the_range_are_refused(monkeypatch, version):
    monkeypatch.setattr(jax, "__version_info__", version)
    with pytest.raises(RuntimeError, match=REFUSAL), _versions.supported():
        pass


def test_a_hook_that_cannot_be_installed_is_refused(unhooked, monkeypatch):
    monkeypatch.delattr(pjit, "_run_python_pjit")
    with pytest.raises(RuntimeError, match=REFUSAL):
        Guard()


@pytest.mark.parametrize(
    ("module", "name"), [(pjit, "_pjit_call_impl_python"), (api, "vjp")], ids=["jit", "grad"]
)
def test_a_hook_that_does_not_fire_is_refused_every_time(unhooked, monkeypatch, module, name):
    class Ignoring:
        def __getattr__(self, attribute):
            return getattr(module, attribute)

        def __setattr__(self, attribute, value):
            if attribute != name:
                setattr(module, attribute, value)

    monkeypatch.setattr(_internals, module.__name__.rpartition(".")[2], Ignoring())
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"went past the hook.*{SUPPORTED}"):
            Guard()


def test_the_first_guard_may_be_made_in_any_context(unhooked):
    guards = []
    with jax.disable_jit():
        guards.append(Guard())
    jax.eval_shape(lambda: guards.append(Guard()))
    assert len(guards) == 2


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
