"""Tells the calls of a pickle that only make data from those whose results cannot be known."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from nanguard.checkpoints.errors import UnreadableError
from nanguard.checkpoints.readers.nodes import REFERENCE, StandIn

# Functions, and classes of the standard library, that pickles call to make plain data.
_DATA_MAKERS = (
    *(f"builtins.{name}" for name in ("set", "frozenset", "complex", "slice", "range", "byte")),
    *(f"builtins.{name}" for name in ("list", "dict", "tuple", "int", "float", "str", "type")),
    *("itertools.", "logging.getLogger", "random.Random", "zoneinfo."),
    *("collections.", "datetime.", "decimal.", "fractions.", "functools.partial", "uuid."),
    *("copyreg._reconstructor", "copyreg.__newobj", "re._compile", "types.SimpleNamespace"),
    *("_operator.getitem", "inspect.Parameter", "inspect.Signature", "inspect._ParameterKind"),
    "builtins.getattr",  # It makes a bound method. A call of that is "a result of" this.
    *("numpy.core.", "numpy._core.", "numpy.dtype", "numpy.random._pickle.", "numpy.random.bit_"),
    *("torch._utils._rebuild_", "torch._tensor._rebuild_", "torch.serialization._get_layout"),
    *("torch.device", "torch.storage._load_from_bytes", REFERENCE),
    *("jax._src.array._reconstruct_array", "flax.linen.module._get_unspecified_parent"),
    "tensorflow.python.framework.ops.convert_to_tensor",
    *("tensorflow.python.framework.dtypes.as_dtype", "pandas._libs.", "pandas.core.indexes."),
    # These define functions and classes, as for the optimizer in a TrainState, but call none.
    *("cloudpickle.cloudpickle", "a result of cloudpickle.cloudpickle._builtin_type"),
)


def refuse_code(calls: Iterable[StandIn]) -> None:
    if code := sorted(maker for maker in {call.maker for call in calls} if not _makes_data(maker)):
        raise UnreadableError(
            f"loading its pickle would run {', '.join(code[:3])}; nothing was run, so what that "
            "would return is unchecked"
        )


def _makes_data(maker: str) -> bool:
    name = maker.rpartition(".")[2]
    if maker.startswith("pathlib."):
        return name.endswith("Path")
    if maker.startswith(_DATA_MAKERS):
        return True
    # A library's class, such as an enum: its arguments are all that the file says about it.
    return (
        not maker.startswith("a result of ")
        and maker.partition(".")[0] not in sys.stdlib_module_names
        and name.lstrip("_")[:1].isupper()
    )
