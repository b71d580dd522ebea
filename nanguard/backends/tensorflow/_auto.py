"""What `nanguard.install` does once TensorFlow is imported."""

from __future__ import annotations

import functools

from nanguard.backends.tensorflow._moments import (
    CALLS,
    INSTALL,
    INSTALL_KERAS,
    KERAS_OPTIMIZER,
    PROTECT,
    RELEASES,
    SESSION,
    V1_OPTIMIZER,
)
from nanguard.backends.tensorflow._optimizers import dispatch
from nanguard.backends.tensorflow._supervisor import TensorFlowSupervisor
from nanguard.guard.automatic import automatic_supervisor
from nanguard.guard.run import RunSettings


def install(settings: RunSettings) -> None:
    dispatch.automatic = functools.partial(automatic_supervisor, TensorFlowSupervisor)
    # A script may take its gradients before it makes its optimizer, so these cannot wait for one.
    with RELEASES.supported():
        for moment in (PROTECT, CALLS, V1_OPTIMIZER, SESSION, INSTALL):
            moment.apply(settings)
    automatic_supervisor(TensorFlowSupervisor)  # A NaN may end a script that has no optimizer.


def install_for_keras(settings: RunSettings) -> None:
    """The Keras integration calls this, once Keras is imported and runs on TensorFlow."""
    KERAS_OPTIMIZER.apply(settings)
    INSTALL_KERAS.apply(settings)
