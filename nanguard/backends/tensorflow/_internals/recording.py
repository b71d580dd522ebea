"""The private parts of TensorFlow that the recorder needs: no public API shows operations."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import backprop, context, execute, imperative_grad, record
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import op_callbacks, op_def_registry
from tensorflow.python.ops import (
    control_flow_util,
    custom_gradient,
    resource_variable_ops,
)
from tensorflow.python.util import tf_stack

# The callback gets (op type, inputs, attributes, outputs, ...) after each operation of its thread.
add_op_callback = op_callbacks.add_op_callback
remove_op_callback = op_callbacks.remove_op_callback
eager_mode = context.eager_mode
untaped = record.stop_recording
is_taping = record.could_possibly_record

# A tape tells nobody which operation it is differentiating, but the frames of these functions do.
BACKPROPAGATION = imperative_grad.imperative_grad.__code__
DERIVATIVE = backprop._gradient_function.__code__
CUSTOM_FORWARD = custom_gradient._eager_mode_decorator.__code__
CUSTOM_DERIVATIVE = next(
    each for each in CUSTOM_FORWARD.co_consts if getattr(each, "co_name", "") == "actual_grad_fn"
)
GRAPH_BACKPROPAGATION = "_GradientsHelper"


def derivative_key(frame: FrameType) -> int:
    """The id of an object that a forward operation and its derivative share.

    A tape keeps the very tuple of attributes that the operation's callback was given.
    """
    return id(frame.f_locals["attr_tuple" if frame.f_code is DERIVATIVE else "grad_fn"])


def custom_gradient_call(frame: FrameType | None) -> tuple[str, int] | None:
    """The name and key of the function that an Identity, run from `frame`, stands for.

    `tf.custom_gradient` passes each of its function's results through one.
    """
    while frame is not None and frame.f_globals.get("__name__", "").startswith("tensorflow."):
        if frame.f_code is CUSTOM_FORWARD:
            if "grad_fn" not in frame.f_locals:  # the function is still running
                return None
            return frame.f_locals["f"].__name__, derivative_key(frame)
        frame = frame.f_back
    return None


def called_graph(op_type: str, frame: FrameType | None) -> Any:
    """The graph of the compiled function that an operation, run from `frame`, has called."""
    while frame is not None and frame.f_globals.get("__name__", "").startswith("tensorflow."):
        function = frame.f_locals.get("self")
        if isinstance(function, atomic_function.AtomicFunction):
            return function.graph if tf.compat.as_str(function.name) == op_type else None
        frame = frame.f_back
    return None


def as_variable(candidate: Any) -> tf.Variable | None:
    """The variable that the object is, or that Keras keeps in it, unless it is only half made."""
    if type(candidate).__module__.startswith("keras."):
        candidate = getattr(candidate, "_value", None)  # `.value` may be a cast of it
    is_variable = isinstance(candidate, resource_variable_ops.BaseResourceVariable)
    return candidate if is_variable and hasattr(candidate, "name") else None


def uses_xla(function: Any) -> bool:
    return bool(getattr(function, "_jit_compile", False))


def tensor_id(tensor: Any) -> int | None:
    """Unlike `id`, never used twice, so the tensor need not be kept. None unless it is eager."""
    return tensor._id if isinstance(tensor, tf.__internal__.EagerTensor) else None


def argument_names(op_type: str, attributes: dict[str, Any], count: int) -> Sequence[str]:
    """The name of the argument that each of an operation's flat inputs belongs to."""
    names = [
        name for name, length in _arguments(op_type) for _ in range(attributes.get(length) or 1)
    ]
    return names if len(names) == count else [""] * count


@functools.lru_cache(maxsize=2048)
def _arguments(op_type: str) -> list[tuple[str, str]]:
    definition = op_def_registry.get(op_type)  # None for a call of a compiled function
    return [(each.name, each.number_attr) for each in getattr(definition, "input_arg", ())]


def run_op(op_type: str, inputs: Iterable[Any], attributes: dict[str, Any], count: int) -> Any:
    """Runs an operation on flat inputs, as callbacks and graphs list them. No callback sees it."""
    flat = [part for pair in attributes.items() if pair[1] is not None for part in pair]
    with eager_mode():
        tensors = [tf.convert_to_tensor(each) for each in inputs]
        return execute.quick_execute(op_type, count, tensors, tuple(flat), context.context())


def autograph_origins() -> dict[tuple[str, int], tuple[str, int, str]]:
    """For each (file, line) of running code that AutoGraph generated, its source's."""
    return tf_stack._source_mapper_stacks[threading.get_ident()][-1].get_effective_source_map()


def inner_graphs(op: tf.Operation) -> list[Any]:
    """A loop's condition and body, a conditional's branches, or the function that a call calls."""
    if op.type.endswith("While"):
        return [op._cond_graph, op._body_graph]
    if op.type.endswith("If"):
        return [op._true_graph, op._false_graph]
    if op.type.endswith("PendingIncident"):
        return [getattr(op, f"_branch_graph_{at}") for at in range(len(op.get_attr("branches")))]
    return [op.graph._get_function(op.get_attr("f").name).graph]


def original_op(op: tf.Operation) -> tf.Operation | None:
    """The forward operation of a v1 graph whose derivative `op` helps to compute."""
    return op._original_op


def is_in_v1_control_flow(op: tf.Operation) -> bool:
    return control_flow_util.GetOutputContext(op) is not None
