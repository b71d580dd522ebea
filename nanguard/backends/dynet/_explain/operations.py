"""DyNet's kinds of node in the neutral vocabulary, and the faults particular to some of them."""

from __future__ import annotations

import re

import numpy as np

from nanguard.diagnosis.trace import Finding

# For each neutral operation: the C++ class, and after a colon the Python function if that differs.
_KINDS = {
    "add": "CwiseSum:add ConstantPlusX:add AddVectorToAllColumns:colwise_add",
    "sub": "ConstantMinusX:subtract",
    "mul": "CwiseMultiply:cmult ConstScalarMultiply:multiply",
    "div": "CwiseQuotient:cdiv",
    "neg": "Negate",
    "add_n": "Sum:esum Average",
    "lgamma": "LogGamma:lgamma",
    **{
        kind.lower(): kind
        for kind in "Pow Square Sqrt Exp Log Tan Asin Acos Sinh Cosh Acosh Atanh".split()
    },
    "elementwise": "Rectify LogisticSigmoid:logistic SoftSign:softsign Erf Cube Abs LogSigmoid "
    "ExponentialLinearUnit:elu SigmoidLinearUnit:silu Sin Cos Atan Tanh Asinh Round Ceil Floor "
    "Min:bmin Max:bmax Dropout DropoutDim DropoutBatch BlockDropout GaussianNoise:noise "
    "PairwiseRankLoss",
    "reshape": "Reshape Identity NoBackprop:nobackprop ScaleGradient ToDevice",
    "gather": "PickElement:pick SelectRows SelectCols PickBatchElements:pick_batch_elems",
    "move": "Concatenate ConcatenateToBatch Transpose PickRange StridedSelect",
    "sum": "SumElements:sum_elems SumDimension:sum",
    "mean": "MomentDimension:mean",
    "std": "StdDimension:std",
    "max": "MaxDimension:max_dim MinDimension:min_dim",
    "norm": "L2Norm:l2_norm",
    "logsumexp": "LogSumExp:logsumexp LogSumExpDimension:logsumexp_dim",
    "softmax": "Softmax",
    "log_softmax": "LogSoftmax RestrictedLogSoftmax:log_softmax",
    "cross_entropy": "PickNegLogSoftmax:pickneglogsoftmax",
    "matmul": "MatrixMultiply:matmul AffineTransform DotProduct TraceOfProduct Conv2D:conv2d "
    "Filter1DNarrow:filter1d_narrow InnerProduct3D_1D:contract3d_1d "
    "InnerProduct3D_1D_1D:contract3d_1d_1d CircularConvolution:circ_conv "
    "CircularCorrelation:circ_corr VanillaLSTMGates:vanilla_lstm_gates",
    "normalize": "WeightNormalization:weight_norm",
    "solve": "MatrixInverse:inverse",
    "logdet": "LogDet:logdet",
    "constant": "Constant RandomNormal RandomBernoulli RandomUniform RandomGumbel",
    "other": "SquaredEuclideanDistance:squared_distance PoissonRegressionLoss:poisson_loss "
    "L1Distance:l1_distance CumulativeSum:cumsum VanillaLSTMC:vanilla_lstm_c "
    "VanillaLSTMH:vanilla_lstm_h MaxPooling2D:maxpooling2d KMaxPooling:kmax_pooling",
}
_TABLE = {
    entry.partition(":")[0]: (op, entry.partition(":")[2])
    for op, entries in _KINDS.items()
    for entry in entries.split()
}

PARAMETERS = frozenset({"ParameterNode", "ConstParameterNode", "LookupNode"})
INPUTS = frozenset({"InputNode", "ScalarInputNode", "SparseInputNode"})
# These keep a Python number inside the node.
WITH_A_NUMBER = frozenset({"ConstantPlusX", "ConstantMinusX", "ConstScalarMultiply"})
# DyNet has no empty tensors, so from finite operands these can only overflow.
_ONLY_OVERFLOW = frozenset({"MomentDimension", "StdDimension", "Cube", "CumulativeSum"})


def describe(kind: str) -> tuple[str, str]:
    """The neutral operation, and the name that the user knows it by."""
    op, name = _TABLE.get(kind, ("other", ""))
    return op, name or re.sub(r"(?<=[a-z])(?=[A-Z])", "_", kind).lower()


def find_fault(kind: str, name: str, operands: list[np.ndarray], nan: bool) -> Finding | None:
    """Why a node gave NaN or Inf from these finite operands, where the general rules cannot say.

    The operands are laid out as (batch, ..., columns, rows).
    """
    first = operands[0]
    largest = float(np.abs(first).max())
    if kind == "MatrixMultiply":
        return _stale_memory(*operands)
    if kind == "Log" and nan and first.min() == 0:  # as on Arm
        return Finding("singularity", "log(0) is NaN", remedy="log-probability")
    if kind in _ONLY_OVERFLOW:
        return Finding("overflow", f"{name} of values up to {largest:.3g} exceeds float32")
    if kind == "PoissonRegressionLoss" and first.max() > 88:
        detail = f"in poisson_loss, exp({first.max():.3g}) exceeds float32"
        return Finding("overflow", detail, remedy="exp")
    if kind == "BinaryLogLoss" and (first.min() < 0 or first.max() > 1):
        outside = first.min() if first.min() < 0 else first.max()
        detail = f"binary_log_loss needs probabilities from 0 to 1, and got {outside:.6g}"
        return Finding("domain", detail, remedy="bounds")
    if kind == "ConstrainedSoftmax":
        return _constrained_softmax(first, operands[1])
    if "Dropout" in kind and largest < 1e30:
        return Finding("singularity", f"{name} with a rate of 1 divides by 0", remedy="bounds")
    return None


def _stale_memory(left: np.ndarray, right: np.ndarray) -> Finding | None:
    # Column-major matrices read here as their transposes, hence the order.
    matrices = [each.reshape(len(each), -1, each.shape[-1]) for each in (right, left)]
    with np.errstate(all="ignore"):
        bound = np.abs(matrices[0]) @ np.abs(matrices[1])
    if not np.isfinite(bound).all():
        return None
    detail = (
        "both operands are finite, and so is their product in NumPy; DyNet multiplies the memory "
        "of the result by 0 instead of clearing it, and an earlier graph left Inf or NaN there"
    )
    return Finding("backend", detail, rows=[], remedy="stale-memory")


def _constrained_softmax(scores: np.ndarray, bounds: np.ndarray) -> Finding | None:
    if scores.max() > 88:
        detail = f"in constrained_softmax, exp({scores.max():.3g}) exceeds float32"
        return Finding("overflow", detail, remedy="exp")
    if bounds.sum() < 1:
        return Finding("infeasible", "the upper bounds of constrained_softmax sum to less than 1")
    return None
