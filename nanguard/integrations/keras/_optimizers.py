"""What the backends need to know of Keras's optimizers, private attributes included."""

from __future__ import annotations

import contextlib
from typing import Any

from nanguard.integrations.keras._variables import by_name
from nanguard.integrations.keras._versions import is_scaler, keras, optimizer_classes
from nanguard.patching.patches import shadowed


def optimizers_of(model: Any) -> list[Any]:
    """That of `compile`, and those that a custom model keeps as attributes, as a GAN does."""
    attributes, kinds = vars(model).values(), optimizer_classes(model)
    found = {id(each): each for each in attributes if isinstance(each, kinds)}
    wrapped = {id(core_of(each)) for each in found.values() if core_of(each) is not each}
    return [each for key, each in found.items() if key not in wrapped]


def core_of(optimizer: Any) -> Any:
    """The optimizer itself, or the one inside a loss scaler."""
    return optimizer.inner_optimizer if is_scaler(optimizer) else optimizer


def loss_scale(optimizer: Any) -> Any:
    """What the gradients that it is given have been multiplied by; None for nothing."""
    if core_of(optimizer) is optimizer:
        return optimizer.loss_scale_factor
    return optimizer.dynamic_scale.value


def build(optimizer: Any, variables: Any = None) -> list[Any]:
    """Builds the optimizer as its first update would, and returns the variables to update."""
    variables = list(optimizer._trainable_variables if variables is None else variables)
    if not optimizer.built:
        with keras.name_scope(optimizer.name, caller=optimizer):
            optimizer.build(variables)
        optimizer.built = True
    return variables


def state_of(optimizer: Any) -> dict[str, Any]:
    """Its variables, but for the learning rate, which is a scheduler's to set and no rollback's."""
    rates = (optimizer._learning_rate, core_of(optimizer)._learning_rate)
    return by_name(each for each in optimizer.variables if all(each is not r for r in rates))


def using_rate(optimizer: Any, rate: Any) -> contextlib.AbstractContextManager[None]:
    """Makes it use `rate` for a while, without touching its variable or its schedule."""
    tensor = keras.ops.convert_to_tensor(rate)
    return shadowed(core_of(optimizer), "_get_current_learning_rate", lambda: tensor)
