"""What Keras adds to an explanation. test_keras_backends runs this on the other backends too."""

import inspect

import keras
import numpy as np

from nanguard.core.incident import Diagnosis
from nanguard.integrations.keras import GuardCallback
from nanguard.integrations.keras._explain.samples import DataSet, add_samples


def data():
    rng = np.random.default_rng(0)
    return rng.normal(size=(24, 4)), rng.uniform(0.5, 1, size=(24, 1))


def fit(x, y, metrics=(), **options):
    model, callback = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)]), GuardCallback()
    model.compile("sgd", "mse", metrics=list(metrics))
    model.fit(x, y, batch_size=4, epochs=2, verbose=0, callbacks=[callback], **options)
    return callback.guard.incidents


def test_bad_samples_are_found_in_shuffled_training_data_and_in_the_validation_split():
    x, y = data()
    x[5, 2], x[21, 1] = np.nan, np.inf
    incidents = fit(x, y, shuffle=True, validation_split=1 / 3)
    found = [(each.action, each.diagnosis.samples) for each in incidents]
    assert found == [("skip", [5]), ("warn", [21]), ("skip", [5])]
    assert "column 2" in incidents[0].diagnosis.detail


def test_a_metric_that_is_not_finite_gets_its_line_and_costs_no_update():
    def ratio(wanted, scores):
        return keras.ops.log(wanted)

    x, y = data()
    y[9] = -1
    incidents = fit(x, y, metrics=[ratio])
    assert incidents[0].diagnosis.line == inspect.getsourcelines(ratio)[1] + 1
    assert [each.action for each in incidents] == ["warn"]


def test_a_fault_that_only_training_has_is_replayed_in_that_mode():
    class Noisy(keras.layers.Layer):
        def call(self, x, training=False):
            return keras.ops.log(x) if training else x

    x, y = data()
    x, callback = np.abs(x), GuardCallback()
    x[6, 0] = -1
    model = keras.Sequential([keras.Input((4,)), Noisy(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(x, y, batch_size=4, shuffle=False, verbose=0, callbacks=[callback])
    found = callback.guard.incidents[0].diagnosis
    assert (found.cause, found.op, found.rows) == ("domain", "log", [2])


def test_copies_of_a_sample_are_told_apart_only_by_their_neighbours():
    x = np.arange(12.0).reshape(6, 2)
    x[1] = x[4] = np.nan
    found = Diagnosis(rows=[1], batch_size=3, detail="bad")
    in_order = add_samples([DataSet([x])], found, ((x[3:].astype("float32"),), {}))
    shuffled = add_samples([DataSet([x])], found, ((x[[5, 4, 0]],), {}))
    assert (in_order.samples, shuffled.samples) == ([4], None)
    assert shuffled.detail.endswith("samples 1, 4")
