"""A fault in the user's code gets a patch that cures it, and bad data gets none."""

import importlib
import math
import textwrap

import numpy as np
import pytest
from patching import IMPORTS, assert_cured, offered, script

from nanguard.core.scan import to_numpy
from nanguard.remedies.source import Source
from nanguard.remedies.spelling import _WORDS, Spelling
from nanguard.remedies.syntax import Syntax

pytestmark = pytest.mark.explains

WORDS = {
    "numpy": {"xp": "np", "sum": "np.sum", "mean": "np.mean"},
    "jax": {"xp": "jnp", "sum": "jnp.sum", "mean": "jnp.mean"},
    "torch": {"xp": "torch", "sum": "torch.sum", "mean": "torch.mean"},
    "tensorflow": {"xp": "tf.math", "sum": "tf.reduce_sum", "mean": "tf.reduce_mean"},
}
CONVERTERS = {
    "numpy": "numpy.asarray",
    "jax": "jax.numpy.asarray",
    "torch": "torch.tensor",
    "tensorflow": "tensorflow.constant",
}


@pytest.fixture
def write(adapter, tmp_path, monkeypatch):
    if adapter not in IMPORTS:
        pytest.skip("this framework is offered no patches")
    if adapter == "jax" and importlib.import_module("jax").__version_info__ < (0, 9):
        pytest.skip("this release does not show the function behind a jitted call")
    monkeypatch.chdir(tmp_path)
    return lambda body, *args, **kw: script(adapter, body.format(**WORDS[adapter]), *args, **kw)


def test_a_nan_that_moves_is_followed_to_the_next_line(write):
    body = """
        u = h * h * k
        ratio = u / {sum}(u, 1)[:, None]
        loss = {mean}(ratio * {xp}.log(ratio))
    """
    patch = assert_cured(write(body, 0), "1e-8")
    assert patch.count("\n-    ") == 2


def test_a_stable_form_is_preferred(write):
    body = """
        growth = {xp}.exp(h * k)
        loss = {mean}({xp}.log(1 + growth))
    """
    text = write(body, 1e4)
    assert_cured(text, "logaddexp(0, h * k)" if "Guard" in text else "softplus(h * k)")


def test_the_loop_of_an_eager_script_is_patched(adapter, write):
    if adapter not in ("torch", "tensorflow"):
        pytest.skip("its step is a function")
    body = """
        squared = {sum}(h * h * k, 1)
        loss = {mean}({xp}.sqrt(squared))
    """
    assert_cured(write(body, 0, where="loop"), "1e-12")


def test_the_log_of_a_magnitude_of_data_gets_a_floor(write):
    assert_cured(write("loss = {mean}((h - {xp}.log({xp}.square(5 * k))) ** 2)", 0), "1e-12")


def test_data_outside_the_domain_gets_no_patch(write):
    diagnosis, _ = offered(write("loss = {mean}((h - {xp}.log(k)) ** 2)", -9999))
    assert (diagnosis.cause, diagnosis.patch) == ("domain", None)


def test_every_word_means_what_it_does_in_numpy(adapter, write):
    reference = spell_all("numpy", "import numpy as np", np.asarray)
    assert reference["softplus"][0, 0] == pytest.approx(math.log1p(math.exp(0.25)))
    assert reference["count"] == 4 and reference["logsumexp"].shape == (2, 1)
    has_ops = adapter == "tensorflow" and hasattr(importlib.import_module("keras"), "ops")
    files = [IMPORTS[adapter], *["import keras"] * has_ops]
    module, _, function = CONVERTERS[adapter].rpartition(".")
    for imports in files:
        words = spell_all(adapter, imports, getattr(importlib.import_module(module), function))
        for word, value in words.items():
            np.testing.assert_allclose(value, reference[word], rtol=1e-3, err_msg=word)


def spell_all(framework, imports, convert):
    spelling = Spelling(framework, Syntax(Source("train.py", imports)))
    names = {"x": convert(np.array([[0.25, 2.0], [1.0, 3.0]], np.float32))}
    exec(f"{imports}\n{'import jax' * (framework == 'jax')}", names)
    pieces = {"x": "x", "low": "0.5", "high": "1.5", "test": "x > 1", "other": "1.0", "axis": "1"}
    found = {}
    for word in _WORDS["numpy"].keys() - {"axis", "keep"}:
        options = spelling.options("1", "True")
        value = eval(spelling.write(word, options, "float32", **pieces), names)
        found[word] = np.asarray(value if isinstance(value, int) else to_numpy(value), float)
    found["var"] /= 2 if framework == "torch" else 1  # which is unbiased, like its std
    return found


def test_a_method_that_autograph_has_converted_is_patched(adapter, write):
    if adapter != "tensorflow":
        pytest.skip("it has no AutoGraph")
    head, step = write("loss = {mean}({xp}.sqrt(h * h * k))", 0).split(
        "@tf.function(autograph=False)"
    )
    step, loop = step.replace("step(x", "step(self, x", 1).split("losses +=")
    method = textwrap.indent(f"@tf.function{step}", "    ")
    text = (
        f"{head}class Trainer:\n{method}trainer = Trainer()\nstep = trainer.step\nlosses +={loop}"
    )
    assert_cured(text, "1e-12")
