"""What the adapter assumes of TensorFlow's private API, where nothing else would fail loudly."""

import tensorflow as tf

from nanguard.backends.tensorflow import Guard, _internals


def test_every_way_of_assigning_passes_a_hooked_method(monkeypatch):
    seen, variable = [], tf.Variable([1.0])
    for owner, name in _internals.VARIABLE_WRITES:
        monkeypatch.setattr(owner, name, lambda *args, name=name: seen.append(name))
    names = ["assign", "assign_add", "assign_sub", "scatter_update", "scatter_nd_update"]
    for name in names:
        getattr(variable, name)()
    assert seen == names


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


def test_autograph_leaves_hooks_alone():
    Guard()
    assert tf.autograph.experimental.do_not_convert(len).autograph_info__ is None
    assert tf.GradientTape.gradient.autograph_info__ is None
