"""Every use of JAX's private API, with its reason. tests/jax/test_jax_internals.py pins them."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import core
from jax._src.array import ArrayImpl
from jax._src.core import Trace, eval_context, get_opaque_trace_state, set_current_trace
from jax._src.lib import xla_client
from jax.extend import source_info_util
from jax.extend.core import jaxpr_as_fun

from nanguard.backends.jax import _versions

with eval_context():
    _TOP_LEVEL = get_opaque_trace_state(None)
_WITHOUT_EXECUTABLE = _versions.without_executable()

Runner = Callable[..., Any]  # gives a call's flat results, or None to leave it to JAX
# Takes the parameters of a `jit` equation, its flat arguments, and the call, if that is known.
RunnerFor = Callable[..., Runner | None]

PROBE_NAME = "nanguard_probe"
_TRACES_A_JIT = ("trace_to_jaxpr_dynamic", "trace_to_jaxpr")
_AVAL, _SHARDING = operator.attrgetter("aval"), operator.attrgetter("_sharding")


def at_top_level() -> bool:
    """Whether no `jit`, `grad` or `vmap` is tracing."""
    return get_opaque_trace_state(None) == _TOP_LEVEL


def check_dispatch() -> None:
    """Raises unless compiled calls reach a runner, which answers one of `PROBE_NAME` with True.

    The probe never reaches a device, so the script can still configure those.
    """

    def nanguard_probe() -> bool:
        return False

    with eval_context(), jax.disable_jit(False):
        direct = jax.jit(nanguard_probe)
        bound = jaxpr_as_fun(jax.make_jaxpr(direct)())  # as under `vmap` or `grad`
        if not all((direct(), direct(), *bound(), *bound())):
            raise RuntimeError("a jitted call went past the hook")


def on_jit_equation(runner_for: RunnerFor, run: Any, /, *args: Any, **parameters: Any) -> Any:
    """The hook for `pjit._pjit_call_impl_python`.

    JAX's C++ dispatch takes over after the first call unless it is denied the executable. So a
    function with a runner comes here every time, and the others lose no time.
    """
    runner = runner_for(parameters, args)
    flat = runner and runner(*args)
    return run(*args, **parameters) if flat is None else (flat, *_WITHOUT_EXECUTABLE)


def on_jit_call(runner_for: RunnerFor, run: Any, traced: Any, args: Any, /, *rest: Any) -> Any:
    """The hook for `pjit._run_python_pjit`, one level above `on_jit_equation`."""
    runner = (
        runner_for(traced.params, args, traced.in_tree, args, *rest) if at_top_level() else None
    )
    flat, tree = runner and runner(*args), traced.out_tree
    if flat is None:
        return run(traced, args, *rest)
    return tree.unflatten(flat), flat, tree, args, traced.params["jaxpr"], None, None, []


class InputTypes:
    """The hook for `pjit._infer_input_type`, which takes a third of a small step's dispatch.

    The results of one executable share their type and sharding objects from call to call, so a
    step's state is recognised by comparing two lists.
    """

    def __init__(self) -> None:
        self._last: dict[int, tuple[Any, ...]] = {}  # by the number of arguments

    def __call__(self, infer: Any, fun: Any, debug: Any, args: Any, /, *rest: Any) -> Any:
        arrays = [each for each in args if type(each) is ArrayImpl]
        if len(arrays) < 8 or rest:
            return infer(fun, debug, args, *rest)
        key = [*map(type, args), *map(_AVAL, arrays), *map(_SHARDING, arrays)]
        known, avals = self._last.get(len(args), ((), ()))
        if len(known) != len(key) or not all(map(operator.is_, known, key)):
            if len(self._last) > 16:
                self._last.clear()
            avals = infer(fun, debug, args)
            if all(
                isinstance(each, np.ndarray | np.generic | jax.Array | int | float) for each in args
            ):
                self._last[len(args)] = key, avals
        elif len(arrays) < len(args):
            pairs = zip(args, avals, strict=True)
            avals = tuple(
                t if type(a) is ArrayImpl else infer(fun, debug, [a])[0] for a, t in pairs
            )
        return avals


class TracingBan:
    """Stands in for the setting `no_tracing`, and asks a hook while that is on."""

    def __init__(self, setting: Any, hook: Callable[..., bool]) -> None:
        self._setting, self._hook = setting, hook

    @property
    def value(self) -> bool:
        return self._setting.value and self._hook(lambda _: True, sys._getframe(1).f_code.co_name)

    def __call__(self, *args: Any) -> Any:
        return self._setting(*args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._setting, name)


def on_tracing_ban(is_banned: Callable[[str], bool], asker: str) -> bool:
    """JAX asks once where its Python dispatch begins, and again where it really traces."""
    return asker != "cache_miss" and is_banned(asker)


def on_lower(lower: Any, traced: Any, /, **options: Any) -> Any:
    lowered = lower(traced, **options)
    lowered._lowering.nanguard_parameters = _versions.jit_parameters(traced)
    return lowered


def on_compile(
    runner_for: RunnerFor, compile_: Any, lowered: Any, /, *args: Any, **options: Any
) -> Any:
    compiled = compile_(lowered, *args, **options)
    parameters = getattr(lowered._lowering, "nanguard_parameters", None)
    if parameters is not None and (runner := runner_for(parameters)) is not None:
        del compiled._call  # fails if JAX has renamed it, which setting it would not
        compiled._call = functools.partial(_call_flat, runner, compiled._params, lowered.out_tree)
    return compiled


def _call_flat(runner: Runner, params: Any, out_tree: Any, /, *args: Any, **kwargs: Any) -> Any:
    flat = runner(*jax.tree.leaves((args, kwargs)))
    if flat is None:
        return jax.stages.Compiled.call(params, *args, **kwargs)[0]
    return jax.tree.unflatten(out_tree, flat)


class MappedFunction(NamedTuple):
    """A `pmap` of a release that does not build it on `jit`."""

    jaxpr: Any
    axis: Any
    devices: Sequence[Any] | None  # None if it is nested, or spans processes
    in_axes: Sequence[int | None]
    out_axes: Sequence[int | None]
    avals: Sequence[Any]
    donated: Sequence[bool]


class _MappedExecutable:
    """Is no `ExecuteReplicated`, so that `pmap`'s C++ dispatch does not take over."""

    fingerprint = None

    def __init__(self, runner: Runner, compile_: Callable[[], Any]) -> None:
        self.unsafe_call, self._real = runner, functools.cache(compile_)

    def __getattr__(self, name: str) -> Any:  # for a `pmap` that is compiled ahead of time
        return getattr(self._real(), name)


def on_pmap(
    runner_for: Callable[[MappedFunction], Runner | None], lower: Any, /, *args: Any, **named: Any
) -> Any:
    """The hook for `pxla.lower_parallel_callable`."""
    computation, info = lower(*args, **named), named["pci"]
    devices = info.devices or jax.local_devices(backend=info.backend)[: info.axis_size]
    simple = named["replicas"].num_global_replicas == info.axis_size == len(devices)
    runner = runner_for(
        MappedFunction(
            named["closed_jaxpr"],
            info.axis_name,
            devices if simple else None,
            info.in_axes,
            info.out_axes,
            info.avals,
            donated=args[7],
        )
    )
    if runner is not None:
        compile_ = computation.compile
        computation.compile = lambda *given, **options: _MappedExecutable(
            runner, functools.partial(compile_, *given, **options)
        )
    return computation


def equation_here(primitive: Any, params: dict[str, Any]) -> Any:
    """An equation without variables, for a primitive that the running line binds."""
    return core.new_jaxpr_eqn([], [], primitive, params, set(), source_info_util.current())


def frames_of(eqn: Any, is_outermost: bool = True) -> list[tuple[CodeType, int]]:
    """Each frame's code and instruction, innermost first, as far out as the enclosing `jit`.

    Older releases go on to whoever first traced that `jit`, who need not be its caller now.
    """
    traceback = eqn.source_info.traceback
    frames = list(zip(*traceback.raw_frames(), strict=True)) if traceback else []
    inside = itertools.takewhile(lambda each: each[0].co_name not in _TRACES_A_JIT, frames)
    return frames if is_outermost else list(inside)


def line_of(code: CodeType, instruction: int) -> int:
    return xla_client.Traceback.code_addr2line(code, instruction)


def scopes_of(stack: Any) -> tuple[list[str], list[str]]:
    """A name stack's named scopes, and its transformations, such as "jvp" and "transpose"."""
    named = [each.name for each in stack.stack if type(each).__name__ == "Scope"]
    return named, [each.name for each in stack.stack if type(each).__name__ == "Transform"]


class Interceptor(Trace):
    """Sees every primitive that would run, on plain arrays, below all transformations.

    So a traced function really runs, with its Python control flow and its effects.
    """

    def __init__(self, run: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run = run

    def active(self) -> Any:
        return set_current_trace(self)

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        with eval_context():
            return self._run(primitive, args, params)

    def stage_value(self, value: Any) -> Any:
        with eval_context():
            return core.eval_trace.stage_value(value)

    def process_call(self, primitive: Any, fun: Any, args: Any, params: Any, /) -> Any:
        with self.active():
            return fun.call_wrapped(*args)

    def process_custom_jvp_call(self, primitive: Any, fun: Any, *rest: Any, **_: Any) -> Any:
        return self.process_call(primitive, fun, rest[-1], {})

    process_custom_vjp_call = process_custom_jvp_call

    def process_shard_map(self, primitive: Any, fun: Any, args: Any, **params: Any) -> Any:
        results = []

        def staged(*operands: Any) -> list[Any]:
            results.append(_versions.bind_function(primitive, fun, operands, params))
            return list(results[0])

        with self.active():
            flat = jax.jit(staged)(*args)
        return flat if isinstance(results[0], list | tuple) else results[0].update(flat)
