"""The private parts of TensorFlow that the recorder needs: no public API shows operations."""

from __future__ import annotations

import functools
import operator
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
id_of = operator.attrgetter("_id")  # see `tensor_id`
size_of = operator.methodcaller("_num_elements")
rank_of = operator.methodcaller("_rank")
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


def thread_state() -> Any:
    """Has this thread's `op_callbacks`, which a strategy shares with the threads of its replicas,
    and its `scope_name`, to which each Keras layer adds its own name."""
    return context.context()._thread_local_data


def can_differentiate(tape: Any) -> bool:
    """Whether a tape still holds its operations."""
    return tape._tape is not None


@functools.lru_cache(maxsize=2048)
def is_pure(op_type: str) -> bool:
    """Whether the operation's results follow from its inputs, and it does nothing else."""
    definition = op_def_registry.get(op_type)
    if definition is None or definition.is_stateful or op_type.startswith("Py"):
        return False
    opaque = {each.as_datatype_enum for each in (tf.resource, tf.variant, tf.string)}
    arguments = (*definition.input_arg, *definition.output_arg)
    calls = any("func" in each.type for each in definition.attr)
    return not calls and all(each.type not in opaque for each in arguments)


def is_function(op_type: str) -> bool:
    return op_type.startswith("__")


def is_taped_function(op_type: str) -> bool:
    """A tape is suspended while such a call runs, and records it afterwards."""
    return op_type.startswith("__forward_")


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
    if type(candidate).__module__.startswith("keras.") and not isinstance(candidate, tf.Variable):
        candidate = getattr(candidate, "_value", None)  # `.value` may be a cast of it
    is_variable = isinstance(candidate, resource_variable_ops.BaseResourceVariable)
    return candidate if is_variable and hasattr(candidate, "name") else None


def variables_passed(frame: FrameType, count: int) -> dict[int, tf.Variable]:
    """By position, the variables that the operation which runs in `frame` was handed. It reads
    them in C++, which no callback sees."""
    names, given = frame.f_code.co_varnames[: min(count, frame.f_code.co_argcount)], frame.f_locals
    found, position = {}, 0
    for name in names:
        argument: Any = given.get(name)
        joined = count > len(names) or name in ("values", "inputs")
        for each in argument if joined and type(argument) in (list, tuple) else (argument,):
            if issubclass(type(each), resource_variable_ops.BaseResourceVariable):
                found[position] = each
            position += 1
    return found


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


def repeat_op(op_type: str, inputs: Sequence[Any], attributes: Any, count: int) -> Any:
    """Runs an operation as its callback saw it. No callback and no tape sees it."""
    named = dict(zip(attributes[::2], attributes[1::2], strict=True))
    return run_op(op_type, inputs, named, count)


def repeat_op_openly(op_type: str, inputs: Sequence[Any], attributes: Any, count: int) -> Any:
    """Likewise, but on the tape. The caller shows it to the callbacks."""
    outputs = repeat_op(op_type, inputs, attributes, count)
    backprop.record_gradient(op_type, list(inputs), attributes, outputs)
    return outputs


def autograph_origins() -> dict[tuple[str, int], tuple[str, int, str]]:
    """For each (file, line) of running code that AutoGraph generated, its source's."""
    return tf_stack._source_mapper_stacks[threading.get_ident()][-1].get_effective_source_map()


def inner_graphs(op: tf.Operation) -> list[Any]:
    """A loop's condition and body, a conditional's branches, or the function that a call calls."""
    if op.type.endswith("While"):
        return [op._cond_graph, op._body_graph]
    if op.type.endswith("If"):
        return [op._true_graph, op._false_graph]
    if op.type.endswith("Case"):
        return [getattr(op, f"_branch_graph_{at}") for at in range(len(op.get_attr("branches")))]
    return [op.graph._get_function(op.get_attr("f").name).graph]


def original_op(op: tf.Operation) -> tf.Operation | None:
    """The forward operation of a v1 graph whose derivative `op` helps to compute."""
    return op._original_op


def is_in_v1_control_flow(op: tf.Operation) -> bool:
    return control_flow_util.GetOutputContext(op) is not None
