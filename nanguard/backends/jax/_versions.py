"""All that differs between releases of JAX and Flax. Any release can import this."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np

from nanguard.patching.versions import Releases

# Importing JAX has loaded these. If a later release moves one, the wrapper must still load.
_PRIVATE = ("api", "config", "core", "distributed", "pjit")
api, config, core, distributed, pjit = (
    cast(Any, sys.modules.get(f"jax._src.{n}")) for n in _PRIVATE
)

RELEASES = Releases("JAX", jax.__version__, (0, 4, 30), (0, 12))
OLDEST_HOOKED = (0, 6)

CALLS = ("jit", "pjit", "closed_call")  # It was `pjit` until 0.7.
CHECKPOINTS = ("checkpoint", "remat2")
# What `grad` calls. Until 0.10, `vjp` was a wrapper around it.
VJP = "_vjp" if hasattr(api, "_vjp") else "vjp"

typeof = getattr(jax, "typeof", None) or core.get_aval
# 0.4.30 has none.
optimization_barrier = getattr(jax.lax, "optimization_barrier", lambda arrays: arrays)


def without_executable() -> tuple[Any, ...]:
    """What follows the results of a jitted call that JAX's C++ dispatch must not take over."""
    has_constants = "const_args" in inspect.signature(pjit._get_fastpath_data).parameters
    return (None, None, []) if has_constants else (None, None)


def jit_parameters(traced: Any) -> dict[str, Any]:
    """The parameters of the equation behind a `jax.stages.Traced`."""
    return traced._params if hasattr(traced, "_params") else traced._lower_callable.keywords


def has_own_pmap() -> bool:
    """Whether `pmap` is not built on `jit`, as it is from 0.8."""
    return not jax.config.values.get("jax_pmap_shmap_merge", True)


def pmap_keeps_its_axis() -> bool:
    """Whether that `pmap` gives each device its part with the mapped axis, at length 1."""
    return jax.config.values.get("jax_pmap_no_rank_reduction", True)


def as_pmap_returns(array: Any, axis: int | None, devices: Any) -> Any:
    """The same buffers, without the mesh that would be part of their type in the next call."""
    parts = {shard.device: shard.data for shard in array.addressable_shards}
    if axis is None:
        return parts[devices[0]]
    sharding = jax.sharding.PmapSharding.default(array.shape, axis, devices)
    shards = [parts[d] if pmap_keeps_its_axis() else parts[d].squeeze(axis) for d in devices]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)


def is_high(jaxpr: Any) -> bool:
    """Whether the jaxpr has types that JAX has yet to lower to arrays."""
    return getattr(jaxpr.jaxpr, "is_high", False)


def bind(primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> Any:
    """Runs a primitive with the parameters that it has in a jaxpr."""
    given = primitive.get_bind_params(params)
    functions, given = given if isinstance(given, tuple) else ((), given)  # a tuple until 0.10
    return primitive.bind(*functions, *operands, **given)


def bind_function(primitive: Any, fun: Any, operands: Any, params: dict[str, Any]) -> Any:
    """Runs a primitive that takes a Python function, such as `shard_map`."""
    if isinstance(core.Primitive("").get_bind_params({}), tuple):
        return primitive.bind(fun, *operands, **params)
    return primitive.bind(*operands, subfuns=(fun,), **params)


def scan_sizes(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a `scan` equation's operands are constants, and how many are carried."""
    if "num_consts" in params:  # until 0.11
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def manual_axes(params: dict[str, Any]) -> tuple[Any, ...]:
    """The axes that a `shard_map` equation maps over, in the order of its mesh."""
    chosen = params.get("newly_manual_axes", params.get("manual_axes", ()))
    return tuple(name for name in params["mesh"].axis_names if name in chosen)


def varying_axes(aval: Any) -> frozenset[Any]:
    """The axes of a `shard_map` over which a value may differ, where it tracks that."""
    return frozenset(aval.mat.varying if hasattr(aval, "mat") else aval.vma)


def vary(value: Any, axes: Any) -> Any:
    """The value, typed as one that may differ between the devices along `axes`."""
    missing = tuple(frozenset(axes) - varying_axes(typeof(value)))
    if missing and hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(value, missing, to="varying")
    return jax.lax.pvary(value, missing) if missing else value


def is_split_by_type(aval: Any) -> bool:
    """Whether an array's type says that it is sharded."""
    return any(getattr(getattr(aval, "sharding", None), "spec", ()))


def is_distributed() -> bool:
    """Whether `jax.distributed.initialize` has run. Asking for the process count starts devices."""
    if hasattr(jax.distributed, "is_initialized"):  # from 0.5
        return jax.distributed.is_initialized()
    return distributed.global_state.client is not None


def plain(array: Any) -> Any:
    """JAX has its own types for NumPy's arrays and Python's numbers, from 0.7 to 0.9 wrappers."""
    if isinstance(array, np.ndarray) or type(array).__name__ in ("TypedNdArray", "LiteralArray"):
        return np.asarray(array)
    return array + 0 if isinstance(array, int | float | complex) else array


def named_axes() -> tuple[Any, ...]:
    """The axes of every `pmap`, `shard_map` and named `vmap` that is tracing."""
    if hasattr(core, "unsafe_get_axis_names"):
        return tuple(core.unsafe_get_axis_names())
    frames = () if RELEASES.at_least(0, 4, 36) else core.thread_local_state.trace_state.axis_env
    return tuple(each.name for each in frames if each.name is not core.no_axis_name)


def in_same_trace(one: Any, other: Any) -> bool:
    """Whether two tracers can meet in one operation. False where that cannot be told."""
    traces = [getattr(each, "_trace", None) for each in (one, other)]
    first, second = (getattr(each, "main", each) for each in traces)  # until 0.4.36
    return first is not None and first is second


class _Tagged(int):
    """A setting's value that keeps its meaning, but makes another key for JAX's caches."""

    tag: int

    def __eq__(self, other: object) -> bool:
        return int(self) == other if type(other) is int and not self.tag else self is other

    def __hash__(self) -> int:
        return hash(int(self)) + self.tag


class _BorrowedContext:
    """`jax.make_user_context` for 0.6, on top of a setting that is part of the cache keys."""

    def __init__(self, _default: int) -> None:
        self._setting = config.pgle_profiling_runs
        self._values: dict[tuple[int, int], int] = {}

    @property
    def value(self) -> int:
        return getattr(self._setting.value, "tag", 0)

    def set_global(self, tag: int) -> None:
        self._setting.set_global(self._tagged(tag))

    def __call__(self, tag: int) -> contextlib.AbstractContextManager[object]:
        return self._setting(self._tagged(tag))

    def _tagged(self, tag: int) -> int:
        plain = int(self._setting.value)
        made = _Tagged(plain)
        made.tag = tag
        return self._values.setdefault((plain, tag), made) if tag else plain


make_user_context = getattr(jax, "make_user_context", _BorrowedContext)


def outside_any_trace() -> contextlib.AbstractContextManager[object]:
    return core.eval_context()


# With these settings a script forbids things to its own code. Each has the values that allow all.
_RESTRICTIONS = [
    (getattr(config, name), allowing)
    for name, allowing in {
        "transfer_guard_host_to_device": ("allow", None),
        "transfer_guard_device_to_host": ("allow", None),
        "transfer_guard_device_to_device": ("allow", None),
        "numpy_rank_promotion": ("allow",),
        "numpy_dtype_promotion": ("standard",),
        "no_tracing": (False,),
    }.items()
    if hasattr(config, name)
]
_AS_IT_IS = contextlib.nullcontext()


def unrestricted() -> contextlib.AbstractContextManager[object]:
    """A context for the guard's own work, which may transfer, promote and trace."""
    strict = [(it, allowing[0]) for it, allowing in _RESTRICTIONS if it.value not in allowing]
    return _with_values(strict) if strict else _AS_IT_IS


@contextlib.contextmanager
def _with_values(settings: list[tuple[Any, Any]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for setting, value in settings:
            stack.enter_context(setting(value))
        yield


def on_mesh_of(values: Sequence[Any]) -> contextlib.AbstractContextManager[object]:
    """Where types name a mesh that the script has not set, new arrays must name it too."""
    typed = (typeof(each) if isinstance(each, jax.core.Tracer) else each for each in values)
    meshes = (getattr(getattr(each, "sharding", None), "mesh", None) for each in typed)
    mesh = next((each for each in meshes if getattr(each, "explicit_axes", ())), None)
    if mesh is None or not jax.sharding.get_abstract_mesh().empty:
        return _AS_IT_IS
    if not isinstance(mesh, jax.sharding.Mesh):
        return jax.sharding.use_abstract_mesh(mesh)
    return (getattr(jax, "set_mesh", None) or vars(jax.sharding)["use_mesh"])(mesh)


def revive(donated: Any, value: Any) -> None:
    """Gives a donated array a new buffer, so that a caller who gets an error keeps its state."""
    if hasattr(donated, "_replace_with"):
        donated._replace_with(value)


def nnx_base(nnx: Any) -> type:
    """The class of NNX's modules and optimizers."""
    return nnx.Pytree if hasattr(nnx, "Pytree") else nnx.Object


def raw_value(variable: Any) -> Any:
    """What an NNX variable holds, without running its hooks."""
    has_getter = hasattr(type(variable), "get_raw_value")
    return variable.get_raw_value() if has_getter else variable.raw_value


def set_raw_value(variable: Any, value: Any) -> None:
    if hasattr(type(variable), "set_raw_value"):
        variable.set_raw_value(value)
    else:
        variable.raw_value = value
