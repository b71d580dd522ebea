import logging
import subprocess
import sys
from collections import deque
from dataclasses import dataclass

import numpy as np
import pytest

import nanguard
from nanguard import Policy
from nanguard.backends.numpy import Guard, clip_by_global_norm

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

GOOD, BAD = np.array([1.0, 2.0]), np.array([1.0, -1.0])


def blamed(guard):
    diagnosis = guard.incidents[0].diagnosis
    return diagnosis.cause, diagnosis.source


def test_rebound_entries_and_counters_are_undone():
    @dataclass
    class State:
        layers: list
        count: int = 0

    state, guard = State([{"w": np.ones(2)}]), Guard()

    def step(x):
        state.count += 1
        state.layers[0]["w"] = state.layers[0]["w"] - np.log(x)

    guard.protect(step, state)(BAD)
    assert (state.count, state.layers[0]["w"].tolist()) == (0, [1, 1])
    assert blamed(guard) == ("domain", 'state.layers[0]["w"] = state.layers[0]["w"] - np.log(x)')


def test_a_deliberate_inf_among_the_weights_is_no_incident():
    weights, guard = np.array([-np.inf, 1.0]), Guard()
    step = guard.protect(lambda x: np.subtract(weights, x, out=weights).max(), weights)
    step(GOOD)
    assert (guard.incidents, weights.tolist()) == ([], [-np.inf, -1.0])


def test_a_step_that_raises_leaves_no_half_update():
    weights = np.ones(2)

    def step():
        weights[0] = 5
        raise KeyError

    with pytest.raises(KeyError):
        Guard().protect(step, weights)()
    assert weights.tolist() == [1, 1]


def test_a_replay_is_silent_and_leaves_no_mark(capsys, caplog):
    def run(policy):
        weights, seen, rng, guard = np.ones(2), np.zeros(2), np.random.default_rng(0), Guard(policy)
        np.random.seed(0)

        def step(x):
            print("printed")
            logging.getLogger("user").warning("logged")
            seen[:] += 1
            x *= 2
            weights[:] -= np.log(x) * rng.random() * np.random.rand()

        batch = BAD.copy()
        guard.protect(step, weights)(batch)
        return guard, [*seen, *batch, rng.random(), np.random.rand()]

    guard, marks = run(Policy())
    assert blamed(guard)[0] == "domain"
    assert (capsys.readouterr().out, caplog.messages.count("logged")) == ("printed\n", 1)
    assert marks == run(Policy(replay=False))[1]


def test_a_step_that_pops_its_data_is_traced_later_instead_of_replayed():
    weights, guard, batches = np.ones(2), Guard(), deque([BAD, GOOD, BAD, GOOD])

    def step():
        weights[:] -= np.sqrt(batches.popleft())

    step = guard.protect(step, weights)
    for _ in range(4):
        step()
    first, second = guard.incidents
    assert (first.diagnosis, second.step, second.diagnosis.cause) == (None, 2, "domain")


def test_a_fault_that_does_not_return_is_called_transient():
    weights, guard, glitches = np.ones(2), Guard(), [0.0, np.nan]
    guard.protect(lambda: glitches.pop(), weights)()
    assert guard.incidents[0].diagnosis.cause == "transient"


def test_an_incident_that_repeats_is_traced_ever_more_rarely():
    weights, guard, calls = np.ones(2), Guard(), []
    count = calls.append  # a replay would put the list itself back
    step = guard.protect(lambda x: count(x) or np.log(x).sum(), weights)
    for index in range(1000):
        step(BAD if index % 10 == 0 else GOOD)
    assert len(guard.incidents) == 100
    assert 2 <= len(calls) - 1000 <= 6


def test_watch_checks_a_loss_from_outside_the_protected_step():
    weights, guard = np.ones(2), Guard()
    descend = guard.protect(lambda grad: np.subtract(weights, grad, out=weights), weights)

    @guard.watch
    def step(x):
        loss = np.log(x @ weights)
        descend(x)
        return {"loss": loss}

    step(BAD)
    assert weights.tolist() == [1, 1]
    assert blamed(guard) == ("singularity", "loss = np.log(x @ weights)")


def test_protecting_twice_is_harmless():
    weights, guard = np.ones(2), Guard()
    guard.protect(guard.protect(lambda: np.nan, weights), weights)()
    assert len(guard.incidents) == 1


def test_the_saved_batch_reproduces_the_fault(tmp_path):
    weights, guard = np.ones(2), Guard(out=tmp_path)

    def loss(x, *, power):
        return (x**power @ weights).sum()

    guard.protect(loss, weights)(BAD, power=0.5)
    args, kwargs = nanguard.load_batch(tmp_path / guard.incidents[0].batch)
    assert nanguard.explain(loss, *args, **kwargs).line == guard.incidents[0].diagnosis.line


def test_clipping_keeps_the_tree_and_leaves_the_original():
    grads = {"a": (np.array([3.0], np.float16),), "b": [4.0], "name": "x"}
    clipped, norm = clip_by_global_norm(grads, 2.5)
    assert (clipped, norm) == ({"a": (1.5,), "b": [2.0], "name": "x"}, 5.0)
    assert (grads["a"][0].item(), clipped["a"][0].dtype) == (3.0, np.float16)


class Layer:
    def __init__(self):
        self.gain = np.ones(2)

    def __call__(self, x):
        self.gain /= x + 1
        return self.gain


class Subclass(Layer):
    def __call__(self, x):
        return [super(Subclass, self).__call__(each) for each in (x,)][0] * 2  # noqa: RUF015


def through_a_view(x):
    table = np.zeros((2, 2))
    view = table.T
    table[0] = np.arccos(3 * x)
    return sum(row.sum() for row in view)


def mask_and_fault_in_one_tensor(x):
    scores = np.log(np.array([0.0, 1.0, 1.0]))
    scores[1:] += np.log(x + 1)
    return scores[2]


def nan_labels_and_a_fault(x):
    labels = np.array([np.nan, 1.0])
    error = np.sqrt(x) - labels
    return error[~np.isnan(labels)].mean()


@pytest.mark.parametrize(
    ("function", "cause", "source"),
    [
        (Subclass(), "singularity", "self.gain /= x + 1"),
        (through_a_view, "domain", "table[0] = np.arccos(3 * x)"),
        (mask_and_fault_in_one_tensor, "singularity", "scores[1:] += np.log(x + 1)"),
        (nan_labels_and_a_fault, "domain", "error = np.sqrt(x) - labels"),
    ],
)
def test_explain_follows_ordinary_python(function, cause, source):
    diagnosis = nanguard.explain(function, BAD)
    assert (diagnosis.cause, diagnosis.source) == (cause, source)


def test_explain_sees_what_floating_point_flags_miss():
    huge = np.full((2, 2), 1e200)
    diagnosis = nanguard.explain(lambda a: np.einsum("ij,jk", a, a), huge)
    assert (diagnosis.cause, diagnosis.op) == ("overflow", "einsum")


def test_explain_without_source_says_what_it_can():
    scope = {"np": np}
    exec("def f(x):\n    y = x + 1\n    return np.log(y)", scope)
    diagnosis = nanguard.explain(scope["f"], BAD)
    assert (diagnosis.cause, diagnosis.op, diagnosis.line) == ("singularity", "log", 3)


def test_explain_in_a_one_liner():
    code = "import nanguard, numpy as np\nprint(nanguard.explain(lambda: np.exp(np.float32(99))))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "exp(99) exceeds float32" in done.stdout


def selected_by_a_mask(batch, weights):
    scores = batch @ weights
    return np.log(scores[batch[:, 0] > 0]).sum()


def one_sample_at_a_time(batch, weights):
    total = 0.0
    for sample in batch:
        total += np.log(sample @ weights).sum()
    return total


@pytest.mark.parametrize("loss", [selected_by_a_mask, one_sample_at_a_time])
def test_rows_are_found_where_no_batch_axis_is_left(loss):
    batch = np.array([[-1.0, 3], [1, 1], [-1, 3], [1, -2], [1, 1]])
    weights, guard = np.ones((2, 3)), Guard()
    guard.protect(lambda each: loss(each, weights), weights)(batch)
    assert guard.incidents[0].diagnosis.rows == [3]


def test_an_inf_is_followed_through_nan_to_num():
    diagnosis = nanguard.explain(lambda x: 2 * np.nan_to_num(np.log(x + 1)), BAD)
    assert (diagnosis.cause, diagnosis.op) == ("singularity", "log")


def test_a_masked_mean_of_nothing_by_a_dot_product():
    diagnosis = nanguard.explain(lambda x, mask: x @ mask / mask.sum(), GOOD, np.zeros(2))
    assert diagnosis.cause == "empty-reduction"


def test_a_replay_puts_back_the_variables_that_the_step_names():
    weights, guard, losses, steps = {"w": np.ones(2)}, Guard(), [], 0

    def step(x):
        nonlocal steps
        steps += 1
        losses.append(np.log(x * next(iter(weights.values()))).sum())
        return losses[-1]

    guard.protect(step, weights)(BAD)
    assert (steps, len(losses), blamed(guard)[0]) == (1, 1, "domain")


def test_a_nan_written_into_the_batch_is_bad_input():
    def loss(x):
        x[1, 0] = np.nan
        return (x @ np.ones(2)).sum()

    diagnosis = nanguard.explain(loss, np.ones((3, 2)))
    assert (diagnosis.cause, diagnosis.rows) == ("bad-input", [1])
    assert diagnosis.source == "x[1, 0] = np.nan"
