"""Each operation that can fail, in each way of batching that DyNet scripts use."""

import linecache

import dynet as dy
import numpy as np
import pytest

import nanguard
from nanguard.backends.dynet import Guard
from nanguard.backends.dynet._internals.library import clipping_hangs

INF, NAN = np.inf, np.nan
SAMPLES, BAD, WIDTH = 5, 3, 4


def number(value):
    return dy.scalarInput(value)


def matrix(u):
    return dy.reshape(dy.cmult(u, dy.inputVector([1, 0, 0, 1])), (2, 2))


def mask_unless(k):
    return dy.inputTensor(np.where(k.npvalue() > 0, 0, -INF), batched=k.dim()[1] > 1)


def scalar(k):
    return float(k.npvalue().flat[0])


# `u` is `k` times a learned positive factor. `k` is 0.2, but for the trigger in one sample.
FORWARD = [
    (lambda h, u, k: dy.log(u), 0, "singularity", "log"),
    (lambda h, u, k: dy.log(u), -1, "domain", "log"),
    (lambda h, u, k: dy.sqrt(u), -1, "domain", "sqrt"),
    (lambda h, u, k: dy.acos(u), 5, "domain", "acos"),
    (lambda h, u, k: dy.asin(u), 5, "domain", "asin"),
    (lambda h, u, k: dy.atanh(u), 5, "domain", "atanh"),
    (lambda h, u, k: dy.acosh(u + 1), -1, "domain", "acosh"),
    (lambda h, u, k: dy.lgamma(u), 0, "singularity", "lgamma"),
    (lambda h, u, k: dy.cdiv(h, u), 0, "singularity", "cdiv"),
    (lambda h, u, k: dy.cdiv(u, dy.l2_norm(u)), 0, "singularity", "cdiv"),
    (lambda h, u, k: dy.cmult(u, dy.log(u)), 0, "singularity", "log"),
    (lambda h, u, k: dy.exp(u), 1e3, "overflow", "exp"),
    (lambda h, u, k: dy.cdiv(dy.exp(u), dy.sum_elems(dy.exp(u))), 1e3, "overflow", "exp"),
    (lambda h, u, k: dy.sinh(u), 1e3, "overflow", "sinh"),
    (lambda h, u, k: dy.cosh(u), 1e3, "overflow", "cosh"),
    (lambda h, u, k: dy.square(u), 1e25, "overflow", "square"),
    (lambda h, u, k: dy.cube(u), 1e15, "overflow", "cube"),
    (lambda h, u, k: dy.cmult(u, u), 1e25, "overflow", "cmult"),
    (lambda h, u, k: u * 1e10, 1e30, "overflow", "multiply"),
    (lambda h, u, k: dy.dot_product(u, u), 1e25, "overflow", "dot_product"),
    (lambda h, u, k: dy.transpose(u) * u, 1e25, "overflow", "matmul"),
    (lambda h, u, k: dy.squared_norm(u), 1e25, "overflow", "squared_norm"),
    (lambda h, u, k: dy.squared_distance(u, h), 1e25, "overflow", "squared_distance"),
    (lambda h, u, k: dy.l2_norm(u), 1e25, "overflow", "l2_norm"),
    (lambda h, u, k: dy.moment_elems(u, 4), 1e12, "overflow", "mean_dim"),
    (lambda h, u, k: dy.std_elems(u), 1e25, "overflow", "std_dim"),
    (lambda h, u, k: dy.cdiv(dy.sum_elems(u), dy.sum_elems(k)), 0, "empty-reduction", "cdiv"),
    (lambda h, u, k: dy.softmax(h + mask_unless(k)), 0, "all-masked", "softmax"),
    (lambda h, u, k: dy.log_softmax(h + mask_unless(k)), 0, "all-masked", "log_softmax"),
    (lambda h, u, k: dy.logsumexp_dim(h + mask_unless(k)), 0, "all-masked", "logsumexp_dim"),
    (lambda h, u, k: dy.logsumexp([h + mask_unless(k)] * 2), 0, "all-masked", "logsumexp"),
    (lambda h, u, k: dy.pick(h + mask_unless(k), 1), 0, "infeasible", "pick"),
]
BACKWARD = [
    (lambda h, u, k: dy.sqrt(u), 0, "singularity", "sqrt"),
    (lambda h, u, k: dy.sqrt(u) + u + dy.tanh(u), 0, "singularity", "sqrt"),
    (lambda h, u, k: dy.sqrt(dy.reshape(u, (2, 2))), 0, "singularity", "sqrt"),
    (lambda h, u, k: dy.sqrt(dy.squared_distance(h + u, h)), 0, "singularity", "sqrt"),
    (lambda h, u, k: dy.l2_norm(u), 0, "singularity", "l2_norm"),
    (lambda h, u, k: dy.std_elems(u), 0, "singularity", "std_dim"),
    (lambda h, u, k: dy.layer_norm(u, h, h), 0, "singularity", "std_dim"),
    (lambda h, u, k: dy.acos(u + (-1.0)), 0, "singularity", "acos"),
    (lambda h, u, k: dy.acosh(u + 1), 0, "singularity", "acosh"),
    (lambda h, u, k: dy.logistic(dy.exp(u)), 1e3, "overflow", "exp"),
]
# DyNet runs most of these on one sample at a time only. On Arm, only a scalar's log(0) is -inf.
UNBATCHED = [
    (lambda h, u, k: dy.bmax(dy.log(u[0]), h[0]), 0, "singularity", "log"),
    (lambda h, u, k: dy.softmax(h + dy.log(k[0])), 0, "all-masked", "softmax"),
    (lambda h, u, k: dy.binary_log_loss(u, dy.ones(4)), -1, "domain", "binary_log_loss"),
    (lambda h, u, k: dy.pow(u, number(0.7)), -1, "domain", "pow"),
    (lambda h, u, k: dy.pow(u, number(0.7)), 0, "singularity", "pow"),
    (lambda h, u, k: dy.pow(u, number(-1)), 0, "singularity", "pow"),
    (lambda h, u, k: dy.pow(u, number(3)), 1e15, "overflow", "pow"),
    (lambda h, u, k: dy.inverse(matrix(u)), 0, "singularity", "inverse"),
    (lambda h, u, k: dy.logdet(matrix(u)), 0, "singularity", "logdet"),
    (lambda h, u, k: dy.weight_norm(u, number(1)), 0, "singularity", "weight_norm"),
    (lambda h, u, k: dy.poisson_loss(u[0], 2), 1e3, "overflow", "poisson_loss"),
    (lambda h, u, k: h / scalar(k), 0, "singularity", "divide"),
    (lambda h, u, k: dy.sum_elems(u) / scalar(k), 0, "empty-reduction", "divide"),
    (lambda h, u, k: dy.log_softmax(h, [0, 1 + (scalar(k) > 0)])[2], 0, "infeasible", "pick"),
    (lambda h, u, k: dy.pickneglogsoftmax(h + mask_unless(k), 0), 0, "all-masked", None),
    (lambda h, u, k: h - (scalar(k) or NAN), 0, "bad-input", "subtract"),
    (lambda h, u, k: h * (scalar(k) or NAN), 0, "bad-input", "multiply"),
]


def running_total(losses):
    total = dy.scalarInput(0)
    for loss in losses:
        total += loss
    return total / len(losses)


JOINS = {
    "esum": dy.esum,
    "average": dy.average,
    "running total": running_total,
    "concatenate": lambda losses: dy.mean_elems(dy.concatenate(losses)),
    "to batch": lambda losses: dy.sum_batches(dy.concatenate_to_batch(losses)),
}


class Model:
    def __init__(self, fault, trigger):
        self.fault = fault
        rng = np.random.default_rng(0)
        self.x, self.k = rng.normal(size=(SAMPLES, WIDTH)), np.full((SAMPLES, WIDTH), 0.2)
        self.k[BAD] = trigger
        self.collection = dy.ParameterCollection()
        self.w = self.collection.parameters_from_numpy(0.4 * rng.normal(size=(WIDTH, WIDTH)))

    def loss(self, x, k):
        h = dy.tanh(self.w * x)
        attention = dy.softmax(h + dy.inputVector([0, -INF, 0, 0]))  # harmless
        extra = self.fault(h, dy.cmult(k, dy.tanh(h) + 1.5), k)
        return dy.sum_elems(extra) + dy.dot_product(attention, h)

    def step(self, style):
        dy.renew_cg(autobatching=style == "autobatching")
        if style == "batched":
            x, k = (dy.inputTensor(each.T, batched=True) for each in (self.x, self.k))
            loss = dy.mean_batches(self.loss(x, k))
        else:
            pairs = zip(self.x, self.k, strict=True)
            losses = [self.loss(dy.inputTensor(x), dy.inputTensor(k)) for x, k in pairs]
            loss = JOINS.get(style, dy.esum)(losses)
        loss.backward()
        return loss


def source_of(case):
    code = case[0].__code__
    return linecache.getline(code.co_filename, code.co_firstlineno).strip()[17:-2]


def check(case, style, phase=None):
    fault, trigger, cause, op = case
    found = nanguard.explain(Model(fault, trigger).step, style)
    assert found is not None
    assert (found.cause, found.line) == (cause, fault.__code__.co_firstlineno), found
    assert (found.rows, found.batch_size) == ([BAD], SAMPLES), found
    assert found.op == (op or found.op)
    assert found.phase == (phase or found.phase)
    assert found.fix


@pytest.mark.parametrize("style", ["batched", "esum", "autobatching"])
@pytest.mark.parametrize("case", FORWARD, ids=source_of)
def test_forward_faults(case, style):
    check(case, style, "forward")


@pytest.mark.parametrize("style", ["batched", "esum", "autobatching"])
@pytest.mark.parametrize("case", BACKWARD, ids=source_of)
def test_faults_of_the_derivative_alone(case, style):
    check(case, style, "backward")


@pytest.mark.parametrize("style", ["esum", "autobatching"])
@pytest.mark.parametrize("case", UNBATCHED, ids=source_of)
def test_faults_of_unbatched_operations(case, style):
    check(case, style)


@pytest.mark.parametrize("style", JOINS)
@pytest.mark.parametrize("case", [FORWARD[0], BACKWARD[0]], ids=source_of)
def test_rows_whichever_way_losses_are_joined(case, style):
    check(case, style)


@pytest.mark.parametrize("style", ["batched", "esum", "autobatching"])
@pytest.mark.parametrize("value", [NAN, INF])
def test_bad_input_names_its_row(style, value):
    model = Model(lambda h, u, k: u, 0.2)
    model.x[1, 2] = value
    found = nanguard.explain(model.step, style)
    assert (found.cause, found.phase, found.rows) == ("bad-input", "input", [1])


@pytest.mark.parametrize("style", ["batched", "esum", "autobatching"])
def test_a_healthy_step_with_masks_has_no_diagnosis(style):
    assert nanguard.explain(Model(lambda h, u, k: dy.log(u), 0.3).step, style) is None


def test_explain_takes_a_number_for_a_result():
    found = nanguard.explain(lambda: dy.sum_elems(dy.log(dy.inputVector([1, -2]))).value())
    assert (found.cause, found.op) == ("domain", "log")


@pytest.mark.skipif(clipping_hangs(), reason="in this build, DyNet's own clipping never returns")
def test_explain_survives_an_unguarded_update():
    model = Model(*BACKWARD[0][:2])
    trainer = dy.SimpleSGDTrainer(model.collection)

    def step():
        model.step("batched")
        trainer.update()

    assert nanguard.explain(step).op == "sqrt"


def test_rows_of_a_batched_recurrence_are_not_its_time_steps():
    model = dy.ParameterCollection()
    table, lstm = model.add_lookup_parameters((9, 3)), dy.LSTMBuilder(1, 3, 3, model)
    table.init_row(8, [0, 0, 0])

    def step():
        words = [dy.lookup_batch(table, ids) for ids in ([1, 2, 3], [4, 5, 6], [1, 8, 2], [3] * 3)]
        units = [dy.cdiv(word, dy.l2_norm(word)) for word in words]
        states = lstm.initial_state().transduce(units)
        return dy.esum([dy.sum_batches(dy.pickneglogsoftmax_batch(s, [0, 1, 2])) for s in states])

    found = nanguard.explain(step)
    assert (found.op, found.rows, found.batch_size) == ("cdiv", [1], 3)


def test_the_spread_of_one_sample_is_an_empty_reduction():
    model = dy.ParameterCollection()
    w = model.add_parameters(1, init=1.0)
    found = nanguard.explain(lambda: dy.std_elems(w * 2).backward())
    assert (found.cause, found.phase) == ("empty-reduction", "backward")


def test_an_exploding_derivative_is_an_overflow():
    model = dy.ParameterCollection()
    w = model.add_parameters((1, 1), init=1e10)

    def step():
        h = dy.zeros(1)
        for _ in range(6):
            h = dy.tanh(w * h)
        h.backward()

    found = nanguard.explain(step)
    assert (found.cause, found.phase, found.op) == ("overflow", "backward", "matmul")


def pollute_the_pool():
    dy.renew_cg()
    dy.inputTensor(np.full(4096, -INF)).forward()


@pytest.mark.parametrize("autobatching", [False, True])
def test_stale_memory_is_blamed_on_the_library_and_cleared(autobatching):
    model = dy.ParameterCollection()
    w = model.add_parameters((3, 4))
    guard = Guard()
    trainer = guard.protect(dy.SimpleSGDTrainer(model), model)

    @guard.watch
    def step():
        dy.renew_cg(autobatching=autobatching)
        scores = w * dy.ones(4)
        dy.pickneglogsoftmax(scores, 0).backward()
        trainer.update()

    pollute_the_pool()
    step()
    step()
    (incident,) = guard.incidents
    found = incident.diagnosis
    assert (found.cause, found.source) == ("backend", "scores = w * dy.ones(4)")
    assert "affine_transform" in found.fix
    assert not found.rows


def test_the_suggested_workaround_is_immune_to_stale_memory():
    pollute_the_pool()
    dy.renew_cg()
    assert np.isfinite(
        dy.affine_transform([dy.zeros(3), dy.ones((3, 4)), dy.ones(4)]).value()
    ).all()


def test_a_nan_that_autobatching_takes_from_an_unused_sample_is_not_guessed_at():
    model = dy.ParameterCollection()
    w = model.add_parameters((2, 2))

    def step():
        dy.renew_cg(autobatching=True)
        _, used = (w * dy.inputVector([each, 1.0]) for each in (NAN, 1.0))
        dy.sum_elems(used).backward()

    assert nanguard.explain(step).cause == "unknown"
