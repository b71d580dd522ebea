"""Writes a small training script around a few lines, and checks the patch that it is offered."""

import re
import runpy
import subprocess
import textwrap
from pathlib import Path

import numpy as np

import nanguard

# `h` is learned, and small. `k` is data: 0.5, but for `trigger` in rows 1 and 4 of the second step.
_DATA = """\
import numpy
{imports}
rng = numpy.random.default_rng(0)
xs = rng.normal(size=(3, 6, 4)).astype("float32")
ks = numpy.full((3, 6, 1), 0.5, "float32")
ks[1, {rows}] = float("{trigger}")
start = rng.normal(0, 0.3, (4, 3)).astype("float32")
losses = []
"""
_FUNCTION = "def model(w, x, k):\n    h = x @ w\n{body}\n    return loss\n"
_LOOPS = {
    "numpy": """\
w = start
def step(x, k):
    loss = model(w, x, k)
    w[...] -= 1e-3 * numpy.tanh(loss)
    return loss
if guarded:
    from nanguard.backends.numpy import Guard
    step = Guard().protect(step, [w])
with numpy.errstate(all="ignore"):
    losses += [float(step(x, k)) for x, k in zip(xs, ks)]
""",
    "jax": """\
import optax
from jax import jit, value_and_grad
tx = optax.adam(1e-3)
@jit
def step(w, state, x, k):
    loss, gradient = value_and_grad(model)(w, x, k)
    updates, state = tx.update(gradient, state)
    return w + updates, state, loss
w, state = start, tx.init(start)
for x, k in zip(xs, ks):
    w, state, loss = step(w, state, x, k)
    losses.append(float(loss))
""",
    "tensorflow": """\
import keras
w, optimizer = tf.Variable(start), keras.optimizers.SGD(1e-3, clipvalue=1.0)
@tf.function(autograph=False)
def step(x, k):
    with tf.GradientTape() as tape:
        loss = model(w, x, k)
    optimizer.apply_gradients([(tape.gradient(loss, w), w)])
    return loss
losses += [float(step(x, k)) for x, k in zip(xs, ks)]
""",
    "torch": """\
w = torch.tensor(start, requires_grad=True)
optimizer = torch.optim.Adam([w], 1e-3)
{prepare}
for x, k in zip(torch.tensor(xs), torch.tensor(ks)):
{forward}
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.tolist())
w = w.detach().cpu()
""",
}
_EAGER_TENSORFLOW = """\
import keras
w, optimizer = tf.Variable(start), keras.optimizers.SGD(1e-3, clipvalue=1.0)
for x, k in zip(tf.constant(xs), tf.constant(ks)):
    with tf.GradientTape() as tape:
        h = x @ w
{body}
    optimizer.apply_gradients([(tape.gradient(loss, w), w)])
    losses.append(float(loss))
"""
_MODULE = (
    "class Model(torch.nn.Module):\n    def forward(self, w, x, k):\n        return model(w, x, k)"
)
IMPORTS = {
    "numpy": "import numpy as np",
    "jax": "import jax.numpy as jnp",
    "tensorflow": "import tensorflow as tf",
    "torch": "import torch\nimport torch.nn.functional as F\nfrom torch import nn",
}


def script(framework, body, trigger, *, where="function", imports="", rows="[1, 4]"):
    """The body may also stand in an eager framework's own "loop", or in a PyTorch "module"."""
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    text = _DATA.format(imports=f"{IMPORTS[framework]}\n{imports}", trigger=trigger, rows=rows)
    text += "" if where == "loop" else _FUNCTION.format(body=body)
    if framework == "tensorflow" and where == "loop":
        return text + _EAGER_TENSORFLOW.format(body=textwrap.indent(body, "    "))
    if framework != "torch":
        return text + _LOOPS[framework]
    forward = {
        "loop": f"    h = x @ w\n{body}",
        "function": "    loss = model(w, x, k)",
        "module": "    loss = Model()(w, x, k)",
    }
    return text + _LOOPS["torch"].format(prepare=_MODULE, forward=forward[where])


def run_guarded(path):
    incidents = []
    nanguard.install(on_incident=incidents.append)
    try:
        return incidents, runpy.run_path(str(path), {"guarded": True})
    finally:
        nanguard.uninstall()


def offered(text, name="train.py"):
    """The first incident's diagnosis, and the script's variables. It runs in the current folder."""
    raw = text.encode() if isinstance(text, str) else text
    Path(name).write_bytes(raw)
    incidents, variables = run_guarded(Path(name).absolute())
    assert Path(name).read_bytes() == raw
    return incidents[0].diagnosis, variables


def assert_cured(text, expected, name="train.py"):
    """The patch adds `expected`, applies, cures the run, and leaves its healthy first step be."""
    diagnosis, before = offered(text, name)
    assert diagnosis.patch, diagnosis
    added = "".join(re.findall(r"^\+(?!\+\+)(.*\n)", diagnosis.patch, re.MULTILINE))
    assert expected in added, diagnosis.patch
    subprocess.run(
        ["git", "apply"], input=diagnosis.patch.encode(errors="surrogateescape"), check=True
    )
    after = runpy.run_path(name, {"guarded": False})
    assert np.isfinite(after["losses"]).all() and np.isfinite(np.asarray(after["w"])).all()
    np.testing.assert_allclose(after["losses"][0], before["losses"][0], rtol=1e-3, atol=1e-6)
    return diagnosis.patch
