"""Adds to a bad step's diagnosis what only the steps around it can tell."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from torch import nn

from nanguard.backends.torch import _internals
from nanguard.backends.torch._protect.side_state.variables import TorchReader
from nanguard.core.incident import Diagnosis
from nanguard.guard.side_state import review
from nanguard.reporting.failures import WarnOnError

# What a network that has lost its normalisation dies of.
_SYMPTOMS = ("divergence", "overflow", "norm-overflow", "unknown")


class Surroundings(review.Surroundings):
    def __init__(self, warn_on_error: WarnOnError) -> None:
        super().__init__(TorchReader(), warn_on_error)
        self._once_training: dict[str, nn.Module] = {}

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

    def amend(self, diagnosis: Diagnosis) -> Diagnosis:
        if diagnosis.cause in _SYMPTOMS and (cure := self.left_in_eval_mode()):
            return replace(diagnosis, fix=f"{cure}. Otherwise, {diagnosis.fix}")
        return diagnosis
