"""Why a launch wrote NaN or Inf. A kernel cannot be looked into, so it is experimented on.

Each experiment keeps the arguments of some functions out of one kind of trouble, and runs the
kernel again on copies of its inputs. One that makes the output finite has found the cause.
"""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import numpy as np

from nanguard.backends.numpy._opencl.launch import Launch
from nanguard.diagnosis.fixes import fix_for


class Finding(NamedTuple):
    cause: str
    detail: str
    fix: str | None = None


class _Experiment(NamedTuple):
    functions: str
    macro: str
    finding: Finding  # {} in its detail stands for the functions' names


_ROOTS_AND_LOGS = "log|log2|log10|sqrt|rsqrt"
_POSITIVE = "keep the argument positive, as with fmax(x, 1e-12f)"
_NEGATIVE = Finding("domain", "{} is given a negative number", _POSITIVE)
_EXPERIMENTS = (
    _Experiment(
        "exp|exp2|exp10|expm1|sinh|cosh",
        "(f, x) f((x) > 15 ? 15 : (x))",
        Finding(
            "overflow",
            "{} overflows",
            "use a form that cannot: the built-in tanh, or a softmax that subtracts the maximum "
            "first; or bound the argument with fmin",
        ),
    ),
    _Experiment(_ROOTS_AND_LOGS, "(f, x) f(fabs(x))", _NEGATIVE),
    _Experiment("pow|powr", "(f, x, y) f(fabs(x), y)", _NEGATIVE),
    _Experiment(
        "acos|asin",
        "(f, x) f((x) > 1 ? 1 : (x) < -1 ? -1 : (x))",
        Finding("domain", "{} is given a number outside [-1, 1]", "use clamp(x, -1.0f, 1.0f)"),
    ),
    _Experiment(
        _ROOTS_AND_LOGS,
        "(f, x) f((x) == 0 ? 1e-12f : (x))",
        Finding("singularity", "{} is given 0", _POSITIVE),
    ),
    _Experiment(
        "exp|exp2|exp10",
        "(f, x) f((x) < -15 ? -15 : (x))",
        Finding("singularity", "{} underflows to 0", "subtract the maximum before exp"),
    ),
)
_FAST_MATH = re.compile(r"-cl-(fast-relaxed-math|unsafe-math-optimizations|denorms-are-zero)")


def find_cause(launch: Launch, may_replay: bool) -> Finding:
    finding = _bad_argument(launch)
    if finding is None and may_replay and launch.can_run_again:
        finding = _by_experiment(launch)
    return finding or _by_magnitudes(launch)


def _bad_argument(launch: Launch) -> Finding | None:
    bad = [index for index, value in launch.scalars.items() if not value < math.inf]
    bad += [index for index, stats in launch.inputs().items() if stats.nan or stats.posinf]
    if not bad:
        return None
    detail = f"its argument {launch.argument_name(bad[0])} was not finite before the launch"
    return Finding("bad-input", detail, fix_for("numpy", "bad-input"))


def _by_experiment(launch: Launch) -> Finding | None:
    source, options, own_source = launch.source, launch.options, launch.own_source
    if launch.run_again(source, options) == {}:
        detail = "the same launch on the same inputs was finite when repeated"
        return Finding("transient", detail, fix_for("numpy", "transient"))
    if (flag := _FAST_MATH.search(options)) and launch.run_again(
        source, _FAST_MATH.sub("", options)
    ) == {}:
        return Finding("backend", f"it is finite without {flag[0]}", f"build it without {flag[0]}")
    for functions, macro, finding in _EXPERIMENTS:
        call = re.compile(rf"\b((?:native_|half_)?(?:{functions}))\s*\(")
        if names := dict.fromkeys(call.findall(own_source)):
            variant = f"#define NANGUARD_TRY{macro}\n" + call.sub(r"NANGUARD_TRY(\1, ", source)
            if launch.run_again(variant, options) == {}:
                return finding._replace(detail=finding.detail.format(" or ".join(names)))
    return None


def _by_magnitudes(launch: Launch) -> Finding:
    inputs = launch.inputs() or launch.before()  # With no other, it works in place.
    largest = max(inputs, key=lambda index: inputs[index].absmax)
    absmax, name = inputs[largest].absmax, launch.argument_name(largest)
    if absmax > math.sqrt(np.finfo(launch.arrays[largest].dtype).max):
        detail = f"probably an overflow: its argument {name} reaches {absmax:.3g}"
        return Finding("overflow", detail, fix_for("numpy", "overflow"))
    if re.search(r"/(?!\s*[1-9])", re.sub(r"#\s*include.*", "", launch.own_source)):
        detail = f"probably a division by 0: its inputs are at most {absmax:.3g} in size"
        fix = "keep the denominator away from 0, as with fmax(x, 1e-12f)"
        return Finding("singularity", detail, fix)
    return Finding("unknown", f"its inputs are at most {absmax:.3g} in size")
