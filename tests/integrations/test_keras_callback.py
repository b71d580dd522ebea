"""GuardCallback on the backend of this process. test_keras_backends runs it on the others."""

import copy
import csv
import json
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest

import nanguard
from nanguard import NonFiniteError, Policy
from nanguard.integrations.keras import GuardCallback

BATCH = 4
BACKEND = keras.backend.backend()


def data(steps=5, bad=()):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(steps * BATCH, 3)).astype("float32")
    y = x @ rng.normal(size=(3, 1)).astype("float32")
    for step in bad:
        x[step * BATCH + 1, 0] = np.nan
    return x, y


def make_model(*layers, optimizer=None, **options):
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(1)])
    rng = np.random.default_rng(1)
    for weight in model.trainable_weights:
        if weight.name == "kernel":
            weight.assign(rng.uniform(-1, 1, weight.shape))
    model.compile(optimizer or keras.optimizers.SGD(0.01, momentum=0.5), "mse", **options)
    return model


def fit(model, batches, *callbacks, **options):
    options = {"batch_size": BATCH, "shuffle": False, "verbose": 0, **options}
    return model.fit(*batches, callbacks=list(callbacks), **options).history


def state(model):
    return [keras.ops.convert_to_numpy(each) for each in model.weights + model.optimizer.variables]


def assert_same(one, other):
    for left, right in zip(state(one), state(other), strict=True):
        np.testing.assert_allclose(left, right, rtol=1e-4, atol=1e-6, equal_nan=False)


def steps_of(callback):
    return sum(each["step"] for each in callback.guard.state_dict()["optimizers"])


@pytest.mark.parametrize(
    "options",
    [{}, {"steps_per_execution": 2}, {"run_eagerly": True}],
    ids=["plain", "two", "eager"],
)
def test_a_bad_batch_leaves_no_mark_on_the_model_or_its_metrics(options):
    def model():
        layers = keras.layers.Dense(4, use_bias=False), keras.layers.BatchNormalization()
        return make_model(*layers, metrics=["mae"], **options)

    x, y = data(bad=[2])
    callback, guarded = GuardCallback(), model()
    history = fit(guarded, (x, y), callback, keras.callbacks.TerminateOnNaN())
    plain = model()
    expected = fit(plain, [np.delete(each, slice(8, 12), 0) for each in (x, y)])

    assert_same(guarded, plain)
    for name in ("loss", "mae"):
        assert history[name] == pytest.approx(expected[name], rel=1e-4)
    (incident,) = callback.guard.incidents
    assert (incident.step, incident.action, incident.framework) == (2, "skip", BACKEND)
    if "steps_per_execution" not in options:
        assert (incident.diagnosis.cause, incident.diagnosis.rows) == ("bad-input", [1])


class Root(keras.layers.Layer):
    def call(self, x):
        return keras.ops.sqrt(keras.ops.sum(x * x, axis=1, keepdims=True))


def test_a_bad_gradient_is_explained_and_logged_wherever_the_callback_stands(tmp_path, capsys):
    x, y = data()
    x[3 * BATCH + 2] = 0.0
    seen = []
    model = make_model(keras.layers.Dense(2, use_bias=False), Root(name="root"))
    callback = GuardCallback(out=tmp_path, on_incident=seen.append)

    history = fit(
        model, (x, y), keras.callbacks.CSVLogger(tmp_path / "log.csv"), callback, verbose=2
    )

    found = seen[0].diagnosis
    assert (found.cause, found.phase, found.rows) == ("singularity", "backward", [2])
    assert found.source.startswith("return keras.ops.sqrt")
    assert json.loads((tmp_path / "incidents.jsonl").read_text())["step"] == 3
    assert history["nanguard/bad_steps"] == [1.0]
    with (tmp_path / "log.csv").open() as file:
        assert next(csv.DictReader(file))["nanguard/bad_steps"] == "1.0"
    assert "nanguard/" not in capsys.readouterr().out


def test_a_sanitized_step_keeps_its_nan_out_of_the_metrics():
    model, callback = make_model(metrics=["mae"]), GuardCallback(Policy(action="sanitize"))

    history = fit(model, data(bad=[1]), callback, keras.callbacks.TerminateOnNaN())

    assert np.isfinite([history["loss"], history["mae"]]).all()
    assert int(model.optimizer.iterations) == 5


def test_a_stop_reaches_the_caller_and_leaves_a_usable_model():
    model, callback = make_model(), GuardCallback(Policy(patience=2))
    with pytest.raises(NonFiniteError) as stop:
        fit(model, data(bad=[1, 2, 3]), callback)

    assert stop.value.incident.step == 2
    assert all(np.isfinite(each).all() for each in state(model))
    assert np.isfinite(fit(model, data(), callback)["loss"]).all()
    assert int(model.optimizer.iterations) == 6


def test_rollback_tames_a_rate_that_is_too_high():
    model = make_model(optimizer=keras.optimizers.SGD(1.5))
    callback = GuardCallback(Policy(rollbacks=4, snapshot_every=10, patience=2))

    history = fit(model, data(50), callback, epochs=6)

    assert history["nanguard/rollbacks"][-1] >= 1
    assert history["loss"][-1] < 1e-3
    assert float(model.optimizer.learning_rate) == 1.5


def test_a_rate_of_nan_is_stopped():
    model = make_model()
    model.optimizer.learning_rate = float("nan")
    before = model.get_weights()
    with pytest.raises(NonFiniteError) as stop:
        fit(model, data(), GuardCallback(Policy(action="raise")))

    assert stop.value.incident.diagnosis.cause == "optimizer"
    np.testing.assert_array_equal(model.get_weights()[0], before[0])


def test_a_loss_scalers_overflows_are_its_own_but_a_bad_batch_is_not():
    def model():
        scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.01), 2.0**18)
        return make_model(keras.layers.Dense(2, dtype="mixed_float16"), optimizer=scaler)

    x, y = data(10, bad=[9])
    callback, guarded, plain = GuardCallback(), model(), model()
    fit(guarded, (x, y), callback)
    fit(plain, (x[:-BATCH], y[:-BATCH]))

    assert 0 < int(plain.optimizer.iterations) < 9
    assert [each.step for each in callback.guard.incidents] == [9]
    assert_same(guarded, plain)


class Interrupt(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            raise KeyboardInterrupt


def test_backup_and_restore_resumes_the_guard(tmp_path):
    batches = data(bad=[2])
    with pytest.raises(KeyboardInterrupt):
        backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
        fit(make_model(), batches, backup, GuardCallback(), Interrupt(), epochs=2)

    callback = GuardCallback()
    backup = keras.callbacks.BackupAndRestore(tmp_path / "backup")
    history = fit(make_model(), batches, callback, backup, epochs=2)

    assert [each.step for each in callback.guard.incidents] == [2, 7]
    assert history["nanguard/bad_steps"] == [2.0]


def test_a_saved_model_resumes_the_guard_unless_it_gets_a_new_optimizer(tmp_path):
    path = tmp_path / "model.keras"
    model = make_model(run_eagerly=True)
    fit(model, data(bad=[2]), keras.callbacks.ModelCheckpoint(path), GuardCallback())
    assert "nanguard" not in zipfile.ZipFile(path).read("config.json").decode()
    assert_same(copy.deepcopy(model), model)

    resumed, tuned = GuardCallback(), GuardCallback()
    fit(keras.models.load_model(path), data(), resumed)
    other = keras.models.load_model(path)
    other.compile("sgd", "mse", run_eagerly=True)
    fit(other, data(), tuned)

    assert (steps_of(resumed), len(resumed.guard.incidents)) == (10, 1)
    assert (steps_of(tuned), len(tuned.guard.incidents)) == (5, 0)


def model_loaded_with(text, folder):
    path, model = folder / "model.weights.h5", make_model(run_eagerly=True)
    model.save_weights(path)
    with h5py.File(path, "r+") as file:
        file.attrs["nanguard.json"] = text
    model.load_weights(path)
    return model


def test_a_state_of_the_first_version_is_still_read(tmp_path):
    sample = Path(__file__).parents[1] / "fixtures" / "keras_state_v1.json"
    model, callback = model_loaded_with(sample.read_text(), tmp_path), GuardCallback()

    assert fit(model, data(1), callback)["nanguard/bad_steps"] == [1.0]
    assert steps_of(callback) == 2


@pytest.mark.parametrize("text", ["{", '{"version": 99}'])
@pytest.mark.own_failure
def test_a_state_that_cannot_be_read_costs_only_a_warning(tmp_path, text, messages):
    model = model_loaded_with(text, tmp_path)

    assert np.isfinite(fit(model, data(1), GuardCallback())["loss"]).all()
    assert any("resuming from the checkpoint failed" in each for each in messages())


def test_a_poisoned_model_does_not_replace_a_good_checkpoint(tmp_path, messages):
    path, model = tmp_path / "last.weights.h5", make_model()
    callbacks = (
        keras.callbacks.ModelCheckpoint(path, save_weights_only=True, save_freq=1),
        GuardCallback(Policy(action="warn")),
    )
    fit(model, data(3, bad=[2]), *callbacks)
    assert np.isnan(model.get_weights()[0]).any()

    model.load_weights(path)
    assert np.isfinite(model.get_weights()[0]).all()
    assert (tmp_path / "poisoned-last.weights.h5").exists()
    assert any("last.weights.h5 is kept" in each for each in messages())


def test_a_copy_has_the_same_settings_and_a_guard_of_its_own():
    original = GuardCallback(Policy(action="raise"))

    with pytest.raises(NonFiniteError):
        fit(make_model(run_eagerly=True), data(1, bad=[0]), copy.deepcopy(original))
    assert original.guard.incidents == []


def test_two_callbacks_are_refused():
    with pytest.raises(ValueError, match="one GuardCallback"):
        fit(make_model(), data(), GuardCallback(), GuardCallback())


def test_install_is_slow_to_stop_a_fit_and_uninstall_lets_go_of_the_model(installed):
    model, bad = make_model(), Policy().patience + 2
    history = fit(model, data(bad + 2, bad=range(1, bad + 1)))
    assert history["nanguard/bad_steps"] == [bad]
    assert {each.action for each in installed} == {"skip"}
    assert all(np.isfinite(each).all() for each in model.get_weights())

    nanguard.uninstall()
    assert list(fit(model, data(1, bad=[0]))) == ["loss"]
    assert np.isnan(model.get_weights()[0]).any()


def test_a_skip_restores_the_state_of_a_stateful_layer():
    layer, callback = keras.layers.SimpleRNN(1, stateful=True), GuardCallback()
    model = keras.Sequential([keras.Input(batch_shape=(2, 1, 3)), layer])
    model.compile("sgd", "mse")
    x = np.ones((6, 1, 3), "float32")
    x[3, 0, 0] = np.nan
    model.fit(x, np.ones((6, 1)), batch_size=2, shuffle=False, verbose=0, callbacks=[callback])
    assert [each.diagnosis.samples for each in callback.guard.incidents] == [[3]]
