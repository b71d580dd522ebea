"""What each ATen operator is in the neutral vocabulary, and which arguments it reads and writes."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch

from nanguard.backends.torch._internals.tracing import schema_of
from nanguard.diagnosis import vocabulary

_SYNONYMS = {
    "sub": "rsub",
    "div": "floor_divide",
    "mod": "fmod remainder",
    "xlogy": "special_xlog1py",
    "digamma": "polygamma",
    "erfinv": "special_ndtri",
    "cast": "to_copy copy",
    "where": "masked_fill",
    "elementwise": "dropout prelu_kernel glu log_sigmoid hardtanh hardswish hardsigmoid elu gelu "
    "leaky_relu softplus mish hardtanh_backward hardswish_backward hardsigmoid_backward "
    "elu_backward leaky_relu_backward softplus_backward mish_backward log_sigmoid_backward "
    "normal bernoulli complex polar lerp addcmul addcdiv",
    "reshape": "view unsafe_view reshape_alias squeeze unsqueeze clone alias",
    "transpose": "t permute",
    "gather": "index index_select embedding take masked_select",
    "move": "cat stack constant_pad_nd repeat flip roll tril triu diag_embed index_put "
    "index_put_impl index_copy index_fill index_add scatter scatter_add masked_scatter put "
    "slice_scatter select_scatter slice_backward select_backward diagonal_backward "
    "unfold_backward embedding_dense_backward reflection_pad1d reflection_pad2d "
    "replication_pad1d replication_pad2d pixel_shuffle pixel_unshuffle im2col "
    "upsample_nearest1d upsample_nearest2d",
    "sum": "nansum",
    "prod": "cumprod",
    "var": "var_mean",
    "std": "std_mean",
    "max": "min amax amin aminmax median nanmedian",
    "norm": "linalg_vector_norm",
    "softmax": "safe_softmax masked_softmax",
    "matmul": "mm bmm addmm baddbmm addbmm mv addmv dot vdot trilinear convolution "
    "convolution_backward mkldnn_convolution cudnn_convolution",
    "normalize": "layer_norm group_norm batch_norm batch_norm_legit batch_norm_legit_no_training "
    "batch_norm_with_update cudnn_batch_norm miopen_batch_norm fused_rms_norm "
    "weight_norm_interface",
    "cross_entropy": "nll_loss nll_loss2d",
    "ctc": "ctc_loss cudnn_ctc_loss",
    "cholesky": "linalg_cholesky_ex",
    "solve": "linalg_solve_ex linalg_inv_ex linalg_solve_triangular triangular_solve "
    "cholesky_solve cholesky_inverse linalg_lu_solve linalg_lstsq linalg_pinv",
    "logdet": "linalg_slogdet",
    "decomposition": "linalg_svd linalg_eigh linalg_eig linalg_qr linalg_lu_factor_ex",
    "constant": "full full_like new_full zeros zeros_like new_zeros ones ones_like new_ones "
    "rand_like randn_like randint_like randperm arange linspace logspace eye "
    "scalar_tensor zero uniform exponential random",
}
_OPS = {name: op for op, names in _SYNONYMS.items() for name in names.split()}

_FAMILIAR_NAMES = {
    "to_copy": "to",
    "mm": "matmul",
    "bmm": "matmul",
    "addmm": "linear",
    "rsub": "sub",
    "safe_softmax": "softmax",
    "nll_loss2d": "nll_loss",
    "cudnn_ctc_loss": "ctc_loss",
    "weight_norm_interface": "weight_norm",
    "linalg_vector_norm": "norm",
}
_DECORATION = re.compile(r"^_*(foreach_|native_)?|(_forward)?_?$")
_ATTENTION = re.compile(r"(scaled_dot_product|flash_attention|efficient_attention)(?!.*backward)")
_UNFILLED = re.compile(r"(new_)?empty(_like|_strided|_permuted)?|set|resize(_as)?")
# Scripts draw synthetic batches, and only what enters as an input has rows.
DRAWN = ("rand", "randn", "randint")
_COLLECTIVES = ("c10d", "_c10d_functional", "fsdp")
_ON_LISTS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")
# These replace all that `self` held, which may be uninitialised memory.
_OVERWRITING = frozenset({"copy", "fill", "normal", "bernoulli"})
# These take a batch out of a data set.
_SELECTING = frozenset(
    "select slice index index_select stack split split_with_sizes unbind unsqueeze clone alias "
    "pin_memory".split()
)
# Forward results that are kept only for the derivative, and hold -inf by design.
_SCRATCH = frozenset({"log_alpha", "logsumexp", "workspace"})
_UNDECLARED_VIEWS = ("unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
_COEFFICIENTS = frozenset({"alpha", "beta"})


class Effect(Enum):
    NONE = auto()  # yields no new tensor
    UNKNOWN = auto()  # its result counts as coming from outside: `empty`, collectives
    LITERAL = auto()  # announces a tensor made from Python or NumPy data
    VIEW = auto()
    COMPUTE = auto()


@dataclass(frozen=True)
class Spec:
    effect: Effect
    key: str = ""  # ATen's name, undecorated
    op: str = "other"
    name: str = ""
    parameters: tuple[str, ...] = ()
    defaults: tuple[tuple[str, Any], ...] = ()
    reads: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    on_lists: bool = False
    selects: bool = False

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = dict(self.defaults)
        arguments.update(zip(self.parameters, args, strict=False), **kwargs)
        return arguments


@functools.cache
def spec_of(func: Any) -> Spec:
    schema = schema_of(func)
    if schema is None:
        return Spec(Effect.COMPUTE, name=func.name(), parameters=("all",), reads=("all",))
    namespace, _, raw = schema.name.partition("::")
    key, arguments = _DECORATION.sub("", raw), schema.arguments
    parameters = tuple(each.name for each in arguments)
    writes = tuple(each.name for each in arguments if each.alias_info and each.alias_info.is_write)
    effect = _effect(func, namespace, key, writes)
    op = _op(func, key, parameters, effect) if namespace == "aten" else "other"
    return Spec(
        effect,
        key,
        op,
        _familiar_name(key, op),
        parameters,
        tuple((each.name, each.default_value) for each in arguments if each.has_default_value()),
        _reads(key, op, arguments, writes),
        () if effect is Effect.VIEW else writes,
        on_lists=raw.startswith(_ON_LISTS),
        selects=key in _SELECTING,
    )


def _effect(func: Any, namespace: str, key: str, writes: tuple[str, ...]) -> Effect:
    if namespace in _COLLECTIVES or key in DRAWN or _UNFILLED.fullmatch(key):
        return Effect.UNKNOWN
    if key == "lift_fresh":
        return Effect.LITERAL
    if not writes and not any("Tensor" in str(each.type) for each in schema_of(func).returns):
        return Effect.NONE
    aliases = func.is_view or torch.Tag.inplace_view in func.tags or key in _UNDECLARED_VIEWS
    return Effect.VIEW if aliases else Effect.COMPUTE


def _op(func: Any, key: str, parameters: tuple[str, ...], effect: Effect) -> str:
    if key in ("max", "min") and "other" in parameters:
        return "elementwise"
    if key == "fill":
        return "cast"
    if key in _OPS:
        return _OPS[key]
    if key in vocabulary.ALL:
        return key
    if effect is Effect.VIEW:
        return "move"
    if _ATTENTION.match(key):
        return "attention"
    return "elementwise" if torch.Tag.pointwise in func.tags else "other"


def _familiar_name(key: str, op: str) -> str:
    if op == "attention":
        return "scaled_dot_product_attention"
    if "batch_norm" in key and op == "normalize":
        return "batch_norm"
    return _FAMILIAR_NAMES.get(key) or key.removeprefix("linalg_").removesuffix("_ex")


def _reads(key: str, op: str, arguments: list[Any], writes: tuple[str, ...]) -> tuple[str, ...]:
    """The arguments that the result's elements come from, in the vocabulary's order."""
    if op == "constant":
        return ()
    takes_numbers = (op in vocabulary.ELEMENTWISE and op != "elementwise") or op == "move"
    names = []
    for each in arguments:
        kind = str(each.type)
        is_operand = "Tensor" in kind or (takes_numbers and kind == "number")
        replaced = each.name in writes and (each.kwarg_only or key in _OVERWRITING)
        if is_operand and not replaced and each.name not in _COEFFICIENTS | _SCRATCH:
            names.append(each.name)
    if key == "rsub":
        names.reverse()
    # Masks come after the branches that they choose between, and a bias after the factors.
    last = (
        ("condition", "mask", "self")
        if op == "matmul" and len(names) == 3
        else ("condition", "mask")
    )
    return tuple(sorted(names, key=lambda name: name in last))


def axes_of(spec: Spec, arguments: dict[str, Any], rank: int) -> list[int] | None:
    """The permutation of a transposition, or the axes that are reduced."""
    if spec.op == "transpose":
        if spec.key == "permute":
            return [axis % rank for axis in arguments["dims"]]
        order = list(range(rank))
        if rank > 1:
            first, second = arguments.get("dim0", 0), arguments.get("dim1", 1)
            order[first], order[second] = order[second], order[first]
        return order
    if spec.op == "attention":
        return None
    dim = arguments.get("dim")
    if rank and (spec.op in vocabulary.REDUCTIONS or spec.op in vocabulary.SOFTMAXES):
        axes = [dim] if isinstance(dim, int) else dim or []
        return [axis % rank for axis in axes] or None
    return None
