"""How a guard is tied to one model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from nanguard.core.stats import ScanResult
from nanguard.integrations.keras._versions import is_keras_2
from nanguard.patching.patches import shadowed


class Training(Protocol):
    """How one backend's adapter is joined to one model and its optimizers."""

    def train_function(self) -> Callable[..., Any]:
        """A guarded one, for the model as it is now compiled."""


@dataclass(eq=False)
class Link:
    guard: Any = None
    optimizers: Sequence[Any] = ()
    training: Training | None = None
    train_function: Any = None
    logs: Any = None  # what watches the metrics that `train_function` returns
    at_start: ScanResult | None = None  # the variables when `fit` began; None outside `fit`
    loaded: str | None = None  # what the checkpoint that was last loaded held of a guard


def link_of(model: Any) -> Link:
    # On the model itself: a link refers to its model, so a weak mapping would never let go.
    return vars(model).setdefault("_nanguard_link", Link())


def unlink(model: Any) -> None:
    """Has the model train as if it had never been guarded."""
    link = vars(model).pop("_nanguard_link")
    if model.train_function in (None, link.train_function):
        model.make_train_function(force=True)  # now, since a `fit` may be under way


def rebuilt_train_function(model: Any, train_step: Callable[..., Any]) -> Callable[..., Any]:
    """What Keras makes of `train_step`, with the options that the model was compiled with."""
    with shadowed(model, "train_step", train_step):
        model.make_train_function(force=True)
    made = model.train_function

    def train_function(*args: Any, **kwargs: Any) -> Any:
        with shadowed(model, "train_step", train_step):  # Keras 2 looks it up as it traces.
            return made(*args, **kwargs)

    return train_function if is_keras_2(model) else made
