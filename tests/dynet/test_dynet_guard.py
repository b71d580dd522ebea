"""Protection, for every trainer and on both routes to the gradients."""

import gc
import weakref

import dynet as dy
import numpy as np
import pytest

import nanguard
from nanguard.backends.dynet import Guard, Policy, clip_by_global_norm
from nanguard.backends.dynet._internals import library
from nanguard.guard.base import supervisor_of

TRAINERS = [
    "SimpleSGDTrainer",
    "CyclicalSGDTrainer",
    "MomentumSGDTrainer",
    "AdagradTrainer",
    "AdadeltaTrainer",
    "RMSPropTrainer",
    "AdamTrainer",
    "AmsgradTrainer",
]


class Tagger:
    def __init__(self, guard=None, kind="AdamTrainer", *, clip=5.0, decay=0.0, **settings):
        if guard is None and clip and library.clipping_hangs():
            pytest.skip("in this build, DyNet's own clipping never returns")
        rng = np.random.default_rng(0)
        self.model = dy.ParameterCollection()
        self.model.set_weight_decay(decay)
        self.table = self.model.lookup_parameters_from_numpy(rng.normal(size=(6, 3)), name="table")
        self.w = self.model.parameters_from_numpy(rng.normal(size=(2, 3)), name="w")
        self.trainer = getattr(dy, kind)(self.model, **settings)
        self.trainer.set_clip_threshold(clip)
        if guard is not None:
            self.trainer = guard.protect(self.trainer, self.model)
        self.autobatching = False

    def backward(self, word, scale=1.0):
        dy.renew_cg(autobatching=self.autobatching)
        scores = [self.w * (self.table[(word + each) % 6] * scale) for each in (0, 1)]
        loss = dy.esum([dy.squared_norm(each) for each in scores])
        loss.backward()
        return loss

    def step(self, word, scale=1.0):
        loss = self.backward(word, scale)
        self.trainer.update()
        return loss

    def weights(self):
        """As a graph sees them, with the weight decay."""
        dy.renew_cg()
        return np.concatenate([each.npvalue().ravel() for each in (self.w, self.table)])


@pytest.mark.parametrize("autobatching", [False, True])
@pytest.mark.parametrize(
    ("clip", "sparse", "decay"), [(5, True, 0.01), (0, False, 0.0), (0, True, 0.01)]
)
@pytest.mark.parametrize("kind", TRAINERS)
def test_a_bad_batch_leaves_no_mark(route, kind, clip, sparse, decay, autobatching):
    guard = Guard()
    guarded, plain = (Tagger(each, kind, clip=clip, decay=decay) for each in (guard, None))
    for run in (guarded, plain):
        run.trainer.set_sparse_updates(sparse)
        run.autobatching = autobatching
        for word in (0, 2, 4, 1):
            if word == 4 and run is guarded:
                run.step(3, np.nan)
            run.step(word)
    np.testing.assert_array_equal(guarded.weights(), plain.weights())
    (incident,) = guard.incidents
    assert (incident.step, incident.action) == (2, "skip")
    assert {"w", "table"} <= {each.name for each in incident.tensors}


def test_unguarded_dynet_never_recovers():
    """The reason for discarding gradients behind DyNet's back."""
    run = Tagger()
    with pytest.raises(RuntimeError, match="Magnitude of gradient is bad"):
        run.step(0, np.nan)
    run.w.scale_gradient(0)
    run.trainer.restart()
    with pytest.raises(RuntimeError, match="Magnitude of gradient is bad"):
        run.trainer.update()


def test_the_bad_loss_can_still_be_read_after_the_update(route):
    run = Tagger(Guard())
    assert np.isnan(run.step(0, np.nan).value())
    assert np.isfinite(run.step(0).value())


@pytest.mark.parametrize("scale", [1e12, 1e18])
def test_a_norm_that_only_overflows_is_clipped(route, scale):
    guard = Guard()
    run = Tagger(guard, "SimpleSGDTrainer", clip=2.0, learning_rate=0.5)
    before = run.weights()
    run.step(0, scale)
    assert [(each.kind, each.action) for each in guard.incidents] == [("overflow", "clip")]
    assert np.linalg.norm(run.weights() - before) == pytest.approx(1.0, rel=1e-4)


@pytest.mark.parametrize("clip", [0.0, np.inf])
def test_with_clipping_off_an_overflowing_norm_is_skipped(route, clip):
    guard = Guard()
    run = Tagger(guard, clip=clip)
    before = run.weights()
    run.step(0, 1e12)
    assert [(each.kind, each.action) for each in guard.incidents] == [("overflow", "skip")]
    assert run.trainer.get_clip_threshold() == clip
    np.testing.assert_array_equal(run.weights(), before)


def test_where_dynets_clipping_hangs_the_guard_clips(route, monkeypatch):
    plain = Tagger(kind="MomentumSGDTrainer", clip=0.5)
    monkeypatch.setattr(library, "clipping_hangs", lambda: True)
    guarded = Tagger(Guard(), "MomentumSGDTrainer", clip=0.5)
    guarded.step(0, np.nan)
    for run in (plain, guarded):
        for word in range(3):
            run.step(word)
    np.testing.assert_allclose(guarded.weights(), plain.weights(), rtol=1e-5)
    assert guarded.trainer.get_clip_threshold() == 0.5


def test_warn_does_not_die_in_dynets_own_check(route):
    guard = Guard(Policy(action="warn"))
    run = Tagger(guard)
    run.step(0, np.nan)
    assert [each.action for each in guard.incidents] == ["warn"]
    assert run.trainer.get_clip_threshold() == 5.0


def test_after_a_raise_the_next_update_works(route):
    run = Tagger(Guard(Policy(action="raise")))
    with pytest.raises(nanguard.NonFiniteError):
        run.step(0, np.nan)
    run.step(1)
    assert np.isfinite(run.weights()).all()


@pytest.mark.parametrize(
    ("kind", "settings"), [("AdamTrainer", {"eps": 0.0}), ("MomentumSGDTrainer", {"mom": np.nan})]
)
def test_a_bad_update_from_good_gradients_is_undone(route, kind, settings):
    guard = Guard()
    run = Tagger(guard, kind, **settings)
    run.trainer.set_sparse_updates(False)
    before = run.weights()
    run.step(0)
    run.step(0)
    assert [each.diagnosis.cause for each in guard.incidents] == ["optimizer"] * 2
    np.testing.assert_array_equal(run.weights(), before)


def test_a_rate_that_would_overflow_the_weights_is_undone():
    guard = Guard()
    run = Tagger(guard, "SimpleSGDTrainer", clip=0)
    run.step(0)
    before, run.trainer.learning_rate = run.weights(), 3e38
    run.step(1, 100.0)
    assert guard.skipped
    np.testing.assert_array_equal(run.weights(), before)


def test_the_trainer_keeps_its_methods_and_attributes():
    guard = Guard()
    run = Tagger(guard, "MomentumSGDTrainer")
    trainer = run.trainer
    assert isinstance(trainer, dy.MomentumSGDTrainer)
    assert guard.protect(trainer, run.model) is trainer
    trainer.learning_rate /= 2
    assert trainer.learning_rate == pytest.approx(0.005)
    trainer.restart(0.25)
    assert (trainer.learning_rate, trainer.whoami()) == (0.25, "MomentumSGDTrainer")
    assert "update_epoch" in dir(trainer)
    with pytest.raises(AttributeError):
        trainer.learning_rte = 1.0


def test_protect_rejects_what_it_could_not_protect():
    run, other = Tagger(clip=0), Tagger(clip=0)
    with pytest.raises(TypeError, match="ParameterCollection"):
        Guard().protect(run.trainer, [run.w])
    with pytest.raises(ValueError, match="another ParameterCollection"):
        Guard().protect(run.trainer, other.model)


def test_parameters_added_after_protect_are_guarded(route):
    guard, model = Guard(), dy.ParameterCollection()
    trainer = guard.protect(dy.AdamTrainer(model), model)
    for name in ("first", "second"):
        w = model.add_subcollection("part").add_parameters(2, name=name)
        dy.renew_cg()
        dy.sum_elems(w * np.nan).backward()
        trainer.update()
        assert guard.incidents[-1].tensors[-1].name.endswith(name)
    assert nanguard.scan(model).finite


def test_trainers_of_subcollections_keep_each_others_gradients():
    guard, model = Guard(), dy.ParameterCollection()
    parts = [model.add_subcollection(name) for name in "ab"]
    a, b = (part.add_parameters(1, init=1.0) for part in parts)
    trainers = [guard.protect(dy.SimpleSGDTrainer(part, 0.5), part) for part in parts]
    (dy.sqrt(a * 0) + b).backward()
    for trainer in trainers:
        trainer.update()
    assert (a.as_array(), b.as_array(), len(guard.incidents)) == (1.0, 0.5, 1)


@pytest.mark.parametrize("one_guard", [False, True])
def test_an_actors_bad_step_does_not_cost_the_critic_its_next_batch(one_guard):
    guard, models = Guard(), [dy.ParameterCollection() for _ in range(2)]
    other = guard if one_guard else Guard()
    actor, critic = (model.add_parameters(1, init=1.0) for model in models)
    actors_trainer = guard.protect(dy.SimpleSGDTrainer(models[0], 0.5), models[0])
    critics_trainer = other.protect(dy.SimpleSGDTrainer(models[1], 0.5), models[1])
    dy.cmult(critic, actor * np.nan).backward()
    actors_trainer.update()
    dy.renew_cg()
    (critic * 1.0).backward()
    critics_trainer.update()
    assert (actor.as_array(), critic.as_array(), len(guard.incidents)) == (1.0, 0.5, 1)


def test_a_bad_gradient_of_a_frozen_parameter_is_no_incident():
    guard, model = Guard(), dy.ParameterCollection()
    frozen, w = model.add_parameters(1, init=0.0), model.add_parameters(1, init=1.0)
    frozen.set_updated(False)
    trainer = guard.protect(dy.SimpleSGDTrainer(model, 0.5), model)
    (dy.sqrt(frozen) + w).backward()
    trainer.update()
    assert (w.as_array(), guard.incidents) == (0.5, [])


def test_a_graph_that_is_never_renewed_recovers():
    guard = Guard()
    run = Tagger(guard)
    x = dy.vecInput(3)
    loss = dy.squared_norm(run.w * x)
    for value in (1.0, np.nan, 1.0, 1.0):
        x.set([value] * 3)
        loss.value()
        loss.backward()
        run.trainer.update()
    assert [each.step for each in guard.incidents] == [1]


def test_observe_explains_an_earlier_graph_of_the_same_update():
    guard = Guard()
    run = Tagger(guard)
    for scale in (1.0, np.nan, 1.0):
        guard.observe(run.backward(0, scale))
    run.trainer.update()
    run.step(0)
    assert [each.diagnosis.cause for each in guard.incidents] == ["bad-input"]


def test_an_update_without_a_graph_or_after_a_revert_is_healthy():
    guard = Guard()
    run = Tagger(guard)
    run.trainer.update()
    start = run.table[0]
    start[0].backward()  # DyNet aborts if the revert would make its backward pool grow
    dy.cg_checkpoint()
    dy.squared_norm(start).backward()
    dy.cg_revert()
    run.trainer.update()
    dy.inputVector([-np.inf] * 2).value()
    run.trainer.update()
    assert not guard.incidents


def test_a_rollback_allows_for_weight_decay_and_restarts_adam():
    guard = Guard(Policy(patience=1, rollbacks=1))
    run, fresh = Tagger(guard, decay=0.05, alpha=0.1), Tagger(decay=0.05, alpha=0.05)
    for word in range(9):
        run.step(word)
    run.step(0, np.nan)
    assert guard.incidents[-1].action == "rollback"
    for each in (run, fresh):
        each.step(1)
    np.testing.assert_allclose(run.weights(), fresh.weights(), rtol=1e-4)
    assert run.trainer.learning_rate == pytest.approx(0.1)


def test_a_rollback_keeps_the_cycle_of_a_cyclical_rate(route):
    guard = Guard(Policy(patience=1, rollbacks=1))
    run, plain = (Tagger(each, "CyclicalSGDTrainer", step_size=4) for each in (guard, None))
    run.step(0, np.nan)
    for word in range(3):
        run.step(word)
        plain.step(word)
    assert run.trainer.learning_rate == plain.trainer.learning_rate


def test_clipping_in_place_does_not_hide_an_overflow():
    guard = Guard()
    run = Tagger(guard, clip=0)
    run.backward(0, 1e12)
    clipped, norm = clip_by_global_norm(run.model, 1.0)
    assert clipped is run.model
    assert norm > 1e23
    assert nanguard.scan([run.w.grad_as_array(), run.table.grad_as_array()]).norm == pytest.approx(
        1
    )
    run.trainer.update()
    run.step(1)
    assert [(each.kind, each.action) for each in guard.incidents] == [("overflow", "clip")]


def test_clipping_in_place_does_not_spread_nan(route):
    model = dy.ParameterCollection()
    a, b = model.add_parameters(1, init=1.0), model.add_parameters(1, init=1.0)
    (a * np.nan + b * 8).backward()
    assert clip_by_global_norm([a, b, b], 2.0)[1] == 8.0
    assert (np.isnan(a.grad_as_array()), b.grad_as_array()) == (True, 2.0)


def test_the_guard_does_not_keep_a_trainer_alive():
    guard = Guard()
    run = Tagger(guard)
    run.step(0)
    trainer = weakref.ref(run.trainer)
    del run
    gc.collect()
    assert trainer() is None
    assert not supervisor_of(guard)._protected


@pytest.mark.parametrize("read", ["npvalue", "value"])
def test_carried_state_and_a_sum_of_losses_are_named(read, caplog):
    guard, model = Guard(Policy(patience=9)), dy.ParameterCollection()
    weight = model.add_parameters((4, 3))
    trainer, state, total = guard.protect(dy.SimpleSGDTrainer(model), model), np.zeros(4), 0.0
    for index in range(8):
        dy.renew_cg()
        x = dy.inputTensor([1.0, np.nan if index == 1 else 0.0, 1.0])
        before = dy.inputTensor(np.zeros(4) if index == 4 else state)
        loss = dy.squared_norm(after := dy.affine_transform([before, weight, x]))
        loss.backward()
        trainer.update()
        state = getattr(after, read)()
        total += loss.value()
    first, *later = (each.diagnosis for each in guard.incidents)
    assert first.cause == "bad-input" and len(later) == 2
    assert all("the state `state`" in each.detail for each in later)
    assert "the script's `total`" in caplog.text
