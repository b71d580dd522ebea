"""What the adapter assumes of TensorFlow's private API, where nothing else would fail loudly."""

import contextlib
import inspect

import tensorflow as tf

from nanguard.backends.tensorflow import Guard, _internals
from nanguard.backends.tensorflow._patches import PATCHES


def test_every_method_that_changes_a_variable_is_patched():
    """The methods are found by what they do, so that a new one in TensorFlow fails this test."""
    sparse = tf.IndexedSlices(tf.constant([2.0, 5.0]), tf.constant([0, 1]))
    attempts = [([2.0, 5.0],), (sparse,), ([[0], [1]], [2.0, 5.0])]
    writers = set()
    for name in dir(tf.Variable([0.0])):
        for arguments in () if name.startswith("_") else attempts:
            variable = tf.Variable([3.0, 3.0])
            with contextlib.suppress(Exception):
                getattr(variable, name)(*arguments)
            if variable.numpy().tolist() != [3.0, 3.0]:
                writers.add(name)
    patched = {each.target.rpartition(".")[2] for each in PATCHES}
    assert {"assign", "scatter_add", "scatter_nd_sub"} <= writers
    assert writers - patched == {"load"}  # which calls `assign`


def test_a_skip_restores_a_buffer_that_is_written_sparsely():
    module, guard = tf.Module(), Guard()
    weight, module.sums = tf.Variable(1.0), tf.Variable([0.0, 0.0], trainable=False)
    optimizer = guard.protect(tf.compat.v1.train.GradientDescentOptimizer(1.0))
    with tf.GradientTape() as tape:
        loss = weight * float("nan")
        module.sums.scatter_add(tf.IndexedSlices(loss[None], tf.constant([1])))
    optimizer.apply_gradients([(tape.gradient(loss, weight), weight)])
    assert guard.skipped and module.sums.numpy().tolist() == [0.0, 0.0]


def test_both_kinds_of_loop_are_recognised():
    seen = []

    @tf.function
    def loops():
        seen.append(_internals.in_loop())
        for _ in tf.range(2):
            seen.append(_internals.in_loop())
        for _ in tf.data.Dataset.range(2):
            seen.append(_internals.in_loop())

    loops.get_concrete_function()
    assert seen[0] is False and len(seen) >= 3 and all(seen[1:])


def test_xla_keeps_a_branch_with_an_opaque_value():
    @tf.function(jit_compile=True)
    def choose(flag):
        return tf.cond(flag, lambda: _internals.opaque(flag), lambda: tf.constant(False))

    code = choose.experimental_get_compiler_ir(tf.constant(True))(stage="optimized_hlo")
    assert "conditional(" in code


def test_autograph_converts_the_users_code_below_a_hook_and_none_of_ours(installed):
    converted = set()

    @tf.function
    def inner(x):
        frames = inspect.stack()
        converted.update(frame.function for frame in frames if "__autograph" in frame.filename)
        if x > 0:  # fails unless converted
            x = -x
        return x

    @tf.function
    def outer(x):
        return inner(x)

    assert outer(tf.constant(1.0)) == -1.0
    assert {"tf__inner", "tf__outer"} <= converted
    assert not [
        each for each in converted if each.startswith(("tf__patched", "tf___call", "tf__on_"))
    ]


def test_no_patch_waits_for_a_module_that_does_not_exist():
    assert [each.target for each in PATCHES if each.fires() is None] == []
