"""All that nanguard patches in TensorFlow, and in Keras's optimizers and variables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from nanguard.backends.tensorflow import _calls, _checks, _clip, _internals, _listeners, _probes
from nanguard.backends.tensorflow._explain import notices, tracing
from nanguard.backends.tensorflow._explain.replay import on_strategy_run
from nanguard.backends.tensorflow._internals import keras2
from nanguard.backends.tensorflow._moments import (
    CALLS,
    INSTALL,
    INSTALL_KERAS,
    KERAS_OPTIMIZER,
    PROTECT,
    REPLAY,
    SESSION,
    STRATEGY,
    TRACING,
    TRACING_XLA,
    V1_BRANCHES,
    V1_OPTIMIZER,
)
from nanguard.backends.tensorflow._optimizers import (
    keras2_optimizers,
    keras_optimizers,
    v1_optimizers,
)
from nanguard.backends.tensorflow._protect import side_state
from nanguard.backends.tensorflow._v1 import sessions
from nanguard.backends.tensorflow._v1.evaluation import on_nan_hook
from nanguard.backends.tensorflow._v1.graph import (
    on_add_checks,
    on_control_flow_switch,
    on_histogram,
)
from nanguard.patching.patches import Hook, Moment, Patch, table


def _rows(
    when: Moment, reason: str, probe: Callable[[], object], hooks: dict[str, Hook]
) -> Iterator[Patch]:
    for target, hook in hooks.items():
        # TensorFlow offers each of its functions in many modules.
        is_method = target.partition(":")[2].rpartition(".")[0].rpartition(".")[2][:1].isupper()
        aliases = () if is_method else ("tensorflow",)
        yield Patch(target, hook, when, reason, probe, _internals.unconverted, aliases)


def _switch(before: bool, hook: Hook) -> Any:
    return type("Switch", (), {"__bool__": lambda _: hook(lambda: bool(before))})()


_WRITES = "Nothing public tells of a write to a variable, and a skip has to restore buffers."
_GRADIENTS = "An optimizer sees neither the loss nor the gradients as they were before clipping."
_DRAWS = "A replay needs the batch that a graph drew, and must not draw another."
_UPDATES = "An optimizer has no callback that could withhold an update."
_NEW = "A check that fails before the first update must know that an optimizer is waiting."
_SCALED = "The guard judges the loss and the gradients without their scale."


def _keras_3_rows() -> Iterator[Patch]:
    write = f"{_internals.KERAS_BACKEND}:Variable.{_internals.KERAS_WRITE}"
    yield from _rows(PROTECT, _WRITES, _probes.keras_write, {write: _listeners.on_write})
    plain, scaler = "keras:optimizers.Optimizer", "keras:optimizers.LossScaleOptimizer"
    for when, reason, target, hook in (
        (KERAS_OPTIMIZER, _UPDATES, f"{plain}.apply", keras_optimizers.on_apply),
        (KERAS_OPTIMIZER, _UPDATES, f"{scaler}.apply", keras_optimizers.on_apply),
        (KERAS_OPTIMIZER, _SCALED, f"{scaler}.scale_loss", keras_optimizers.on_scale_loss),
        (INSTALL_KERAS, _NEW, f"{plain}.__init__", keras_optimizers.on_init),
    ):
        yield from _rows(when, reason, _probes.keras_update, {target: hook})


def _keras_2_rows(package: str) -> Iterator[Patch]:
    probe = functools.partial(_probes.keras_2_update, package)
    plain = [f"{package}:optimizers.Optimizer", f"{package}:optimizers.legacy.Optimizer"]
    scalers = [f"{package}.{each}" for each in keras2.SCALERS]
    hooks = keras2_optimizers
    for when, reason, owners, method, hook in (
        (KERAS_OPTIMIZER, _UPDATES, plain + scalers, "apply_gradients", hooks.on_apply_gradients),
        (KERAS_OPTIMIZER, _SCALED, scalers, "get_scaled_loss", hooks.on_scale_loss),
        (KERAS_OPTIMIZER, _SCALED, scalers, "get_unscaled_gradients", hooks.on_unscale),
        (INSTALL_KERAS, _NEW, plain, "__init__", hooks.on_init),
    ):
        yield from _rows(when, reason, probe, {f"{each}.{method}": hook for each in owners})


PATCHES = table(
    *_rows(
        PROTECT,
        _GRADIENTS,
        _probes.tape,
        {
            "tensorflow:GradientTape.__enter__": _listeners.on_tape_enter,
            "tensorflow:GradientTape.__exit__": _listeners.on_tape_exit,
            "tensorflow:GradientTape.gradient": _listeners.on_tape_gradient,
        },
    ),
    *_rows(
        PROTECT,
        _GRADIENTS,
        _probes.gradients,
        {
            "tensorflow:gradients": _listeners.on_gradients,
            "tensorflow:compat.v1.gradients": _listeners.on_gradients,
        },
    ),
    *(
        Patch(
            target,
            _listeners.on_write,
            PROTECT,
            _WRITES,
            functools.partial(_probes.write, target.rpartition(".")[2]),
            _internals.unconverted,
        )
        for target in _internals.VARIABLE_WRITES
    ),
    *_rows(
        PROTECT,
        "A replay has to draw the same random numbers.",
        _probes.random_draw,
        {"tensorflow:random.Generator.skip": _listeners.on_random_draw},
    ),
    *_rows(
        PROTECT,
        "A rollback must not leave an average of the weights that it gave up.",
        _probes.average,
        {"tensorflow:train.ExponentialMovingAverage.apply": side_state.on_average},
    ),
    *_rows(
        PROTECT,
        _DRAWS,
        _probes.draws,
        {
            f"{_internals.ITERATOR}._next_internal": _calls.on_draw,
            f"{_internals.ITERATOR}.get_next_as_optional": _calls.on_optional_draw,
        },
    ),
    *_rows(
        PROTECT,
        "A validation loss reaches no update, and shows only when the script reads it.",
        _probes.read,
        {_internals.HOST_READ: notices.on_read},
    ),
    *_rows(
        STRATEGY,
        _DRAWS,
        _probes.draws,
        {
            f"{_internals.DISTRIBUTED_ITERATOR}.get_next": _calls.on_draw,
            f"{_internals.DISTRIBUTED_ITERATOR}.get_next_as_optional": _calls.on_optional_draw,
        },
    ),
    *_rows(
        CALLS,
        "No callback may run in a compiled step, so the host reads its journal after each call.",
        _probes.function,
        {
            f"{_internals.FUNCTION}.__call__": _calls.on_function_call,
            f"{_internals.CONCRETE_FUNCTION}._call_flat": _calls.on_graph_call,
        },
    ),
    *(() if "keras" in keras2.PACKAGES else _keras_3_rows()),
    *(row for package in keras2.PACKAGES for row in _keras_2_rows(package)),
    *_rows(
        V1_OPTIMIZER,
        _UPDATES,
        _probes.v1_update,
        {"tensorflow:compat.v1.train.Optimizer.apply_gradients": v1_optimizers.on_apply_gradients},
    ),
    *_rows(
        SESSION,
        "The host reads the journal after each run, and restores buffers.",
        _probes.session,
        {
            f"{_internals.SESSION}.run": sessions.on_run,
            f"{_internals.SESSION}.make_callable": sessions.on_make_callable,
            f"{_internals.SESSION}.{_internals.KERAS_CALLABLE}": sessions.on_callable_from_options,
        },
    ),
    *_rows(
        SESSION,
        "It refuses a graph with branches, and the guard has added some.",
        _probes.session,
        {"tensorflow:compat.v1.add_check_numerics_ops": on_add_checks},
    ),
    Patch(
        _internals.CONTROL_FLOW_SWITCH,
        on_control_flow_switch,
        V1_BRANCHES,
        "Reference variables cannot enter the newer `cond`, and the public switch is for all time.",
        _probes.branch,
        _switch,
    ),
    *_rows(
        INSTALL,
        _NEW,
        _probes.v1_update,
        {"tensorflow:compat.v1.train.Optimizer.__init__": v1_optimizers.on_init},
    ),
    *_rows(
        INSTALL,
        "TensorFlow's clip overflows, and spreads one NaN to all gradients.",
        _probes.clip,
        {"tensorflow:clip_by_global_norm": _clip.on_plain_clip},
    ),
    *_rows(
        INSTALL,
        "A failed check would end the run before the policy could skip the step.",
        _probes.checks,
        {
            "tensorflow:debugging.check_numerics": _checks.on_plain_check,
            "tensorflow:raw_ops.CheckNumerics": _checks.on_plain_check,
            _internals.INNER_CHECK: _checks.on_plain_check,
        },
    ),
    *_rows(
        INSTALL,
        "This hook would end the run over the loss of a step that has been skipped.",
        _probes.nan_hook,
        {"tensorflow:compat.v1.train.NanTensorHook.after_run": on_nan_hook},
    ),
    Patch(
        _internals.HISTOGRAM,
        on_histogram,
        INSTALL,
        "A NaN in a histogram would end the run before the policy could skip the step.",
        _probes.histogram,
        _internals.unconverted,
    ),
    *_rows(
        REPLAY,
        "Only the replica at fault is replayed, in the thread that the recorder listens to.",
        _probes.strategies,
        {
            "tensorflow:distribute.Strategy.run": on_strategy_run,
            "tensorflow:compat.v1.distribute.Strategy.run": on_strategy_run,
        },
    ),
    *_rows(
        TRACING,
        "A trace has to know which tensors are the loss and the gradients.",
        _probes.tape,
        {"tensorflow:GradientTape.gradient": tracing.on_gradient},
    ),
    *_rows(
        TRACING_XLA,
        "For a label out of range XLA gives NaN, where the plain kernel raises.",
        _probes.cross_entropy,
        {_internals.CROSS_ENTROPY: tracing.on_cross_entropy},
    ),
)
