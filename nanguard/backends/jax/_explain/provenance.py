"""Where an equation came from: the user's line, the phase, and a derivative's own operation."""

from __future__ import annotations

import contextlib
import functools
import itertools
import re
from collections.abc import Hashable, Iterator
from pathlib import Path
from types import CodeType
from typing import NamedTuple

import jax

from nanguard.backends.jax import _internals
from nanguard.backends.jax._compile.graph import Node
from nanguard.backends.jax._protect.transform import nested
from nanguard.core.sites import Site, is_own_file, is_user_file, site_among
from nanguard.diagnosis.trace import Record, Trace, Value

_JAX = str(Path(jax.__file__).parent / "_")
# The parts of JAX that users call by name. The rest is the machinery of tracing.
_LIBRARY = re.compile(r"_src.(numpy|nn|scipy|ops|random|image|lax.linalg)\b(?!.ufunc_api)")
_OPTAX_UPDATE = re.compile(r"optax.*:(update|update_fn|apply_updates)$")
_ROUTINES = frozenset(
    "svd svdvals eig eigh eigvals eigvalsh qr lu cholesky solve inv pinv lstsq det slogdet expm "
    "sqrtm solve_triangular cho_solve cho_factor polar".split()
)
_PREPARING = frozenset({"reshape", "transpose", "move", "cast"})
_INTERNAL_SCOPES = frozenset({"rematted_computation", "checkpoint", "shard_map"})


class Provenance(NamedTuple):
    site: Site | None
    module: str | None
    phase: str
    call: Hashable  # the innermost call outside JAX, which a derivative shares with its operation
    differentiated: bool
    functions: frozenset[str | None]  # of the libraries and the user, on the way here
    routine: str | None  # of linear algebra, whose primitives mean nothing to its caller


def provenance(node: Node, caller: Site | None) -> Provenance:
    """An equation's frames end at its `jit`, which may be a library's that `caller` has called."""
    frames = list(_frames(node))
    scopes, transforms = _internals.scopes_of(node.stack)
    phase = "forward"
    if any(_is_update(code) for code, _, _ in frames):
        phase = "update"
    elif "transpose" in transforms and "rematted_computation" not in scopes:
        phase = "backward"
    lines = (
        (code.co_filename, _internals.line_of(code, at), name)
        for code, at, name in frames
        if name is not None
    )
    site = site_among(lines)
    if site is not None and caller is not None and not is_user_file(site.file):
        site = caller._replace(inside=site) if is_user_file(caller.file) else site
    call = next(((code, at) for code, at, _ in frames if not _is_inner(code.co_filename)), None)
    module = ".".join(each for each in scopes if _is_module(each))
    functions = frozenset(name for *_, name in frames)
    return Provenance(
        site, module or None, phase, call, "jvp" in transforms, functions, _routine(frames)
    )


def _routine(frames: list[tuple[CodeType, int, str | None]]) -> str | None:
    """The outermost public function of JAX's `linalg` modules. A norm is just arithmetic."""
    inner = itertools.takewhile(lambda frame: _is_inner(frame[0].co_filename), frames)
    names = [code.co_name for code, _, _ in inner if code.co_filename.endswith("linalg.py")]
    found = next((each for each in reversed(names) if each[0].isalpha()), None)
    return found if found in _ROUTINES else None


def _frames(node: Node) -> Iterator[tuple[CodeType, int, str | None]]:
    """With the function's name, or None for machinery."""
    chain = node.eqn, *node.callers
    for eqn in chain:
        for code, at in _internals.frames_of(eqn, is_outermost=eqn is chain[-1]):
            file = code.co_filename
            hidden = is_own_file(file) or (_is_jax(file) and not _LIBRARY.search(file))
            yield code, at, None if hidden else code.co_name


def _is_jax(file: str) -> bool:
    return file.startswith(_JAX)


def _is_inner(file: str) -> bool:
    return file.startswith((_JAX, contextlib.__file__)) or is_own_file(file)


@functools.lru_cache(maxsize=4096)
def _is_update(code: CodeType) -> bool:
    in_optax = _OPTAX_UPDATE.search(f"{code.co_filename}:{code.co_name}")
    return code is nested.__code__ or in_optax is not None


def _is_module(scope: str) -> bool:
    return scope not in _INTERNAL_SCOPES and "->" not in scope  # `einsum` names its scope so


def link_derivatives(trace: Trace, origins: list[Provenance]) -> None:
    """Sets `forward` on backward records. `origins` has an entry for each record.

    JAX computes part of a derivative, such as 0.5 / sqrt(x), right after the operation itself.
    Those records become backward ones here.
    """
    early = _early_derivatives(trace, origins)
    latest: dict[Hashable, Record] = {}
    touched: dict[tuple[Hashable, Value], Record] = {}
    for record, origin in zip(trace.records, origins, strict=True):
        call = origin.call
        if record in early:
            record.phase, record.forward = "backward", latest.get(call)
        elif record.phase == "backward":
            record.forward = _forward_of(record, call, origins, touched) or latest.get(call)
        elif record.op not in _PREPARING or call not in latest:
            latest[call] = record
            touched.update(((call, value), record) for value in record.inputs)
            touched.update(((call, value), record) for value in record.outputs)
        if record.forward is not None:
            record.site = None


def _early_derivatives(trace: Trace, origins: list[Provenance]) -> set[Record]:
    """The forward records that serve only backward ones, and follow their call's own operation."""
    followers: set[Record] = set()
    for _, run in itertools.groupby(trace.records, lambda record: origins[record.index].call):
        computing = itertools.dropwhile(lambda record: record.op in _PREPARING, run)
        followers.update(itertools.islice(computing, 1, None))
    primal = {value for _, value in trace.targets}
    derivative: set[Value] = set()
    found = set()
    for record in reversed(trace.records):
        follows = origins[record.index].differentiated and record in followers
        follows &= record.op not in ("sum", "sqrt")  # of a norm whose own value goes unused
        serves = primal.isdisjoint(record.outputs) and not derivative.isdisjoint(record.outputs)
        if record.phase == "forward" and follows and serves:
            found.add(record)
        if record.phase == "backward" or record in found:
            derivative.update(record.inputs)
        elif record.op != "move" or not primal.isdisjoint(record.outputs):
            primal.update(record.inputs)  # but not for `scan` stacking what it saves
    return found


def _forward_of(
    record: Record,
    call: Hashable,
    origins: list[Provenance],
    touched: dict[tuple[Hashable, Value], Record],
) -> Record | None:
    """By what the forward pass saved for this record; failing that, by its incoming gradient."""
    makers = [value.producer for value in record.inputs if value.producer is not None]
    linked = [each for each in makers if each.forward and origins[each.index].call == call]
    saved = [each.forward for each in linked if origins[each.index].phase == "forward"]
    saved += [touched[call, value] for value in record.inputs if (call, value) in touched]
    return next(iter([*saved, *(each.forward for each in linked)]), None)
