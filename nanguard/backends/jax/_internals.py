"""Every use of JAX's private API, with its reason. tests/jax/test_jax_internals.py pins them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import jax

from nanguard.backends.jax._versions import supported

with supported():
    from jax._src import core
    from jax._src.lib import xla_client
    from jax.core import Trace, eval_context
    from jax.extend.core import get_opaque_trace_state, jaxpr_as_fun, set_current_trace

    with eval_context():
        _TOP_LEVEL = get_opaque_trace_state()

Runner = Callable[..., list[Any]]
RunnerFor = Callable[[dict[str, Any]], Runner | None]  # takes the parameters of a `jit` equation

PROBE_NAME = "nanguard_probe"


def at_top_level() -> bool:
    """Whether no `jit`, `grad` or `vmap` is tracing."""
    return get_opaque_trace_state() == _TOP_LEVEL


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
    runner = runner_for(parameters)
    return run(*args, **parameters) if runner is None else (runner(*args), None, None, [])


def on_jit_call(runner_for: RunnerFor, run: Any, traced: Any, args: Any, /, *rest: Any) -> Any:
    """The hook for `pjit._run_python_pjit`, one level above `on_jit_equation`."""
    runner = runner_for(traced.params) if at_top_level() else None
    if runner is None:
        return run(traced, args, *rest)
    flat, tree = runner(*args), traced.out_tree
    return tree.unflatten(flat), flat, tree, args, traced.params["jaxpr"], None, None, []


def on_lower(lower: Any, traced: Any, /, **options: Any) -> Any:
    lowered = lower(traced, **options)
    lowered._lowering.nanguard_parameters = traced._params
    return lowered


def on_compile(
    runner_for: RunnerFor, compile_: Any, lowered: Any, /, *args: Any, **options: Any
) -> Any:
    compiled = compile_(lowered, *args, **options)
    parameters = getattr(lowered._lowering, "nanguard_parameters", None)
    if parameters is not None and (runner := runner_for(parameters)) is not None:
        with supported():
            del compiled._call  # fails if JAX has renamed it, which setting it would not
        compiled._call = functools.partial(_call_flat, runner, lowered.out_tree)
    return compiled


def _call_flat(runner: Runner, out_tree: Any, /, *args: Any, **kwargs: Any) -> Any:
    return jax.tree.unflatten(out_tree, runner(*jax.tree.leaves((args, kwargs))))


def revive(donated: Any, value: Any) -> None:
    """Gives a donated array a new buffer, so that a caller who gets an error keeps its state."""
    donated._replace_with(value)


def scan_sizes(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a `scan` equation's operands are constants, and how many are carried."""
    if "num_consts" in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def varying_axes(aval: Any) -> frozenset[Any]:
    """The axes of a `shard_map` over which a value may differ, where it tracks that."""
    return frozenset(aval.mat.varying)


def vary(value: Any, axes: Any) -> Any:
    """The value, typed as one that may differ between the devices along `axes`."""
    missing = frozenset(axes) - varying_axes(jax.typeof(value))
    return jax.lax.pcast(value, tuple(missing), to="varying") if missing else value


def frames_of(eqn: Any) -> list[tuple[CodeType, int]]:
    """Each frame's code and instruction, innermost first, as far out as the enclosing `jit`."""
    traceback = eqn.source_info.traceback
    return list(zip(*traceback.raw_frames(), strict=True)) if traceback else []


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
            results.append(primitive.bind(*operands, subfuns=(fun,), **params))
            return list(results[0])

        with self.active():
            flat = jax.jit(staged)(*args)
        return results[0].update(flat)
