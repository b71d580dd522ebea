"""Judges an eager update on the host, and runs it or not."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import tensorflow as tf

from nanguard.backends.tensorflow._gate import Gate, buffer_faults, check_faults, host_loss
from nanguard.backends.tensorflow._measure import RATE_NAME, limit_for
from nanguard.backends.tensorflow._repair import repair, restore_buffers
from nanguard.backends.tensorflow._update import (
    COLLAPSE,
    LARGEST_RATE,
    Gradients,
    Suspects,
    Update,
)
from nanguard.backends.tensorflow._variables import EAGER, is_inexact, names_of
from nanguard.core.decision import COLLAPSED_SCALE
from nanguard.core.measurements import Fault, Measurements, Role, faults_in, scalar_faults
from nanguard.core.monitor import Decision
from nanguard.core.scan import scan_arrays
from nanguard.core.stats import ScanResult, Stats


def examine(gate: Gate, update: Update, suspects: Suspects) -> Measurements:
    scale = 1.0 if update.loss_scale is None else float(update.loss_scale)
    limit = limit_for(list(update.gradients.values()))
    gradients, tamed = _scan_stages(gate, suspects, scale, limit)
    dead = gate.check_up(suspects.buffers)
    faults = [*buffer_faults(suspects), *_rate_faults(update)]
    if not (gradients.finite and gradients.norm > limit):  # else the overflow is what failed them
        faults += check_faults(suspects)
    loss = host_loss(suspects)
    sound_otherwise = not (faults or dead) and math.isfinite(loss or 0.0)
    excused = update.dynamic_scale and not gradients.finite and sound_otherwise
    if update.dynamic_scale and not gradients.finite and scale < COLLAPSED_SCALE:
        faults.append(Fault(Role.SCALE, COLLAPSE, Stats(absmax=scale)))
        excused = False
    if not (excused or (sound_otherwise and gradients.finite)):
        dead = dead or gate.dead_weights()
    return Measurements(loss, gradients, faults + dead, limit, tamed, excused, site=suspects.site)


def carry_out(gate: Gate, update: Update, suspects: Suspects, evidence: Measurements) -> Decision:
    """Runs the update if the policy allows. A bad result is undone, and added to the evidence."""
    ruling = gate.monitor.judge(evidence.reading())
    if ruling.verdict.apply:
        variables = gate.updated() if update.verify else []
        copies = EAGER.read(variables)
        _run(update, ruling)
        ruined = _result_faults(variables, copies) if variables else []
        if ruined:
            evidence.faults = [*evidence.faults, *ruined]
            ruling = gate.monitor.judge(evidence.reading())
            if not ruling.verdict.apply:
                EAGER.write(variables, copies)
    if ruling.verdict.sanitize or not ruling.verdict.apply:
        restore_buffers(suspects.buffers, bool(ruling.verdict.sanitize))
    return ruling


def _run(update: Update, ruling: Decision) -> None:
    gradients, verdict, factor = update.gradients, ruling.verdict, ruling.state.lr_scale
    if verdict.sanitize or verdict.scale != 1.0:
        gradients = repair(gradients, bool(verdict.sanitize), verdict.scale, update.loss_scale)
    with contextlib.nullcontext() if factor == 1.0 else update.scaled_rate(factor):
        update.run(gradients)


def _scan_stages(
    gate: Gate, suspects: Suspects, scale: float, limit: float
) -> tuple[ScanResult, bool]:
    """The first stage that is bad, or else the first; and whether our clip has tamed it."""

    def sound(result: ScanResult) -> bool:
        return result.finite and result.norm <= limit

    stages = suspects.stages
    first = _scan(gate, stages[0], scale)
    later = stages[1 : -1 if suspects.just_clipped else None]
    results = [first, *(_scan(gate, stage, scale) for stage in later)]
    bad = next((result for result in results if not sound(result)), None)
    if bad is None:
        return first, False
    return bad, suspects.clip is not None and sound(_scan(gate, stages[-1], scale))


def _scan(gate: Gate, gradients: Gradients, scale: float) -> ScanResult:
    names = [gate.names[gate.places[key]] for key in gradients]
    result = scan_arrays(names, list(gradients.values()))
    if scale == 1.0 or not scale > 0.0:
        return result
    rows = [s._replace(absmax=s.absmax / scale, norm=s.norm / scale) for _, s in result.items()]
    return ScanResult(names, rows)


def _rate_faults(update: Update) -> list[Fault]:
    rate = update.rate()
    value = 0.0 if rate is None else float(tf.convert_to_tensor(rate))
    return scalar_faults(
        Role.RATE, RATE_NAME, value * math.inf if abs(value) > LARGEST_RATE else value
    )


def _result_faults(variables: list[Any], copies: list[Any]) -> list[Fault]:
    inexact = [each for each in variables if is_inexact(each)]
    names = names_of(inexact)
    now = scan_arrays(names, inexact)
    if now.finite:
        return []
    return faults_in(Role.RESULT, now, scan_arrays(names, list(filter(is_inexact, copies))))
