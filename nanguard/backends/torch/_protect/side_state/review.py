"""Adds to a bad step's diagnosis what only the steps around it can tell."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

from torch import nn

from nanguard.backends.torch import _internals
from nanguard.backends.torch._protect.side_state.carried import CarriedState
from nanguard.backends.torch._protect.side_state.sums import SumWatch
from nanguard.core.incident import Diagnosis
from nanguard.diagnosis.trace import Trace
from nanguard.reporting.failures import WarnOnError

# What a network that has lost its normalisation dies of.
_SYMPTOMS = ("divergence", "overflow", "norm-overflow", "unknown")
_READING = "reading the script's variables"


class Surroundings:
    """What is remembered of the script around one optimizer."""

    def __init__(self, warn_on_error: WarnOnError) -> None:
        self.warn_on_error = warn_on_error
        self.sums = SumWatch()
        self.carried = CarriedState()
        self._once_training: dict[str, nn.Module] = {}

    def after_skip(self, loss: float | None) -> None:
        if not math.isfinite(loss or 0.0):
            with self.warn_on_error(_READING):
                self.sums.after_bad_loss()

    def after_good_update(self, say_once: Callable[[str, str], None]) -> None:
        """Call while `sums.waiting`."""
        with self.warn_on_error(_READING):
            if text := self.sums.after_good_update():
                say_once("sum", text)

    def note_modes(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        """Call at an update, now and then."""
        for name, module in modules:
            if module.training and _internals.is_norm_layer(module):
                self._once_training[name] = module

    def left_in_eval_mode(self) -> str | None:
        """The cure, if layers that normalised by the batch at earlier updates no longer do."""
        frozen = [name for name, each in self._once_training.items() if not each.training]
        if not frozen:
            return None
        return (
            f"normalisation layers that were in train mode at earlier updates are in eval mode "
            f"({len(frozen)}, first: {frozen[0].rstrip('.') or 'the model'}). Unless that is "
            "meant, call model.train() after validation"
        )


class Review:
    """The `Reviewer` of one bad step."""

    def __init__(self, step: int, surroundings: Surroundings) -> None:
        self.batch_is_clean = False
        self._step = step
        self._surroundings = surroundings

    def known(self) -> Diagnosis | None:
        found = None
        with self._surroundings.warn_on_error(_READING):
            found = self._surroundings.carried.on_bad_step(self._step)
        self.batch_is_clean = found is not None
        return found

    def amend(self, diagnosis: Diagnosis, trace: Trace | None) -> Diagnosis:
        around = self._surroundings
        if trace is not None:
            with around.warn_on_error(_READING):
                plain, diagnosis = diagnosis, around.carried.review(self._step, trace, diagnosis)
                self.batch_is_clean = diagnosis is not plain
        if diagnosis.cause in _SYMPTOMS and (cure := around.left_in_eval_mode()):
            return replace(diagnosis, fix=f"{cure}. Otherwise, {diagnosis.fix}")
        return diagnosis
