"""What to do about each cause, in each framework's terms."""

from __future__ import annotations

# What stands for each {placeholder} below.
_TERMS: dict[str, dict[str, str]] = {
    "torch": {
        "floor": "x.clamp(min=1e-12)",
        "clamp": "x.clamp(-1 + 1e-6, 1 - 1e-6)",
        "where": "torch.where",
        "log_softmax": "log_softmax, logsigmoid or cross_entropy on the logits",
        "stable": "torch.logsumexp, softmax or softplus",
        "impute": "torch.nan_to_num",
        "lowest": "torch.finfo(dtype).min",
        "ctc": "drop such samples, or pass zero_infinity=True",
    },
    "jax": {
        "floor": "jnp.maximum(x, 1e-12)",
        "clamp": "jnp.clip(x, -1 + 1e-6, 1 - 1e-6)",
        "where": "jnp.where",
        "log_softmax": "jax.nn.log_softmax or log_sigmoid on the logits",
        "stable": "jax.nn.logsumexp, softmax or softplus",
        "impute": "jnp.nan_to_num",
        "lowest": "jnp.finfo(dtype).min",
        "ctc": "drop such samples",
    },
    "tensorflow": {
        "floor": "tf.maximum(x, 1e-12)",
        "clamp": "tf.clip_by_value(x, -1 + 1e-6, 1 - 1e-6)",
        "where": "tf.where",
        "log_softmax": "tf.nn.log_softmax, or a loss with from_logits=True",
        "stable": "tf.reduce_logsumexp, tf.nn.softmax or tf.nn.softplus",
        "impute": "tf.where(tf.math.is_finite(x), x, 0.0)",
        "lowest": "dtype.min",
        "ctc": "drop such samples, or downsample the frames less",
    },
    "dynet": {
        "floor": "x + 1e-12",
        "clamp": "x * (1 - 1e-6)",
        "where": "a Python `if`",
        "log_softmax": "dy.log_softmax, dy.pickneglogsoftmax or dy.log_sigmoid on the scores",
        "stable": "dy.logsumexp_dim or dy.pickneglogsoftmax",
        "impute": "np.nan_to_num",
        "lowest": "-1e30",
        "clip": "keep clipping on (trainer.set_clip_threshold): the guard then clips such a norm",
        "ctc": "drop such samples",
    },
    "numpy": {
        "floor": "np.maximum(x, 1e-12)",
        "clamp": "np.clip(x, -1, 1)",
        "where": "np.where",
        "log_softmax": "scipy.special.log_softmax or log_expit on the logits",
        "stable": "np.logaddexp, or subtract the row's maximum before exp",
        "impute": "np.nan_to_num",
        "lowest": "np.finfo(dtype).min",
        "ctc": "drop such samples",
    },
}

_NOT_THE_RATE = "; the learning rate is not the cause"

FIXES = {
    "bad-input": "drop or impute such samples where the data is loaded ({impute})" + _NOT_THE_RATE,
    "bad-parameter": "check how it was initialised or loaded (missing checkpoint keys, "
    "uninitialised memory); `nanguard scan` finds the last clean checkpoint",
    "every-row": "no one sample is at fault, since every row is affected: look at what made the "
    "batch, such as a running normaliser, a division by a spread of 0, or a carried state",
    "no-row": "if it is data, drop or impute such samples where they are loaded; if it is kept "
    "from step to step, as momentum or a running statistic is, an earlier step has spoilt it",
    "state": "it was loaded that way, or an earlier step has spoilt it; update running "
    "statistics and momentum only from finite values",
    "written": "look for what writes the weights besides the guarded update: an update by hand, "
    "a projection, an average, or a checkpoint that was loaded since",
    "domain": "keep the argument inside the domain, as with {floor}, or find what made it negative",
    "unit-interval": "keep the argument strictly inside (-1, 1), as with {clamp}",
    "bounds": "keep the argument strictly inside the domain, by a margin of about 1e-6",
    "epsilon": "add an epsilon under the root, as in sqrt(sum(x * x) + 1e-12), or leave out "
    "constant and duplicate samples",
    "constant": "check the constants and hyperparameters on this line",
    "index": "check the labels and ids against the number of classes or rows" + _NOT_THE_RATE,
    "matrix": "add a small multiple of the identity to the matrix, or compute it in float64",
    "singularity": "keep the argument away from 0, as with {floor}",
    "division": "keep the denominator away from 0, as with {floor}",
    "log-probability": "if this is a probability, use {log_softmax}, and check that every label "
    "has a class; otherwise keep it above 0, as with {floor}",
    "overflow": "normalise the inputs or bound the operands, or compute this in a wider dtype",
    "exp": "use a stable form ({stable}), or bound the argument; look for inputs out of scale",
    "half": "compute this in float32 or bfloat16, or scale its inputs down",
    "norm-overflow": "look for inputs out of scale or an exploding recurrence; {clip}",
    "empty-reduction": "skip the term when nothing is selected, or divide the sum by a count of "
    "at least 1" + _NOT_THE_RATE,
    "all-masked": "drop empty samples, leave one position of each row unmasked, or mask with "
    "{lowest} instead of -inf" + _NOT_THE_RATE,
    "masked-branch": "make the input safe before the operation, with a second {where}; masking "
    "the result does not mask its derivative",
    "finite-mask": "mask with {lowest} instead of -inf, or use integer labels",
    "zero-times-inf": "select with {where} instead of multiplying by a mask: 0 * inf is NaN",
    "infeasible": "check that no target is among the masked classes" + _NOT_THE_RATE,
    "ctc": "{ctc}" + _NOT_THE_RATE,
    "divergence": "lower the learning rate, lengthen the warm-up or clip gradients",
    "optimizer": "check the optimizer's settings and schedule; with float16 weights use an epsilon "
    "of 1e-4 or more, or keep the weights in float32",
    "rate": "check the schedule: past its last step it may take a root of a negative number",
    "backend": "the library or device is at fault: run this operation elsewhere, and confirm it "
    "with nanguard.compare" + _NOT_THE_RATE,
    "stale-memory": "use dy.affine_transform([b, W, x]) instead of W * x + b: it does not read "
    "memory left by an earlier graph" + _NOT_THE_RATE,
    "unseen": "to see where it is born, trace the steps as they run: nanguard run --trace SCRIPT",
    "transient": "the step may depend on state or randomness that a replay cannot restore; if it "
    "does not, suspect a race or the device, which `nanguard doctor` tests",
}


def fix_for(framework: str, remedy: str) -> str | None:
    template = FIXES.get(remedy)
    clip = f"clip with nanguard.backends.{framework}.clip_by_global_norm, which cannot overflow"
    return template and template.format_map({"clip": clip, **_TERMS[framework]})
