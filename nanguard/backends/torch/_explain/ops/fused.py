"""Fused operators. Where one gives NaN or Inf, it is recorded as the steps that it stands for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from nanguard.backends.torch._explain.ops.call import OpCall, measurable
from nanguard.core.scan import measure
from nanguard.diagnosis.ctc import find_infeasible
from nanguard.diagnosis.trace import Finding, Record

_NONE, _MEAN = 0, 1  # ATen's numbers for `reduction`

Split = Callable[[OpCall, list[torch.Tensor]], "Record | None"]


def record_steps(call: OpCall, outputs: list[torch.Tensor]) -> Record | None:
    """The last of the steps, which yields the first of `outputs`; None if there is no need."""
    split = _SPLITS.get(call.spec.key) or _SPLITS.get(call.spec.op)
    if split is None or measurable(outputs[0]) is not outputs[0]:
        return None
    return split(call, outputs)


def _ctc(call: OpCall, outputs: list[torch.Tensor]) -> Record:
    # The second output, the table of partial alignments, is full of -inf by design.
    record = call.record("ctc", call.inputs, call.operands, outputs[:1])
    call.trace.batch_size = len(outputs[0])
    if record.outputs[0].stats.posinf:
        targets = call.arguments["targets"]
        frames, counts = (
            torch.as_tensor(call.arguments[name]).tolist()
            for name in ("input_lengths", "target_lengths")
        )
        rows = targets.split(counts) if targets.dim() == 1 else targets
        labels = [row[:count].tolist() for row, count in zip(rows, counts, strict=True)]
        record.finding = find_infeasible(labels, frames)
    return record


def _attention(call: OpCall, outputs: list[torch.Tensor]) -> Record:
    # A mask's -inf matters only where it leaves a row empty, and these kernels give zeros there.
    kept = [
        index
        for index, (name, value) in enumerate(zip(call.names, call.inputs, strict=True))
        if not name.startswith("attn_") or value.stats.nan or value.stats.posinf
    ]
    inputs, operands = ([each[index] for index in kept] for each in (call.inputs, call.operands))
    return call.record("attention", inputs, operands, outputs[:1])


def _negative_log_likelihood(call: OpCall, outputs: list[torch.Tensor]) -> Record | None:
    """Only the target's score counts, so the -inf of other classes must not take the blame."""
    if measure(outputs[0]).finite:
        return None
    maker = call.value("self").producer
    if maker is not None and (maker.op, maker.site) == ("log_softmax", call.place.site):
        call.spec = replace(call.spec, name="cross_entropy")
    scores, target = call.arguments["self"], call.arguments["target"]
    axis = min(1, scores.dim() - 1)
    ignored = target == call.arguments["ignore_index"]
    index = target.masked_fill(ignored, 0).reshape(*ignored.shape[:axis], 1, *ignored.shape[1:])

    def pick(array: torch.Tensor) -> torch.Tensor:
        chosen = array.gather(axis, index.to(array.device)).reshape(ignored.shape)
        return chosen.masked_fill(ignored.to(array.device), 0)

    def remap(arrays: list[np.ndarray | None]) -> list[np.ndarray]:
        return [pick(torch.tensor(arrays[0], device="cpu")).numpy()]

    picked = pick(scores)
    sources = [call.value("self"), call.value("target")]
    record = call.record("gather", sources, [scores, target], [picked], remap=remap)
    factor, factor_value = -1.0, call.trace.leaf(-1.0, "constant")
    if "weight" in call.names:
        factor = -call.arguments["weight"][index.reshape(ignored.shape)].masked_fill(ignored, 0)
        sources = [call.value("weight"), call.value("target")]
        factor_value = call.record("other", sources, [None, None], [factor]).outputs[0]
    terms = picked * factor
    record = call.record("mul", [*record.outputs, factor_value], [picked, factor], [terms])
    record = _reduce(call, record, terms, outputs[0])
    if call.arguments["reduction"] == _MEAN and outputs[1] == 0 and measure(terms).finite:
        detail = _nothing_to_average(target.numel(), int(ignored.sum()))
        record.finding = Finding("empty-reduction", detail)
    return record


def _nothing_to_average(targets: int, ignored: int) -> str:
    if not targets:
        return "the mean is over no samples"
    if ignored == targets:
        return f"all {targets} targets equal ignore_index, so the mean is over nothing"
    return "every target's class has weight 0, so the mean is over nothing"


def _pointwise_loss(call: OpCall, outputs: list[torch.Tensor]) -> Record | None:
    if measure(outputs[0]).finite:
        return None
    terms = call.func(**{**call.arguments, "reduction": _NONE})
    record = call.record("elementwise", call.inputs, call.operands, [terms])
    return _reduce(call, record, terms, outputs[0])


def _reduce(call: OpCall, record: Record, terms: torch.Tensor, result: torch.Tensor) -> Record:
    op = {_NONE: "reshape", _MEAN: "mean"}.get(call.arguments["reduction"], "sum")
    return call.record(op, record.outputs, [terms], [result])


def _product_plus_mask(call: OpCall, outputs: list[torch.Tensor]) -> Record | None:
    """Attention adds its mask inside the product of queries and keys."""
    if call.inputs[2].marks is None:
        return None
    left, right, bias = call.operands
    product = (left @ right) * call.arguments["alpha"]
    record = call.record("matmul", call.inputs[:2], [left, right], [product])
    if call.arguments["beta"] == 0:
        return call.record("reshape", record.outputs, [product], outputs)
    return call.record("add", [*record.outputs, call.inputs[2]], [product, bias], outputs)


def _sum_with(op: str, combine: Callable[..., torch.Tensor]) -> Split:
    def split(call: OpCall, outputs: list[torch.Tensor]) -> Record | None:
        if len(call.inputs) != 3 or measure(outputs[0]).finite:
            return None
        base, *pair = call.operands
        if any(each is None for each in pair):
            return None
        term = combine(*pair)
        record = call.record(op, call.inputs[1:], pair, [term])
        return call.record("add", [call.inputs[0], *record.outputs], [base, term], outputs)

    return split


def _batch_norm(call: OpCall, outputs: list[torch.Tensor]) -> Record | None:
    """In training the running statistics are results, not operands."""
    if not updates_statistics(call):
        return None
    kept = [index for index, name in enumerate(call.names) if not name.startswith("running_")]
    inputs = [call.inputs[index] for index in kept]
    return call.record("normalize", inputs, [None] * len(inputs), outputs)


def updates_statistics(call: OpCall) -> bool:
    """No schema says that batch normalisation writes to these arguments."""
    training = call.arguments.get("training", "with_update" in call.spec.key)
    return call.spec.name == "batch_norm" and training and "running_mean" in call.names


def _selection(call: OpCall, outputs: list[torch.Tensor]) -> Record | None:
    """`sort` and `topk` move elements, to places that their second output tells."""
    if call.inputs[0].marks is None or not outputs[1].dim():
        return None
    axis, indices = call.arguments["dim"], outputs[1].to("cpu", copy=True).numpy()

    def remap(arrays: list[np.ndarray | None]) -> list[np.ndarray]:
        return [np.take_along_axis(np.asarray(arrays[0]), indices, axis)]

    return call.record("gather", call.inputs, call.operands, outputs[:1], remap=remap)


def _sign_check(call: OpCall, outputs: list[torch.Tensor]) -> Record | None:
    """`logdet` selects a literal NaN where the determinant is negative."""
    literal, maker = call.inputs[0], call.inputs[1].producer
    if not literal.stats.nan or maker is None or maker.op != "logdet":
        return None
    call.spec = replace(call.spec, name="logdet")
    return call.record("logdet", maker.inputs, [None], outputs)


_POINTWISE_LOSSES = (
    "mse_loss",
    "smooth_l1_loss",
    "huber_loss",
    "soft_margin_loss",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
)
_SPLITS: dict[str, Split] = {
    "ctc": _ctc,
    "attention": _attention,
    "cross_entropy": _negative_log_likelihood,
    "normalize": _batch_norm,
    "where": _sign_check,
    "addcdiv": _sum_with("div", torch.div),
    "addcmul": _sum_with("mul", torch.mul),
    **dict.fromkeys(("addmm", "baddbmm"), _product_plus_mask),
    **dict.fromkeys(("sort", "topk"), _selection),
    **dict.fromkeys(_POINTWISE_LOSSES, _pointwise_loss),
}
