"""What nanguard assumes of JAX's private API. A failure here names what a new JAX has changed."""

import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from nanguard.backends.jax import Guard, _internals, _versions
from nanguard.patching.patches import Moment, Patch, table


def test_every_call_that_is_taken_over_comes_back_and_no_other():
    asked, answer = [], jnp.array([7.0])

    def runner_for(parameters, *call):
        asked.append(parameters["name"])
        return (lambda x: [answer]) if parameters["name"] == "taken" else None

    def taken(x):
        return x

    def left(x):
        return x + 1

    hooks = {
        "jax._src.pjit:_pjit_call_impl_python": partial(_internals.on_jit_equation, runner_for),
        "jax._src.pjit:_run_python_pjit": partial(_internals.on_jit_call, runner_for),
        "jax.stages:Traced.lower": _internals.on_lower,
        "jax.stages:Lowered.compile": partial(_internals.on_compile, runner_for),
    }
    moment = Moment("this test runs")
    table(
        *(Patch(target, hook, moment, "", print, optional=True) for target, hook in hooks.items())
    )
    taken, left = jax.jit(taken), jax.jit(left)
    with moment.applied():
        for call in (taken, taken, jax.vmap(taken), taken.lower(answer).compile()):
            assert call(answer) == 7
        left(answer)
        asked.clear()
        assert left(answer) == 8
    assert asked == []


def test_grad_looks_vjp_up_on_each_call():
    def one_further(vjp, fun, x, **options):
        return vjp(fun, x + 1, **options)

    made_before, moment = jax.grad(jnp.square), Moment("this test runs")
    table(Patch(f"jax._src.api:{_versions.VJP}", one_further, moment, "", print))
    with moment.applied():
        assert made_before(0.0) == 2


def test_a_donated_array_can_be_revived():
    array = jnp.zeros(2)
    jax.jit(lambda x: x + 1, donate_argnums=0)(array)
    assert array.is_deleted()
    _versions.revive(array, jnp.ones(2))
    assert array.tolist() == [1, 1]


def test_a_scan_tells_its_constants_from_its_carry():
    def loop(factor, xs):
        return jax.lax.scan(lambda c, x: ((c[1] * factor, c[0] + x), None), (0.0, 1.0), xs)

    eqn = jax.make_jaxpr(loop)(2.0, np.ones(3)).eqns[-1]
    assert _versions.scan_sizes(eqn.params) == (1, 2)


def test_equations_know_their_line_and_their_transformations():
    def loss(x):
        assert not _internals.at_top_level()
        with jax.named_scope("layer"):
            return jax.lax.sin(x)

    last = jax.make_jaxpr(jax.grad(loss))(1.0).eqns[-1]
    assert _internals.scopes_of(last.source_info.name_stack) == (["layer"], ["transpose", "jvp"])
    lines = [
        _internals.line_of(*each) for each in _internals.frames_of(last) if each[0] is loss.__code__
    ]
    assert lines == [inspect.getsourcelines(loss)[1] + 3]
    assert _internals.at_top_level()


def test_the_interceptor_sees_into_shard_map():
    seen = []

    def body(x):
        assert _versions.varying_axes(jax.typeof(x)) == {"i"}
        return x

    def run(primitive, args, params):
        seen.append(primitive.name)
        return primitive.bind(*args, **params)

    mesh = jax.sharding.Mesh(jax.devices()[:1], ("i",))
    with _internals.Interceptor(run).active():
        result = jax.shard_map(body, mesh=mesh, in_specs=P("i"), out_specs=P("i"))(np.ones(2))
    assert result.tolist() == [1, 1]
    assert seen[-1] in _versions.CALLS


def test_a_guard_leaves_other_jaxprs_alone():
    Guard().watch(jax.grad(jnp.sin))(1.0)
    assert "nanguard" not in str(jax.make_jaxpr(jax.grad(jnp.sin))(1.0))
