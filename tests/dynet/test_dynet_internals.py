"""Fails when a build of DyNet is laid out differently; users then get the portable route."""

import dynet as dy
import numpy as np
import pytest

from nanguard.backends.dynet import Guard
from nanguard.backends.dynet._explain import operations
from nanguard.backends.dynet._internals import graph, library, storage
from nanguard.backends.dynet._protect import parameters


def test_the_self_tests_pass_on_this_build():
    assert parameters.in_place()
    assert graph.readable()
    assert callable(graph.pool_cleaner())


@pytest.mark.parametrize("address", [0, 8, 1 << 60])
def test_a_wrong_address_is_an_error_and_not_a_crash(address):
    with pytest.raises(library.LayoutError):
        library.peek(address, 8)


def test_the_self_test_draws_no_random_numbers_and_makes_no_nodes():
    draws = []
    for tested in (False, True):
        dy.reset_random_seed(5)
        dy.renew_cg()
        if tested:
            storage.layout.__wrapped__()
        assert graph.node_count() == 0
        draws.append(dy.random_normal(3).value())
    assert draws[0] == draws[1]


def test_another_layout_means_one_warning_and_the_portable_route(monkeypatch, messages):
    monkeypatch.setattr(storage, "_VALUES_CANDIDATES", (0, 8, 16, 24, 64))
    monkeypatch.setattr(storage, "layout", storage.layout.__wrapped__)
    parameters.in_place.cache_clear()
    try:
        guard, model = Guard(), dy.ParameterCollection()
        w = model.add_parameters(2, init=1.0)
        trainer = guard.protect(dy.AdamTrainer(model), model)
        dy.sum_elems(dy.sqrt(w * 0)).backward()
        trainer.update()
    finally:
        parameters.in_place.cache_clear()
    assert sum("public API" in each for each in messages()) == 1
    assert guard.skipped
    assert not w.grad_as_array().any()


@pytest.mark.parametrize("autobatching", [False, True])
def test_the_graph_reads_as_dynets_api_shows_it(autobatching):
    dy.renew_cg(autobatching=autobatching)
    model = dy.ParameterCollection()
    w = model.add_parameters((2, 3))
    product = w * dy.inputTensor(np.arange(12.0).reshape(3, 4), batched=True)
    assert graph.root() is None
    loss = dy.sum_batches(dy.squared_norm(product))
    loss.backward()
    nodes = graph.nodes()
    (index,) = (at for at, node in enumerate(nodes) if node.kind == "MatrixMultiply")
    node = nodes[index]
    assert (node.dims, node.batch) == ((2,), 4)
    assert storage.Storage(w).address in nodes[node.args[0]].storages
    assert graph.root_value() == loss.value()
    np.testing.assert_array_equal(graph.value(index, node), product.npvalue().ravel("F"))
    np.testing.assert_array_equal(graph.gradient(index, node), product.gradient().ravel("F"))


def test_the_loss_is_read_where_autobatching_has_not_handed_it_out():
    dy.renew_cg(autobatching=True)
    model = dy.ParameterCollection()
    w = model.add_parameters(1, init=3.0)
    _, loss = (dy.square(w * each) for each in (1.0, 2.0))
    loss.backward()
    assert graph.root_value() == 36.0


def test_every_kind_of_node_in_the_table_exists():
    kinds = {*operations._TABLE, *operations.PARAMETERS, *operations.INPUTS}
    assert [each for each in kinds if not library.exports(f"_ZTVN5dynet{len(each)}{each}E")] == []
