"""Writes a random model with harmless masks and one planted fault, in any framework's words."""

import re
from typing import NamedTuple

import numpy as np

ROWS, WIDTH = 7, 5


class Fault(NamedTuple):
    """`u` is `k` times a learned positive factor. `k` is 0.2, but for `trigger` in the bad rows."""

    code: str
    trigger: float
    cause: str
    in_derivative: bool = False


FAULTS = {
    "log-zero": Fault("log(u)", 0, "singularity"),
    "log-negative": Fault("log(u)", -1, "domain"),
    "log1p": Fault("log1p(u)", -5, "domain"),
    "sqrt-negative": Fault("sqrt(u)", -1, "domain"),
    "sqrt-zero": Fault("sqrt(u)", 0, "singularity", True),
    "pow-negative": Fault("pow(u, 0.7)", -1, "domain"),
    "pow-zero": Fault("pow(u, 0.7)", 0, "singularity", True),
    "pow-huge": Fault("pow(u, 3.0)", 1e15, "overflow"),
    "acos": Fault("acos(u)", 5, "domain"),
    "asin": Fault("asin(u)", -5, "domain"),
    "atanh": Fault("atanh(u)", 5, "domain"),
    "acosh": Fault("acosh(u + 1.0)", -5, "domain"),
    "divide": Fault("div(h, u)", 0, "singularity"),
    "zero-by-zero": Fault("div(u, u)", 0, "singularity"),
    "exp": Fault("exp(u)", 1000, "overflow"),
    "sinh": Fault("sinh(u)", 1000, "overflow"),
    "product": Fault("mul(u, u)", 1e25, "overflow"),
    "input-nan": Fault("u", np.nan, "bad-input"),
    "input-inf": Fault("u", np.inf, "bad-input"),
    "hidden-root": Fault("where(u > 0, pow(u, 0.7), zero)", -1, "masked-branch", True),
    "hidden-zero": Fault("where(u > 0, pow(u, 0.7), zero)", 0, "masked-branch", True),
    "hidden-log": Fault("where(u > 0, log(u), zero)", 0, "masked-branch", True),
    "hidden-exp": Fault("where(u < 20, exp(u), u)", 1000, "masked-branch", True),
    "all-masked": Fault("softmax(where(k > 0, h, minus_inf))", 0, "all-masked"),
    "empty-mean": Fault("rowsum(h * k) / rowsum(k)", 0, "empty-reduction"),
}

LAYERS = (
    "h = tanh(dense(h, w[{index}]))",
    "h = h + tanh(dense(h, w[{index}]))",
    "h = h + softmax(dense(h, w[{index}]) + mask)",
    "h = h + softmax(dense(h, w[{index}]) + log(visible))",
    "h = h + where(gaps > -1e9, gaps, zero)",
)
MASKING = 2


class Dialect(NamedTuple):
    prelude: str
    words: dict  # templates; `None` where the framework has no such operation
    differentiate: str
    prefix: str  # for functions that are not among `words`
    constant: str
    batch: str = ""


_ARC = {name: f"arc{name[1:]}" for name in ("acos", "asin", "atanh", "acosh")}
_OPERATORS = {"dense": "({} @ {})", "pow": "{} ** {}", "div": "{} / {}", "mul": "{} * {}"}

DIALECTS = {
    "numpy": Dialect(
        "import numpy as np\nfrom scipy.special import softmax",
        {**_OPERATORS, **{k: f"np.{v}({{}})" for k, v in _ARC.items()}}
        | {"softmax": "softmax({}, axis=1)", "rowsum": "({}).sum(1, keepdims=True)"},
        "return model(w, x, k, gaps)",
        "np",
        "{}",
    ),
    "torch": Dialect(
        "import torch",
        _OPERATORS | {"softmax": "({}).softmax(1)", "rowsum": "({}).sum(1, keepdim=True)"},
        "w = [each.requires_grad_() for each in w]; model(w, x, k, gaps).backward()",
        "torch",
        "torch.tensor({})",
    ),
    "jax": Dialect(
        "import jax\nimport jax.numpy as jnp",
        {**_OPERATORS, **{k: f"jnp.{v}({{}})" for k, v in _ARC.items()}}
        | {"softmax": "jax.nn.softmax({})", "rowsum": "({}).sum(1, keepdims=True)"},
        "return jax.value_and_grad(model)(w, x, k, gaps)",
        "jnp",
        "jnp.asarray({})",
    ),
    "tensorflow": Dialect(
        "import tensorflow as tf",
        _OPERATORS
        | {"softmax": "tf.nn.softmax({})", "rowsum": "tf.reduce_sum({}, 1, keepdims=True)"}
        | {"where": "tf.where({}, {}, {})", "mean": "tf.reduce_mean({})"},
        "w = [tf.Variable(each) for each in w]\n"
        "    with tf.GradientTape() as tape:\n"
        "        loss = model(w, x, k, gaps)\n"
        "    tape.gradient(loss, w)",
        "tf.math",
        "tf.constant({})",
    ),
    "dynet": Dialect(
        "import dynet as dy",
        {"dense": "({1} * {0})", "pow": "dy.pow({}, dy.scalarInput({}))", "div": "dy.cdiv({}, {})"}
        | {"mul": "dy.cmult({}, {})", "mean": "dy.mean_batches(dy.mean_elems({}))"}
        | dict.fromkeys(("where", "rowsum", "log1p")),
        "collection = dy.ParameterCollection()\n"
        "    w = [collection.parameters_from_numpy(each.npvalue()) for each in w]\n"
        "    loss = model(w, x, k, gaps); loss.backward(); return loss",
        "dy",
        "dy.inputTensor({})",
        "dy.inputTensor({}.T, batched=True)",
    ),
}

_CALL = re.compile(r"(?<![\w.])([a-z][a-z0-9]*)\(([^()]*)\)")


def translate(code, dialect):
    """None if the framework lacks one of the operations."""
    while match := _CALL.search(code):
        name, arguments = match.groups()
        template = dialect.words.get(name, f"{dialect.prefix}.{name}({arguments})")
        if template is None:
            return None
        # Innermost calls go first, and hide their brackets and commas from the outer ones.
        done = template.format(*arguments.split(", ")).translate(str.maketrans("(),", "\1\2\3"))
        code = code[: match.start()] + done + code[match.end() :]
    return code.translate(str.maketrans("\1\2\3", "(),"))


class Planted(NamedTuple):
    source: str
    line: int
    rows: list


def plant(framework, fault, rng):
    """The module's `step()` computes the loss and its gradients. None where it cannot be said."""
    dialect = DIALECTS[framework]
    planted = translate(f"extra = {fault.code}", dialect)
    if planted is None or (fault.in_derivative and framework == "numpy"):
        return None
    choices = [MASKING, *rng.integers(len(LAYERS), size=rng.integers(1, 4))]
    layers = [LAYERS[each].format(index=i) for i, each in enumerate(rng.permutation(choices))]
    if framework == "dynet":  # its log(0) is NaN on Arm, and so no harmless mask
        layers = [each for each in layers if "log(" not in each]
    body = [line for each in ["h = dense(x, w[4])", *layers] if (line := translate(each, dialect))]
    place = int(rng.integers(1, len(body) + 1))
    scaling = [
        translate(each, dialect) for each in ("factor = tanh(h) + 1.5", "u = mul(k, factor)")
    ]
    body[place:place] = [*scaling, planted, "h = h + extra"]
    rows = sorted(rng.choice(ROWS, rng.integers(1, 3), replace=False).tolist())
    constant, batch = dialect.constant.format, (dialect.batch or dialect.constant).format
    lines = f"""import numpy as np
{dialect.prelude}
rng = np.random.default_rng({rng.integers(1000)})
def floats(values): return np.asarray(values, np.float32)
data = floats(rng.normal(size=(3, {ROWS}, {WIDTH})))
data[1], data[2][rng.random(data[2].shape) < 0.3] = 0.2, np.nan
data[1, {rows}] = float("{fault.trigger}")
def model(w, x, k, gaps):
    zero, minus_inf = 0.0, -np.inf
    mask = {constant("floats([0, 0, -np.inf, 0, -np.inf])")}
    visible = {constant("floats([1, 0, 1, 1, 0])")}""".splitlines()
    line = len(lines) + place + 3
    lines += [f"    {each}" for each in [*body, translate("return mean(mul(h, h))", dialect)]]
    lines += f"""def step():
    {"dy.renew_cg()" if framework == "dynet" else ""}
    x, k, gaps = [{batch("each")} for each in data]
    w = [{constant("floats(each)")} for each in 0.4 * rng.normal(size=(5, {WIDTH}, {WIDTH}))]
    {dialect.differentiate}""".splitlines()
    return Planted("\n".join(lines) + "\n", line, rows)
