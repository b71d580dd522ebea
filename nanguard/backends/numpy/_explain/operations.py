"""NumPy's and SciPy's functions in the neutral vocabulary."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nanguard.diagnosis import vocabulary

_NAMES = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide true_divide floor_divide",
    "pow": "power float_power",
    "mod": "remainder fmod",
    "neg": "negative",
    "acos": "arccos",
    "asin": "arcsin",
    "acosh": "arccosh",
    "atanh": "arctanh",
    "atan2": "arctan2",
    "lgamma": "gammaln loggamma",
    "digamma": "psi",
    "xlogy": "xlog1py rel_entr",
    "cast": "astype float16 float32 float64",
    "elementwise": "clip abs round nan_to_num",
    "reshape": "ravel flatten squeeze expand_dims copy ascontiguousarray item float real "
    "atleast_1d atleast_2d",
    "transpose": "T",
    "gather": "take take_along_axis compress",
    "move": "concatenate stack vstack hstack column_stack split pad tile repeat roll flip "
    "broadcast_to swapaxes moveaxis mT diag diagonal triu tril array asarray setitem",
    "sum": "nansum",
    "mean": "nanmean average median nanmedian",
    "var": "nanvar cov",
    "std": "nanstd",
    "max": "min amax amin nanmax nanmin",
    "prod": "cumprod",
    "matmul": "dot einsum tensordot inner outer vdot convolve correlate convolve2d",
    "normalize": "corrcoef zscore",
    "solve": "inv pinv lstsq",
    "logdet": "slogdet",
    "decomposition": "svd eig eigh qr",
    "constant": "full full_like zeros zeros_like ones ones_like empty empty_like",
}
_NEUTRAL = {name: op for op, names in _NAMES.items() for name in names.split()}


def neutral_name(name: str, function: Any) -> str:
    if name in vocabulary.ALL:
        return name
    return _NEUTRAL.get(name, "elementwise" if isinstance(function, np.ufunc) else "other")


def axes_of(op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[int] | None:
    """`args` starts with the array, also for a method."""
    if op == "transpose":
        given = kwargs.get("axes", args[1] if len(args) == 2 else args[1:])
        return np.atleast_1d(given).tolist() if given else range(np.ndim(args[0]))[::-1]
    if op in vocabulary.REDUCTIONS | vocabulary.SOFTMAXES:
        position = 2 if op == "norm" else 1
        given = kwargs.get("axis", args[position] if len(args) > position else None)
        return np.atleast_1d(given).tolist() if isinstance(given, int | tuple) else None
    return None
