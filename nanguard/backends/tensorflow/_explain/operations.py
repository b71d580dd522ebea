"""TensorFlow's operations in the neutral vocabulary, alike for eager code and for graphs."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from nanguard.backends.tensorflow._internals import recording as internals
from nanguard.core.sites import Site
from nanguard.diagnosis import vocabulary
from nanguard.diagnosis.ctc import find_infeasible
from nanguard.diagnosis.trace import Finding, Record, Remap, Trace, Value

_RANDOM = "RandomUniform RandomUniformInt RandomStandardNormal TruncatedNormal RandomGamma"
_OP_TYPES = {
    "add": "Add AddV2 BiasAdd",
    "mul": "Mul MulNoNan",
    "div": "Div RealDiv FloorDiv TruncateDiv DivNoNan Xdivy",
    "mod": "Mod FloorMod TruncateMod",
    "reciprocal": "Reciprocal Inv",
    "where": "Select SelectV2",
    "add_n": "AddN",
    "erfinv": "Erfinv Ndtri",
    "elementwise": "Abs Sign Floor Ceil Round Rint Sin Cos Atan Asinh Tanh Sigmoid Erf Erfc Relu "
    "Relu6 LeakyRelu Elu Selu Softplus Softsign Maximum Minimum ClipByValue SquaredDifference "
    "Xlog1py Polygamma Igamma Igammac Betainc Zeta BesselI0 BesselI1 BesselI0e BesselI1e Complex "
    "ComplexAbs Real Imag Conj Angle Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd "
    "LogicalOr LogicalNot IsNan IsInf IsFinite SqrtGrad RsqrtGrad ReciprocalGrad InvGrad TanhGrad "
    "SigmoidGrad ReluGrad Relu6Grad LeakyReluGrad EluGrad SeluGrad SoftplusGrad SoftsignGrad",
    "reshape": "Reshape Identity Squeeze ExpandDims StopGradient PreventGradient Snapshot DeepCopy "
    "EnsureShape CheckNumerics CheckNumericsV2 PlaceholderWithDefault",
    "transpose": "Transpose ConjugateTranspose",
    "gather": "Gather GatherV2 GatherNd ResourceGather ResourceGatherNd",
    "move": "StridedSlice StridedSliceGrad Slice Concat ConcatV2 Pack Unpack Split SplitV Pad "
    "MirrorPad Tile BroadcastTo Fill ReverseV2 ReverseSequence Roll ScatterNd TensorScatterUpdate "
    "DynamicStitch DynamicPartition Diag DiagPart MatrixDiagV3 MatrixDiagPartV3 MatrixSetDiagV3 "
    "MatrixBandPart SpaceToDepth DepthToSpace SpaceToBatchND BatchToSpaceND IdentityN PadV2",
    "sum": "Sum Any All SegmentSum UnsortedSegmentSum",
    "prod": "Cumprod",
    "max": "Max Min ArgMax ArgMin",
    "norm": "EuclideanNorm",
    "matmul": "MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3 Einsum SparseTensorDenseMatMul Conv "
    "Conv2D Conv3D DepthwiseConv2dNative Conv2DBackpropInput Conv2DBackpropFilter "
    "Conv3DBackpropInputV2 Conv3DBackpropFilterV2",
    "normalize": "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 LRN",
    "cross_entropy": "SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits",
    "ctc": "CTCLoss CTCLossV2",
    "log_softmax": "LogSoftmax",
    "solve": "MatrixInverse MatrixSolve MatrixSolveLs MatrixTriangularSolve",
    "logdet": "LogMatrixDeterminant",
    "decomposition": "Svd Qr Eig SelfAdjointEigV2 Lu MatrixSquareRoot",
    "constant": "Shape ShapeN Size Rank Range ZerosLike OnesLike BroadcastGradientArgs "
    f"ConcatOffset StatelessRandomUniformV2 StatelessRandomNormalV2 {_RANDOM}",
}
_NEUTRAL = {op_type: op for op, op_types in _OP_TYPES.items() for op_type in op_types.split()}
_NEUTRAL |= {op.capitalize(): op for op in vocabulary.ALL if op.capitalize() not in _NEUTRAL}
_STATEFUL_RANDOM = frozenset(f"{_RANDOM} RandomShuffle RandomPoissonV2 Multinomial".split())
_FAMILIAR = {
    "Mul": "multiply",
    "Sub": "subtract",
    "RealDiv": "divide",
    "MatMul": "matmul",
    "BatchMatMulV2": "matmul",
    "Select": "where",
    "SelectV2": "where",
    **{each: f"reduce_{each.lower()}" for each in ("Sum", "Mean", "Prod", "Max", "Min")},
}
# Functions that TensorFlow builds from several operations, of which the user wrote none.
_COMPOSITES = frozenset(
    "norm global_norm std reduce_std reduce_variance logsumexp reduce_logsumexp embedding_lookup "
    "softmax_cross_entropy_with_logits".split()
)
# Arguments that say how to operate. They are no data, and carry no batch axis.
_SETTINGS = frozenset(
    "shape axis perm begin end strides size reduction_indices dimension dim dims multiples "
    "paddings split_dim concat_dim size_splits depth k num_segments shift input_sizes condition "
    "filter_sizes block_shape crops num_lower num_upper num_rows num_cols reserve_space_3".split()
)


class OpCall(NamedTuple):
    """An operation that has run. An array that could not be had is None."""

    op_type: str
    attributes: dict[str, Any]
    inputs: Sequence[Any]
    outputs: Sequence[Any]


class Place(NamedTuple):
    """Where in the program, and in the step, an operation ran."""

    phase: str
    site: Site | None = None
    module: str | None = None
    forward: Record | None = None
    name: str | None = None  # where the operation stands for a function of the user's


def add_call(trace: Trace, call: OpCall, place: Place, value_at: Callable[[int], Value]) -> Record:
    """Records a call. `value_at` gives the value of the input at a position."""
    op = _neutral_op(call)
    positions = [] if op == "constant" else _data_positions(call)
    inputs = [value_at(position) for position in positions]
    record = trace.record(
        op,
        inputs,
        [call.inputs[position] for position in positions],
        call.outputs,
        name=place.name or _composite(place) or familiar_name(call.op_type),
        phase=place.phase,
        site=place.site,
        module=place.module,
        forward=place.forward,
        axes=_axes(op, call),
    )
    if op in ("move", "gather") and record.outputs[0].dtype is not None:
        record.remap = _remap(call, positions)
    if not record.finite:
        record.finding = _finding(record, call)
    if call.op_type in _STATEFUL_RANDOM:
        trace.inexact = trace.inexact or "which drew other random numbers"
    return record


def add_opaque(
    trace: Trace, inputs: Sequence[Value], outputs: Sequence[Any], place: Place
) -> Record:
    """Records only that the outputs came from the inputs, somehow."""
    return trace.record("other", inputs, [None] * len(inputs), outputs, **place._asdict())


def holds_numbers(dtype: tf.DType) -> bool:
    return dtype not in (tf.resource, tf.variant, tf.string)


def _neutral_op(call: OpCall) -> str:
    channels_first = call.attributes.get("data_format") in ("NCHW", b"NCHW")
    if call.op_type == "BiasAdd" and channels_first:
        return "other"  # it does not broadcast as NumPy does
    return _NEUTRAL.get(call.op_type, "other")


def _composite(place: Place) -> str | None:
    called = ((place.site and place.site.call) or "").removesuffix("_v2")
    return called if called in _COMPOSITES else None


@functools.lru_cache(maxsize=2048)
def familiar_name(op_type: str) -> str:
    compiled = re.fullmatch(r"__(?:inference|forward)_(.+)_\d+", op_type)
    if compiled:
        return compiled[1]
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", op_type)
    return _FAMILIAR.get(op_type) or re.sub(r"(_for_tf)?_?v\d$", "", words.lower())


def _data_positions(call: OpCall) -> list[int]:
    names = internals.argument_names(call.op_type, call.attributes, len(call.inputs))
    return [
        position
        for position, name in enumerate(names)
        if name not in _SETTINGS and call.inputs[position] is not None
    ]


def _axes(op: str, call: OpCall) -> list[int] | None:
    if op in vocabulary.SOFTMAXES:
        return [len(call.outputs[0].shape) - 1]
    if op == "transpose" or (op in vocabulary.REDUCTIONS and "Segment" not in call.op_type):
        rank = max(len(call.inputs[0].shape), 1)
        return [int(axis) % rank for axis in np.ravel(call.inputs[1])]
    return None


def _remap(call: OpCall, positions: list[int]) -> Remap:
    """Runs the move again on other arrays. Of the call it keeps the indices alone."""
    kept = [None if _is_inexact(each) else np.array(each) for each in call.inputs]
    op_type, count = call.op_type, len(call.outputs)
    widened: dict[str, Any] = {
        name: [tf.float64] * count if op_type == "IdentityN" else tf.float64
        for name in ("T", "Tparams")
        if name in call.attributes
    }
    attributes = call.attributes | widened
    if op_type.startswith("Resource"):
        op_type, attributes, kept = _as_plain_gather(call, kept)

    def remap(arrays: list[np.ndarray | None]) -> list[np.ndarray]:
        inputs = list(kept)
        for position, array in zip(positions, arrays, strict=True):
            if inputs[position] is None:
                inputs[position] = array
        return [np.asarray(each) for each in internals.run_op(op_type, inputs, attributes, count)]

    return remap


def _as_plain_gather(call: OpCall, kept: list[Any]) -> tuple[str, dict[str, Any], list[Any]]:
    attributes = {"Tparams": tf.float64, "Tindices": call.attributes["Tindices"]}
    if call.op_type == "ResourceGatherNd":
        return "GatherNd", attributes, kept
    batch_dims = call.attributes.get("batch_dims") or 0
    attributes |= {"Taxis": tf.int32, "batch_dims": batch_dims}
    return "GatherV2", attributes, [*kept, np.int32(batch_dims)]


def _is_inexact(array: Any) -> bool:
    dtype = tf.as_dtype(array.dtype)
    return dtype.is_floating or dtype.is_complex


def _finding(record: Record, call: OpCall) -> Finding | None:
    if record.op == "log" and record.name.endswith("logsumexp") and record.inputs[0].stats.finite:
        detail = f"every position of a row is masked, so {record.name} has only -inf to sum"
        return Finding("all-masked", detail)
    return _ctc_finding(call) if record.op == "ctc" else None


def _ctc_finding(call: OpCall) -> Finding | None:
    _, places, letters, frames = (np.asarray(each) for each in call.inputs)
    labels = [letters[places[:, 0] == row].tolist() for row in range(len(frames))]
    return find_infeasible(labels, frames.tolist())
