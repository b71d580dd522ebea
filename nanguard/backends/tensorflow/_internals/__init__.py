"""Every use of TensorFlow's and Keras's private API outside the recorder, with its reason."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.core.protobuf import config_pb2
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context
from tensorflow.python.framework import auto_control_deps_utils
from tensorflow.python.ops import (
    control_flow_util,
    control_flow_v2_func_graphs,
    resource_variable_ops,
)
from tensorflow.python.saved_model import save_context
from tensorflow.python.util import tf_stack

from nanguard.core.sites import Site, current_site, site_among
from nanguard.patching.patches import Hook, around, shadowed

Kept = TypeVar("Kept")

_LARGE = 1 << 14  # elements

# The classes that are patched, as `Patch` names them. `_patches.py` has the reasons.
_PYTHON = "tensorflow.python"
FUNCTION = f"{_PYTHON}.eager.polymorphic_function.polymorphic_function:Function"
CONCRETE_FUNCTION = f"{_PYTHON}.eager.polymorphic_function.concrete_function:ConcreteFunction"
# `float`, `numpy`, `format` and `bool` all end in this method.
HOST_READ = f"{_PYTHON}.framework.ops:_EagerTensorBase._numpy"
SESSION = f"{_PYTHON}.client.session:BaseSession"
KERAS_CALLABLE = "_make_callable_from_options"  # by which Keras 2 runs a session
ITERATOR = f"{_PYTHON}.data.ops.iterator_ops:OwnedIterator"
DISTRIBUTED_ITERATOR = f"{_PYTHON}.distribute.input_lib:DistributedIteratorBase"
# `assert_all_finite` and the derivative of a check call this, not the public function.
INNER_CHECK = f"{_PYTHON}.ops.array_ops:check_numerics"
CONTROL_FLOW_SWITCH = f"{_PYTHON}.ops.control_flow_util:ENABLE_CONTROL_FLOW_V2"
# Every public sparse cross-entropy, Keras' too, ends in this function.
CROSS_ENTROPY = f"{_PYTHON}.ops.gen_nn_ops:sparse_softmax_cross_entropy_with_logits"
# `compat.v1.summary.histogram` is often imported by name; this is the operation behind it.
HISTOGRAM = f"{_PYTHON}.ops.gen_logging_ops:histogram_summary"
KERAS_WRITE = "_direct_assign"  # `assign` is also called in stateless scopes, and writes nothing
KERAS_BACKEND = "keras.src.backend.tensorflow"  # the module that defines `Variable` has moved
VARIABLE_WRITES = [
    f"{owner.__module__}:{owner.__name__}.{name}"
    for owner in (
        resource_variable_ops.BaseResourceVariable,
        resource_variable_ops.ResourceVariable,  # TensorFlow itself patches some methods onto it
    )
    for name in vars(owner)
    if name.startswith(("assign", "scatter_", "batch_scatter_"))
]
# Where `compat.v1` optimizers keep their learning rate; they have no accessor.
V1_RATES = ("_learning_rate", "_lr")


def private_variable(value: Any, name: str, any_shape: bool = False) -> tf.Variable:
    """A variable that no strategy mirrors, and that no `tf.function` or collection learns of."""
    shape = tf.TensorShape(None) if any_shape else None
    with tf.init_scope(), tf.name_scope("nanguard"):
        return resource_variable_ops.ResourceVariable(
            value, trainable=False, collections=[], name=name, shape=shape
        )


def kept_on(graph: Any, name: str, make: Callable[[], Kept]) -> Kept:
    """An attribute of ours on a graph or a variable, which it would pin in a weak mapping."""
    if not hasattr(graph, name):
        setattr(graph, name, make())
    return getattr(graph, name)


def native(variable: Any) -> Any:
    """The `tf.Variable` behind a Keras variable. Its `value` may be a tensor, under autocast."""
    if hasattr(type(variable), "true_dtype"):  # Keras 2's wrapper for autocast
        return variable._variable
    return variable._value if hasattr(type(variable), KERAS_WRITE) else variable


def graphs_in_reach() -> list[tf.Graph]:
    """The graph being built, then those around it whose tensors it may use; none if eager.

    The branch of a `cond` sees its function's tensors. A `tf.function` must not use its caller's,
    because its trace is kept for other callers.
    """
    if tf.executing_eagerly():
        return []
    graphs = [tf.compat.v1.get_default_graph()]
    while getattr(graphs[-1], "is_control_flow_graph", False):
        graphs.append(graphs[-1].outer_graph)
    return graphs


def enclosing_graphs() -> list[tf.Graph]:
    """The graph being built and all around it, out to one that is no function's."""
    graphs = [tf.compat.v1.get_default_graph()]
    while graphs[-1].building_function and getattr(graphs[-1], "outer_graph", None) is not None:
        graphs.append(graphs[-1].outer_graph)
    return graphs


def enclosing_functions() -> list[tf.Graph]:
    return [graph for graph in enclosing_graphs() if graph.building_function]


def in_loop() -> bool:
    """Whether a loop's body is being traced. AutoGraph makes that over a dataset a function."""
    return any(
        isinstance(graph, control_flow_v2_func_graphs.WhileBodyFuncGraph)
        or graph.name.startswith(("Dataset_", "scan_"))
        for graph in enclosing_functions()
    )


def written_inputs(op: tf.Operation) -> list[tf.Tensor]:
    """The variables that it may write: by reference, or by a handle that it does not only read."""
    references = [
        it for it, kind in zip(op.inputs, op._input_types, strict=True) if kind._is_ref_dtype
    ]
    return [*references, *auto_control_deps_utils.get_read_write_resource_inputs(op)[1]]


def written_variables(graph: Any) -> list[tf.Variable]:
    """Those that a function's graph may write, by whatever operation."""
    read_only = auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph)
    unwritten = {id(graph.inputs[at]) for at in read_only}
    known, found = {id(each.handle): each for each in graph.variables}, []
    for outer, inner in graph.captures:
        if inner.dtype == tf.resource and id(inner) not in unwritten:
            found += [known[id(outer)]] if id(outer) in known else _variable_of(outer)
    return found


def _variable_of(handle: tf.Tensor) -> list[tf.Variable]:
    """A raw operation is given only the handle. That of an iterator or a table gives none."""
    data = resource_variable_ops.get_eager_safe_handle_data(handle)
    if not (data and data.is_set and len(data.shape_and_type) == 1):
        return []
    shape, dtype = tf.TensorShape(data.shape_and_type[0].shape), data.shape_and_type[0].dtype
    settings = {"trainable": False, "handle": handle, "handle_name": "state", "name": "state"}
    return [resource_variable_ops.BaseResourceVariable(shape=shape, dtype=dtype, **settings)]


def run_as_keras_2(session: Any, fetch: tf.Tensor) -> None:
    getattr(session, KERAS_CALLABLE)(config_pb2.CallableOptions(fetch=[fetch.name]))()


def is_closed(session: Any) -> bool:
    return bool(session._closed)


def lone_replica() -> contextlib.AbstractContextManager[Any]:
    """Makes this thread the only replica, even inside the strategy's scope."""
    return distribute_lib.ReplicaContext(distribute_lib._get_default_strategy(), 0)


def in_xla() -> bool:
    return control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def opaque(tensor: tf.Tensor) -> tf.Tensor:
    """The same value, which XLA cannot see through. It turns a `cond` with only simple operations
    into selects, and then copies all state and makes the decision anew for every element."""
    if not in_xla():
        return tensor
    from tensorflow.compiler.tf2xla.python import xla

    return xla.optimization_barrier(tensor)[0]


def row_sums(tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    """Under XLA, large tensors of one shape summed over their last axis; otherwise, as they are.

    For a plain sum XLA first writes out what is summed, and it sets memory aside for that in every
    step, even in a branch that is not taken. It fuses a joint sum with its inputs.
    """
    shape = tensors[0].shape
    if (shape.num_elements() or 0) < _LARGE or shape.rank < 2 or not in_xla():
        return tensors
    from tensorflow.compiler.tf2xla.python import xla

    dtypes = tuple(each.dtype for each in tensors)
    zeros = [tf.zeros((), each) for each in dtypes]
    return xla.variadic_reduce(tensors, zeros, [shape.rank - 1], _joint_addition(dtypes))


@functools.cache
def _joint_addition(dtypes: tuple[tf.DType, ...]) -> Any:
    def add(*terms: tf.Tensor) -> list[tf.Tensor]:
        return [a + b for a, b in zip(terms[: len(dtypes)], terms[len(dtypes) :], strict=True)]

    specs = [tf.TensorSpec((), each) for each in dtypes] * 2
    return tf.function(add, autograph=False).get_concrete_function(*specs)


def exporting() -> bool:
    """Whether a SavedModel is being written, which refuses variables that no object tracks."""
    return save_context.in_save_context()


def user_site() -> Site | None:
    """The user's running line. While tracing, only TensorFlow can map AutoGraph's code back."""
    if tf.executing_eagerly():
        return current_site()
    frames = reversed(list(tf_stack.extract_stack()))
    return site_among((frame.filename, frame.lineno, frame.name) for frame in frames)


def set_default(placeholder: tf.Tensor, value: Any) -> None:
    """Changes a `placeholder_with_default` in a function that is still being traced."""
    with placeholder.graph.as_default(), tf.control_dependencies(None):
        set_input(placeholder.op, tf.constant(value))


def set_input(op: tf.Operation, tensor: tf.Tensor) -> None:
    """Changes the first input of an operation in a function that is still being traced."""
    op._update_input(0, tensor)


def unconverted(original: Callable[..., Any], hook: Hook) -> Callable[..., Any]:
    """`around`, with AutoGraph's mark for its own output. AutoGraph then converts neither the
    wrapper nor what that calls. The public `do_not_convert` would also turn it off for every
    function of the user's that is traced below the hook."""
    patched = around(original, hook)
    vars(patched)["autograph_info__"] = None
    return patched


def may_be_distributed(optimizer: Any) -> bool:
    """A Keras optimizer keeps the strategy under which it was made; a v1 one works under any."""
    strategy = getattr(optimizer, "_distribution_strategy", None)
    return tf.distribute.has_strategy() or strategy is not distribute_lib._get_default_strategy()


def create_slots(optimizer: Any, variables: Sequence[Any]) -> None:
    """Created inside a `cond`, a `compat.v1` optimizer's variables would get other names."""
    with tf.init_scope():
        optimizer._create_slots(list(variables))


def non_slot_variables(optimizer: Any) -> list[Any]:
    """Such as Adam's powers of beta. `variables()` fails in a `tf.function`."""
    return list(optimizer._non_slot_variables())


def v1_epsilon(optimizer: Any) -> Any:
    return getattr(optimizer, "_epsilon", None)


def built_on(optimizer: Any) -> list[Any]:
    """The variables that a Keras optimizer was built for."""
    return list(optimizer._trainable_variables)


def keras_rate(optimizer: Any, rate: Any) -> contextlib.AbstractContextManager[None]:
    """Makes a Keras optimizer use `rate`, without touching its variable or its schedule."""
    return shadowed(optimizer, "_get_current_learning_rate", lambda: rate)


@contextlib.contextmanager
def spare_seeds() -> Iterator[None]:
    """After `set_seed`, eager random ops take their seeds from one sequence: leave it alone."""
    with shadowed(context.context(), "_rng", random.Random("spare")):
        yield
