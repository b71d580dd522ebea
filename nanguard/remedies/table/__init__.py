"""The table of remedies, by operation and cause, the most faithful first."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Iterator

from nanguard.remedies.fault import Fault, Remedy
from nanguard.remedies.source import Address
from nanguard.remedies.syntax import Op
from nanguard.remedies.table import bounds, masks, precision, reductions, stable

Maker = Callable[[Fault, Op], Iterator[Remedy]]

CAUSES = frozenset(
    "domain singularity overflow empty-reduction all-masked masked-branch infeasible".split()
)
_ROWS: dict[str, tuple[Maker, ...]] = {
    "log": (stable.stable_log, bounds.floor),
    "log1p": (stable.stable_log, bounds.floor_above_one),
    "log2 log10 sqrt rsqrt pow lgamma gammaln digamma": (bounds.floor,),
    "acosh": (bounds.floor_above_one,),
    "acos asin atanh erfinv logit": (bounds.clip,),
    "exp": (stable.stable_exp, bounds.cap),
    "expm1 exp2 sinh cosh": (bounds.cap,),
    "div": (stable.shifted_softmax, bounds.root_in_denominator, bounds.denominator),
    "reciprocal": (bounds.denominator,),
    "norm": (bounds.spread,),
    "cosine_similarity cosine_distance": (bounds.epsilon_argument,),
    "atan2": (bounds.off_origin,),
    "cholesky inv inverse solve logdet slogdet": (bounds.jitter,),
    "mean": (reductions.mean,),
    "var": (reductions.one_element,),
    "std": (reductions.one_element, bounds.spread),
    "ctc_loss": (reductions.ctc,),
    "cross_entropy nll_loss mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits": (reductions.loss,),
}
_TABLE = {name: makers for names, makers in _ROWS.items() for name in names.split()}
_SINGULAR_AT_ZERO = ("sqrt", "pow", "norm", "std", "acos", "acosh", "atan2")
_MOST_WATCHED = 24  # operations outside the fault's own statement


def to_watch(fault: Fault) -> set[Address]:
    """The expressions whose values the remedies may ask for."""
    names = (*_TABLE, "where", "softmax", "log_softmax")
    nodes: list[ast.AST] = []
    for op in (*fault.ops, *itertools.islice(fault.near(*names), _MOST_WATCHED)):
        given = [each for each in op.keywords.values() if each in ast.walk(op.node)]
        nodes += [op.node, *(each for each in op.args if each in ast.walk(op.node)), *given]
    readable = (each for each in nodes if not isinstance(getattr(each, "ctx", None), ast.Store))
    return {fault.source.addresses[each] for each in readable if not _is_literal(each)}


def _is_literal(node: ast.AST) -> bool:
    return isinstance(node, ast.Constant | ast.Tuple | ast.List | ast.Lambda | ast.GeneratorExp)


def remedies(fault: Fault) -> Iterator[Remedy]:
    if fault.cause == "all-masked":
        for op in fault.ops:
            yield from masks.padding_mask(fault, op)
        yield from masks.finite_mask(fault)
        return
    alone = []
    for op in _suspects(fault):
        for remedy in _remedies_of(fault, op):
            together = _with_siblings(fault, op, remedy)
            alone += [remedy] if together is not remedy else []
            yield together
    yield from alone
    if fault.cause == "overflow":  # An exp that is merely huge may overflow a later product.
        inputs = {each for op in _suspects(fault) for each in fault.syntax.sources_of(op.node)}
        for op in fault.near("exp"):
            yield from _remedies_of(fault, op) if op.node in inputs else ()
    elif fault.cause == "masked-branch":  # A mask's -inf may have been multiplied by 0.
        yield from masks.finite_mask(fault)


def _remedies_of(fault: Fault, op: Op) -> Iterator[Remedy]:
    if fault.cause == "infeasible" and op.name != "ctc_loss":
        return
    makers = _TABLE.get(op.name, ())
    found = [each for make in makers for each in make(fault, op)]
    yield from (each for each in found if each.kind == "stable")
    others = [each for each in found if each.kind != "stable"]
    if fault.cause == "masked-branch":
        yield from masks.safe_input(fault, op)
        if selection := masks.selection_of(fault, op):  # what it drops may change
            others = [each._replace(watched=[selection[0].node]) for each in others]
    if fault.cause == "overflow":
        yield from precision.in_float32(fault, op)
    yield from others


def _suspects(fault: Fault) -> list[Op]:
    """A site names a line, and the values show which of its operations is at fault."""
    ranks: dict[int, list[Op]] = {}
    for op in fault.ops:
        result, operands = fault.held(op.node), [fault.held(each) for each in op.args]
        if result is None:
            continue
        if not result.finite and all(each is None or each.finite for each in operands):
            rank = 0
        elif op.name in _TABLE:
            rank = 1 if op.name in _SINGULAR_AT_ZERO and result.has_zero else 2
        else:
            continue
        ranks.setdefault(rank, []).append(op)
    return [*ranks.get(0, ()), *ranks.get(1, ())] or ranks.get(2, [])


def _with_siblings(fault: Fault, op: Op, remedy: Remedy) -> Remedy:
    """If log(p) failed in this step, log(1 - p) beside it will fail in another."""
    for other in _siblings(fault, op):
        options = list(_remedies_of(fault, other))
        alike = [each for each in options if each.kind == remedy.kind]
        for each in (alike or (options if op.name == "log" else []))[:1]:
            remedy = remedy._replace(
                changes=[*remedy.changes, *each.changes],
                watched=[*remedy.watched, *each.watched],
                scale=remedy.scale or each.scale,
            )
    return remedy


def _siblings(fault: Fault, op: Op) -> Iterator[Op]:
    syntax = fault.syntax
    for other in fault.near(op.name):
        nested = other.node in ast.walk(op.node) or op.node in ast.walk(other.node)
        if nested or not fault.held(other.node):
            continue
        if op.name == "div":
            below = [syntax.op(syntax.value_of(each.args[-1])) for each in (op, other)]
            alike = below[0] and below[1] and below[0].name == below[1].name
            if alike and _is_close(op, other) and fault.held(other.args[-1]):
                yield other
        elif op.name == "log":
            if _is_probability(fault, op) and _is_probability(fault, other):
                yield other
        elif _is_close(op, other):
            yield other


def _is_close(op: Op, other: Op) -> bool:
    """Twins, such as the losses of the positives and of the negatives, stand side by side."""
    return abs(op.node.lineno - other.node.lineno) <= 2


def _is_probability(fault: Fault, op: Op) -> bool:
    held = fault.array(op.args[0])
    guarded = fault.syntax.match(op.args[0], "add", "clamp", "clip", "clip_by_value", "maximum")
    return held is not None and held.low >= 0 and held.high <= 1 and not guarded
