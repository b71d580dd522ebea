"""Traces a step again from an edited source, since a jaxpr has no Python left to edit."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from nanguard.backends.jax._compile.program import Program
from nanguard.backends.jax._protect.gradients import traced_afresh
from nanguard.guard.replay.sandbox import StepInfo, replay_sandbox
from nanguard.remedies.trial import Trial

# The identity. It shows its operand when the interpreter runs it, and nothing when compiled.
_probe = Primitive("nanguard_probe")
_probe.def_abstract_eval(lambda aval, **_: aval)
mlir.register_lowering(_probe, lambda _, value, **__: [value])


@_probe.def_impl
def _show(value: Any, *, note: Callable[[Any], None]) -> Any:
    note(value)
    return value


def _differentiate(primals: Any, tangents: Any, **params: Any) -> Any:
    return _probe.bind(*primals, **params), tangents[0]


def _batch(operands: Any, dims: Any, **params: Any) -> Any:
    return _probe.bind(jax.numpy.moveaxis(operands[0], dims[0], 0), **params), 0


ad.primitive_jvps[_probe] = _differentiate
ad.primitive_transposes[_probe] = lambda cotangent, *_, **__: [cotangent]
batching.primitive_batchers[_probe] = _batch


def _peek(value: Any, note: Callable[[Any], None]) -> Any:
    if isinstance(value, jax.core.Tracer):
        return _probe.bind(value, note=note)
    note(value)
    return value


@contextlib.contextmanager
def edited(trial: Trial) -> Iterator[None]:
    """In its body JAX traces the edited text, and keeps that apart from the run's own traces."""
    with trial.in_functions(_peek), traced_afresh():
        yield


class _JittedCall:
    """The function and the static arguments behind a program. It holds no array."""

    def __init__(self, parameters: dict[str, Any], tree: Any, flat: Any, *call: Any) -> None:
        function, *_, args, kwargs = call  # JAX 0.9 has one more in between
        self.function = weakref.ref(function)  # or else JAX could never free what it has traced
        self.parameters = parameters | {"jaxpr": None}
        self.tree = tree
        traced, named = tree.unflatten(flat[len(flat) - tree.num_leaves :])
        waiting = list(traced)
        self.static: dict[int, Any] = {}
        for at, each in enumerate(args):
            if waiting and _same_leaves(each, waiting[0]):
                waiting.pop(0)
            else:
                self.static[at] = each
        if waiting:
            raise ValueError("the static arguments cannot be told from the others")
        self.static_named = {name: each for name, each in kwargs.items() if name not in named}

    def __call__(self, *flat: Any) -> Any:
        traced, named = self.tree.unflatten(flat[len(flat) - self.tree.num_leaves :])
        args = list(traced)
        for at, each in self.static.items():
            args.insert(at, each)
        return self.function()(*args, **named, **self.static_named)  # type: ignore[misc]


def _same_leaves(one: Any, other: Any) -> bool:
    first, second = (jax.tree.leaves(each) for each in (one, other))
    same_kind = bool(first) or type(one) is type(other)
    return same_kind and list(map(id, first)) == list(map(id, second))


_calls: weakref.WeakKeyDictionary[Program, _JittedCall] = weakref.WeakKeyDictionary()


def remember_call(program: Program, parameters: dict[str, Any], call: Sequence[Any]) -> None:
    """`call` is the tree of traced arguments, its leaves, the function, and `args` and `kwargs`."""
    with contextlib.suppress(Exception):  # The step then gets no patch.
        _calls[program] = _JittedCall(parameters, *call)


def retraced(program: Program, args: Sequence[Any], trial: Trial) -> Program | None:
    """None where the function is not known, as for one that was compiled ahead of time."""
    call = _calls.get(program)
    if call is None or (function := call.function()) is None:
        return None
    # What a step draws while it is traced is no batch, so only a draw that happens gives up.
    state = StepInfo(function).random_state((), {})
    with replay_sandbox(state, draws_kept=True), edited(trial):
        jaxpr = jax.make_jaxpr(lambda *flat: call(*flat))(*args)
    return Program(call.parameters | {"jaxpr": jaxpr})
