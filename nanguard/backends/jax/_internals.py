"""Every use of JAX's private API, with its reason. tests/jax/test_jax_internals.py pins them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import jax

from nanguard.backends.jax._versions import supported

with supported():
    from jax._src import api, core, pjit
    from jax._src.core import Trace
    from jax._src.lib import xla_client
    from jax.extend.core import jaxpr_as_fun

Runner = Callable[..., list[Any]]


def at_top_level() -> bool:
    """Whether no `jit`, `grad` or `vmap` is tracing. The public API can only ask for each one."""
    return core.trace_state_clean()


def evaluating() -> Any:
    """A context in which operations run at once, whatever is tracing outside it."""
    return core.set_current_trace(core.eval_trace)


@supported()
def intercept_jit(runner_for: Callable[[dict[str, Any]], Runner | None]) -> None:
    """Lets `runner_for(parameters)` take over any call of a compiled function.

    A guard needs state in the graph and a turn on the host after each call. Only here do `jit`,
    `pmap`, `scan` outside `jit` and the wrappers of Flax and Equinox all pass, so the user's
    functions and optimizer state can stay as they are. JAX's C++ dispatch takes over after the
    first call unless it is denied the executable, so other functions lose no time.
    """

    def nanguard_probe() -> bool:
        return False

    def runner_or_probe(parameters: dict[str, Any]) -> Runner | None:
        is_probe = parameters["name"] == nanguard_probe.__name__
        return (lambda: [True]) if is_probe else runner_for(parameters)

    _intercept_dispatch(runner_or_probe)
    _intercept_compiled(runner_for)
    # A hook that JAX no longer calls would leave the run unguarded in silence. The probe never
    # reaches a device, so the script can still configure those.
    with evaluating(), jax.disable_jit(False):
        direct = jax.jit(nanguard_probe)
        bound = jaxpr_as_fun(jax.make_jaxpr(direct)())  # as under `vmap` or `grad`
        if not all((direct(), direct(), *bound(), *bound())):
            raise RuntimeError("a jitted call went past the hook")


def _intercept_dispatch(runner_for: Callable[[dict[str, Any]], Runner | None]) -> None:
    run = pjit._pjit_call_impl_python

    @functools.wraps(run)
    def call(*args: Any, **parameters: Any) -> Any:
        runner = runner_for(parameters)
        return run(*args, **parameters) if runner is None else (runner(*args), None, None, [])

    # The same one level up, for the common case: this spares a second check of every argument.
    run_traced = pjit._run_python_pjit

    @functools.wraps(run_traced)
    def call_traced(traced: Any, args: Any, *rest: Any) -> Any:
        runner = runner_for(traced.params) if at_top_level() else None
        if runner is None:
            return run_traced(traced, args, *rest)
        flat, tree = runner(*args), traced.out_tree
        return (
            jax.tree.unflatten(tree, flat),
            flat,
            tree,
            args,
            traced.params["jaxpr"],
            None,
            None,
            [],
        )

    pjit._pjit_call_impl_python, pjit._run_python_pjit = call, call_traced


def _intercept_compiled(runner_for: Callable[[dict[str, Any]], Runner | None]) -> None:
    """The same for `f.lower(...).compile()`, whose result does not remember its jaxpr."""
    lower, compile_ = jax.stages.Traced.lower, jax.stages.Lowered.compile

    @functools.wraps(lower)
    def lower_and_remember(traced: Any, **options: Any) -> Any:
        lowered = lower(traced, **options)
        lowered._lowering.nanguard_parameters = traced._params
        return lowered

    @functools.wraps(compile_)
    def compile_and_redirect(lowered: Any, *args: Any, **options: Any) -> Any:
        compiled = compile_(lowered, *args, **options)
        parameters = getattr(lowered._lowering, "nanguard_parameters", None)
        if parameters is not None and (runner := runner_for(parameters)) is not None:
            with supported():
                del compiled._call  # fails if JAX has renamed it, which setting it would not
            compiled._call = functools.partial(_call_flat, runner, lowered.out_tree)
        return compiled

    jax.stages.Traced.lower = lower_and_remember
    jax.stages.Lowered.compile = compile_and_redirect


def _call_flat(runner: Runner, out_tree: Any, /, *args: Any, **kwargs: Any) -> Any:
    return jax.tree.unflatten(out_tree, runner(*jax.tree.leaves((args, kwargs))))


@supported()
def intercept_grad(differentiate: Callable[..., Any]) -> None:
    """Has `grad` and `value_and_grad` call `differentiate(vjp, fun, *primals, has_aux=...)`.

    They look `vjp` up on each call, so this also reaches functions that were made earlier.
    """
    vjp, seen = api.vjp, []

    def probe(*args: Any, **options: Any) -> Any:
        seen.append(True)
        return vjp(*args, **options)

    api.vjp = probe
    try:
        jax.eval_shape(jax.grad(lambda x: x), 0.0)
    finally:
        api.vjp = vjp
    if not seen:
        raise RuntimeError("jax.grad went past the hook")
    api.vjp = functools.partial(differentiate, vjp)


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
    named = [each.name for each in stack.stack if type(each).__name__ == "ReachableNames"]
    return named, [each.name for each in stack.stack if type(each).__name__ == "Transform"]


class Interceptor(Trace):
    """Sees every primitive that would run, on plain arrays, below all transformations.

    So a traced function really runs, with its Python control flow and its effects.
    """

    def __init__(self, run: Callable[[Any, Sequence[Any], dict[str, Any]], Any]) -> None:
        super().__init__()
        self._run = run

    def active(self) -> Any:
        return core.set_current_trace(self)

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        with evaluating():
            return self._run(primitive, args, params)

    def stage_value(self, value: Any) -> Any:
        with evaluating():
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
