"""The arrays and models of JAX, TensorFlow, Keras and DyNet, and all frameworks in one tree."""

import os
import subprocess
import sys

import dynet as dy
import equinox as eqx
import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import tensorflow as tf
import torch
from flax import linen, nnx
from flax.core import FrozenDict
from jax.experimental import sparse
from scan_reference import DTYPES, INF, NAN, assert_figures, exact_figures, fields_of, random_array

import nanguard
from nanguard.backends.jax import _arrays as jax_arrays
from nanguard.backends.tensorflow import _arrays as tf_arrays
from nanguard.core import frameworks
from nanguard.core.scan import measure, to_numpy

VALUES, FIGURES = np.float32([[3, NAN], [-INF, 4]]), (1, 0, 1, 4, 5)
MAKERS = {"numpy": np.asarray, "torch": torch.tensor, "jax": jnp.asarray, "tensorflow": tf.constant}


def test_one_tree_mixes_all_frameworks():
    dy.renew_cg()
    arrays = {name: make(VALUES) for name, make in {**MAKERS, "dynet": dy.inputTensor}.items()}
    result = nanguard.scan({"all": arrays, "ids": [make([1, 2]) for make in MAKERS.values()]})
    assert [name for name, _ in result.items()] == result.bad == [f"all.{name}" for name in arrays]
    assert_figures(result, (5, 0, 5, 4, 125**0.5))
    for name, array in arrays.items():
        assert frameworks.framework_of(array) == name
        assert_figures(measure(array), FIGURES)
        np.testing.assert_array_equal(to_numpy(array), VALUES)


@pytest.mark.parametrize("framework", MAKERS)
@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float16", "float8_e5m2", "complex64", "int32", "bool"]
)
def test_to_numpy_and_back(framework, dtype):
    adapter = frameworks.adapter(framework)
    is_inexact = dtype not in ("int32", "bool")
    array = adapter.from_numpy(np.array([0, 1], "f4" if is_inexact else dtype), dtype)
    assert dtype in str(array.dtype)
    assert to_numpy(array).tolist() == [0, 1]
    assert nanguard.scan(array).norm == is_inexact
    with pytest.raises((TypeError, ValueError)):
        adapter.from_numpy(np.zeros(1, "f4"), "load")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_the_frameworks_own_operations_give_the_same_figures(framework, dtype):
    top = (1 << fields_of(DTYPES[dtype])[1]) - 1
    centres = np.linspace(3, top - 1, 15).astype(int).tolist()
    arrays = [random_array(DTYPES[dtype], 50, centre, 2, centre % 3, centre) for centre in centres]
    arrays.append(arrays[0][:0])
    with jax.enable_x64():
        module = jax_arrays if framework == "jax" else tf_arrays
        found = module.scan_by_operations([MAKERS[framework](array) for array in arrays])
        (pairs,) = module.scan_by_operations([MAKERS[framework](VALUES.view("c8"))])
    assert_figures(pairs, FIGURES)
    for row, array in zip(found, arrays, strict=True):
        assert_figures(row, exact_figures(array))


def test_tensorflow_scans_healthy_tensors_in_three_operations_each():
    from tensorflow.python.framework import op_callbacks

    tensors, ran = [tf.ones((3, 4)) for _ in range(20)], []
    tf_arrays.scan_by_operations(tensors[:1])
    op_callbacks.add_op_callback(note := lambda kind, *_, **__: ran.append(kind))
    try:
        found = tf_arrays.scan_by_operations(tensors)
    finally:
        op_callbacks.remove_op_callback(note)
    assert found == [pytest.approx((0, 0, 0, 1.0, 12**0.5))] * 20
    assert len(ran) <= 3 * 20 + 1


def test_jax_models_and_states():
    bad = jnp.asarray(VALUES)
    linear = eqx.nn.Linear(2, 2, key=jax.random.key(0))
    module = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    module.kernel[...] = bad
    trees = {
        "weight": eqx.tree_at(lambda each: each.weight, linear, bad),
        "kernel": module,
        "0.kernel": [nnx.state(module)],
        "params.w": FrozenDict(params={"w": linen.Partitioned(bad, ("x", None))}),
        "0.trace.w": optax.tree_utils.tree_set(
            optax.sgd(1, 0.9).init({"w": bad}), trace={"w": bad}
        ),
        "s": {"s": sparse.BCOO.fromdense(bad), "key": jax.random.key(0)},
    }
    for name, tree in trees.items():
        result = nanguard.scan(tree)
        assert result.bad == [name]
        assert_figures(result[name], FIGURES)


def test_a_subclass_of_ndarray_or_float_is_numpys_whoever_defines_it():
    array_type, float_type = (
        type("Literal", (base,), {"__module__": "jax._src.literals"})
        for base in (np.ndarray, float)
    )
    assert_figures(measure(VALUES.view(array_type)), FIGURES)
    assert nanguard.scan({"x": float_type(NAN)}).bad == ["x"]


def test_a_jax_key_goes_to_numpy_and_back():
    key = jax.random.key(7)
    assert jax_arrays.from_numpy(to_numpy(key), key.dtype.name) == key


def test_a_scan_does_not_get_in_the_way_of_donation():
    array = jnp.ones(1000) * 2
    nanguard.scan(array)
    jax.jit(lambda x: x + 1, donate_argnums=0)(array)
    with pytest.raises(ValueError, match="'w': it has been deleted"):
        nanguard.scan({"w": array})


def test_each_shard_of_a_jax_array_counts_once():
    code = """
import jax, numpy as np, nanguard
mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
for spec in ((), ("a",), ("a", "b")):
    sharding = jax.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
    array = jax.device_put(np.float32([[3, np.nan], [-np.inf, 4]]), sharding)
    assert nanguard.scan([array, array[:0]])["0"] == (1, 0, 1, 4, 5), spec
"""
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", code], env={**os.environ, **flags}, check=True)


def test_symbolic_arrays_are_errors():
    with pytest.raises(TypeError, match="tracer"):
        jax.jit(nanguard.check)(VALUES)
    with pytest.raises(TypeError, match="check_numerics"):
        tf.function(nanguard.check, autograph=False)(tf.constant(VALUES))
    for placeholder in (jax.ShapeDtypeStruct((1,), "f4"), keras.Input((1,)), tf.TensorSpec([1])):
        with pytest.raises(TypeError, match="not a supported array type"):
            nanguard.scan([placeholder])


def test_tensorflows_kinds_of_array():
    for array in (
        tf.Variable(VALUES),
        tf.sparse.from_dense(VALUES),
        tf.RaggedTensor.from_tensor(VALUES),
    ):
        assert_figures(nanguard.scan(array), FIGURES)
        np.testing.assert_array_equal(to_numpy(array), VALUES)
    slices = tf.IndexedSlices(tf.constant([[3e38], [3e38], [1]]), tf.constant([5, 5, 0]))
    assert_figures(nanguard.scan(slices), (0, 1, 0, 1, 1))


def test_keras_and_tensorflow_models():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, name="head")], name="net")
    model.weights[0].assign(VALUES)
    assert [name[-11:] for name in nanguard.scan(model).bad] == ["head.kernel"]
    assert nanguard.scan({"w": model.weights[0]}).bad == ["w"]
    module = tf.Module()
    module.w = tf.Variable(VALUES, name="scale")
    assert nanguard.scan(module).bad == ["scale"]


def test_dynet_collections_and_builders():
    model = dy.ParameterCollection()
    model.add_parameters((2, 2), name="W").set_value(VALUES)
    model.add_lookup_parameters((2, 2), name="E").init_from_array(VALUES)
    builder = dy.LSTMBuilder(1, 2, 2, model)
    assert nanguard.scan(model).bad == ["W", "E"]
    assert nanguard.scan(builder).norm > 0
