"""What sort of call an entry is. A function's name tells, and is read once."""

from __future__ import annotations

import re
from typing import Any

PLAIN = 1
IGNORED = 2  # gives no tensor, or makes one from data that is not PyTorch's
VIEW = 4  # shares memory with its first argument
MOVES = 8  # gives its first argument's rows unchanged, on another device or in another dtype
WRITES = 16  # to its first argument, or to `out`
OVERWRITES = 32  # all of it, without reading it
RESHAPES = 64  # in place, or changes only what autograd knows of it
RANDOM = 128
READS = 256  # takes values out of PyTorch
GRADIENT = 512  # gets or sets `.grad`
MODULE = 1024
FUNCTION = 2048  # a custom autograd function
COMPILED = 4096
BACKWARD = 8192
LOSS = 16384  # no call: the script has named its loss
MAY_COPY = 32768  # a view, unless its result shows that it is none
FROM_DATA = 65536  # ignored, unless it is given a tensor
WHOLE = 131072  # another function whose inner calls are not logged
DIFFERENTIATES = 262144  # `torch.autograd.grad`
OPAQUE = MODULE | FUNCTION | COMPILED | WHOLE


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_IGNORED = _names(
    "size dim ndimension numel nelement stride element_size data_ptr storage untyped_storage "
    "storage_offset get_device is_contiguous is_floating_point is_complex is_pinned is_inference "
    "is_shared backward record_stream share_memory_ result_type device __len__ __hash__ "
    "__deepcopy__ __reduce_ex__ __setstate__ __dir__ __dlpack__ __dlpack_device__ __contains__ "
    "register_post_accumulate_grad_hook _set_grad_enabled _parse_to _is_view "
    "_has_compatible_shallow_copy_type _record_function_enter_new _record_function_exit barrier"
)
_FROM_DATA = _names("tensor as_tensor asarray")
_TENSOR_PROPERTIES = _names("T mT H mH data real imag")
_MOVES = _names(
    "to cuda cpu xpu float half bfloat16 double long type type_as contiguous pin_memory"
)
_VIEWS = _names(
    "__getitem__ view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze detach "
    "transpose swapaxes swapdims t permute movedim moveaxis narrow select expand expand_as chunk "
    "split tensor_split split_with_sizes unbind unfold diagonal as_strided view_as_real"
)
_READS = _names(
    "item tolist numpy __array__ __float__ __int__ __index__ __bool__ __format__ __repr__ "
    "is_nonzero equal allclose _assert _assert_async"
)
_OVERWRITES = _names("copy_ zero_ fill_ normal_ uniform_ random_ exponential_")
_RESHAPES = _names(
    "requires_grad_ retain_grad register_hook detach_ squeeze_ unsqueeze_ t_ transpose_ resize_"
)
_COLLECTIVES = _names("all_reduce all_gather all_gather_into_tensor broadcast reduce")
_IN_PLACE = re.compile(r".*[^_]_|__i(add|sub|mul|div|truediv|floordiv|pow|mod|and|or|xor)__")
_RANDOM = re.compile(
    r"rand|normal_?$|uniform|bernoulli|multinomial|poisson$|dropout|exponential|gumbel|rrelu|"
    r"_gamma|dirichlet|binomial|cauchy|geometric|attention|fractional|^(lstm|gru|rnn_\w+)$|lowrank"
)

known: dict[Any, int] = {}


def kind_of(function: Any) -> int:
    if len(known) > 4096:  # Some callers make a new function for each call.
        known.clear()
    kind = known[function] = _classify(name_of(function), getattr(function, "__name__", ""))
    return kind


def name_of(function: Any) -> str:
    """For a property, its own name. For an overload of an operator, the operator's."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        owner = function.__self__
        return str(getattr(getattr(owner, "fget", owner), "__name__", ""))
    return str(name).partition(".")[0]


def _classify(name: str, access: str) -> int:
    if access == "__get__":
        is_view = name in _TENSOR_PROPERTIES
        return GRADIENT if name == "grad" else VIEW if is_view else IGNORED
    if access in ("__set__", "__delete__"):
        by_name = {"grad": GRADIENT | WRITES, "requires_grad": WRITES | RESHAPES}
        return by_name.get(name, IGNORED)
    if name == "grad":
        return DIFFERENTIATES
    if name in _FROM_DATA:
        return FROM_DATA
    for names, kind in ((_IGNORED, IGNORED), (_READS, READS), (_RESHAPES, WRITES | RESHAPES)):
        if name in names:
            return kind
    writes = name == "__setitem__" or name in _COLLECTIVES or _IN_PLACE.fullmatch(name)
    return (
        (WRITES if writes else VIEW if name in _VIEWS else PLAIN)
        | (MAY_COPY if name in _VIEWS and name != "detach" else 0)
        | (MOVES if name in _MOVES else 0)
        | (OVERWRITES if name in _OVERWRITES else 0)
        | (RANDOM if _RANDOM.search(name) else 0)
    )
