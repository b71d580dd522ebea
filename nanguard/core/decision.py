"""The one decision, as a pure function of a step's statistics and a small state.

It runs on the host and inside graphs alike; see `ops` for the rules that this imposes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nanguard.core import spikes
from nanguard.core.ops import Flag, Ops, Scalar
from nanguard.core.policy import Policy
from nanguard.core.spikes import Level

# Codes are floats, so that graphs need no casts.
HEALTHY, NONFINITE, OVERFLOW, SPIKE = 0.0, 1.0, 2.0, 3.0
APPLY, WARN, CLIP, SANITIZE, SKIP, HALT = 0.0, 1.0, 2.0, 3.0, 4.0, 5.0
KIND_NAMES = {NONFINITE: "nonfinite", OVERFLOW: "overflow", SPIKE: "spike"}
ACTION_NAMES = {WARN: "warn", CLIP: "clip", SANITIZE: "sanitize", SKIP: "skip", HALT: "raise"}
_SPIKE_ACTIONS = {"ignore": APPLY, "warn": WARN, "clip": CLIP, "skip": SKIP}

# The last 100 steps are bits in five words, since float32 counts exactly only to 2**24.
WINDOW, _WORDS, _TOP_BIT = 100, 5, 2.0**19
# Five spikes in a row, or a lasting one in five, are a new level: the history starts over.
_PRESSURE_DECAY, _NEW_LEVEL = 0.95, 4.0


class DecisionInput(NamedTuple):
    """What one step showed. `loss` and `norm` may hold anything where a flag disowns them."""

    loss: Scalar
    has_loss: Flag
    norm: Scalar  # of all gradients, before any clipping
    nonfinite: Flag  # NaN or Inf in anything that the guard watches
    overflow: Flag  # the norm exceeds the limit
    unfixable: Flag = False  # `nonfinite`, and zeroing gradients would not help
    fatal: Flag = False  # `nonfinite`, and skipping would not help
    clipped: Flag = False  # an overflow-proof clip has already tamed the norm
    excused: Flag = False  # a loss scaler's ordinary overflow; the scaler skips it


class State(NamedTuple):
    halted: Scalar = 0.0  # freezes updates until the host has rolled back or raised
    lr_scale: Scalar = 1.0  # set by rollbacks; adapters apply it to each update
    streak: Scalar = 0.0
    recent_bad: Scalar = 0.0
    pressure: Scalar = 0.0
    window: tuple[Scalar, ...] = (0.0,) * _WORDS
    loss: Level = Level()
    norm: Level = Level()


class Verdict(NamedTuple):
    kind: Scalar  # above HEALTHY for an incident
    action: Scalar
    apply: Flag  # whether the update runs
    sanitize: Flag  # whether bad elements are zeroed, and bad buffers restored, first
    scale: Scalar  # for the gradients; below 1 where a spike is clipped


class Decision(NamedTuple):
    """What `decide` was given, and what it returned."""

    given: DecisionInput
    state: State
    verdict: Verdict


_ALL_CLEAR = Verdict(HEALTHY, APPLY, apply=True, sanitize=False, scale=1.0)


def decide(ops: Ops, policy: Policy, state: State, given: DecisionInput) -> tuple[State, Verdict]:
    where, not_ = ops.where, ops.not_
    halted = state.halted > 0.0
    live = not_(halted | given.excused)
    faulty = live & (given.nonfinite | given.overflow)
    sound = live & not_(faulty)
    spike, scale, pressure, loss, norm = _watch_levels(ops, policy, state, given, sound)
    if sound is True and spike is False and not state.recent_bad:
        return State(0.0, state.lr_scale, 0.0, 0.0, pressure, state.window, loss, norm), _ALL_CLEAR

    tamed = given.clipped & not_(given.nonfinite) & (policy.action != "raise")
    bad = faulty & not_(tamed)
    streak = where(bad, state.streak + 1.0, where(live, 0.0, state.streak))
    window, recent_bad = _slide(ops, state, bad)
    on_bad = _answer(ops, policy, given, streak, recent_bad)
    on_sound = where(spike, _SPIKE_ACTIONS[policy.spike], where(halted, SKIP, APPLY))
    action = where(bad, on_bad, where(faulty, CLIP, on_sound))
    fault = where(given.nonfinite, NONFINITE, OVERFLOW)
    kind = where(faulty, fault, where(spike, SPIKE, HEALTHY))

    latch = where(action >= HALT, 1.0, state.halted)
    apply = action < SKIP
    return (
        State(latch, state.lr_scale, streak, recent_bad, pressure, window, loss, norm),
        Verdict(kind, action, apply, apply & (action >= SANITIZE), scale),
    )


def _answer(
    ops: Ops, policy: Policy, given: DecisionInput, streak: Scalar, recent: Scalar
) -> Scalar:
    if policy.action == "warn":
        return WARN
    if policy.action == "raise":
        return HALT
    too_often = recent > policy.max_bad_fraction * WINDOW + 1e-3
    exhausted = given.fatal | (streak >= float(policy.patience)) | too_often
    mild = ops.where(given.unfixable, SKIP, SANITIZE) if policy.action == "sanitize" else SKIP
    return ops.where(exhausted, HALT, mild)


def _slide(ops: Ops, state: State, bad: Flag) -> tuple[tuple[Scalar, ...], Scalar]:
    entering = carry = ops.where(bad, 1.0, 0.0)
    words = []
    for word in state.window:
        top = ops.where(word >= _TOP_BIT, 1.0, 0.0)
        words.append((word - top * _TOP_BIT) * 2.0 + carry)
        carry = top
    return tuple(words), state.recent_bad + entering - carry


def _watch_levels(
    ops: Ops, policy: Policy, state: State, given: DecisionInput, sound: Flag
) -> tuple[Flag, Scalar, Scalar, Level, Level]:
    if policy.spike == "ignore":
        return False, 1.0, state.pressure, state.loss, state.norm
    norm_spike = sound & spikes.is_spike(ops, state.norm, given.norm)
    spike = norm_spike | (sound & given.has_loss & spikes.is_spike(ops, state.loss, given.loss))
    scale, pressure, admit = 1.0, state.pressure * _PRESSURE_DECAY, sound
    if spike is not False:
        pressure, admit = pressure + ops.where(spike, 1.0, 0.0), sound & ops.not_(spike)
        if policy.spike == "clip":
            typical = state.norm.mean + ops.sqrt(state.norm.variance)
            above = spike & (given.norm > typical)
            scale = ops.where(above, typical / ops.where(above, given.norm, 1.0), 1.0)
    new_level = pressure > _NEW_LEVEL
    return (
        spike,
        scale,
        ops.where(new_level, 0.0, pressure),
        spikes.learn(ops, state.loss, given.loss, admit & given.has_loss, new_level),
        spikes.learn(ops, state.norm, given.norm, admit, new_level),
    )


def flatten(state: State) -> list[Scalar]:
    return [*state[:5], *state.window, *state.loss, *state.norm]


def unflatten(values: Sequence[Scalar]) -> State:
    halted, lr_scale, streak, recent_bad, pressure, *rest = values
    window, levels = tuple(rest[:_WORDS]), rest[_WORDS:]
    half = len(Level._fields)
    loss, norm = Level(*levels[:half]), Level(*levels[half:])
    return State(halted, lr_scale, streak, recent_bad, pressure, window, loss, norm)
