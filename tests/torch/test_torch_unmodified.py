"""Scripts that deal with NaN themselves, and state that lies outside the optimizer."""

import copy
import gc
import math
import re
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim
from torch_training import (
    NAN,
    assert_same,
    batch,
    batches,
    differentiate,
    guarded,
    make_model,
    state_of,
    summary,
    train,
)

import nanguard
from nanguard import NonFiniteError, Policy
from nanguard.backends.torch import Guard
from nanguard.guard import memory, run
from nanguard.runner.install import start


def with_word(messages, word):
    return [each for each in messages() if word in each]


def train_with_sqrt_at_zero(repair, guard=None):
    weight = torch.tensor([0.0, 1.0, 2.0], requires_grad=True)
    optimizer = optim.Adam([weight], 0.01)
    if guard:
        guard.protect(optimizer)
    for _ in range(8):
        optimizer.zero_grad()
        (weight * weight).sqrt().sum().backward()
        repair(weight.grad)
        optimizer.step()
    return weight.detach()


def test_nan_that_the_script_replaces_is_told_once_and_costs_no_update():
    guard = Guard()
    assert_same(
        train_with_sqrt_at_zero(torch.nan_to_num_, guard),
        train_with_sqrt_at_zero(torch.nan_to_num_),
    )
    assert summary(guard) == [(0, "nonfinite", "warn")]


def test_replacing_does_not_excuse_a_bad_loss():
    guard, model, optimizer = guarded(model=nn.Linear(4, 2))
    differentiate(model, optimizer, *batch(0, NAN))
    for each in model.parameters():
        each.grad.nan_to_num_()
    optimizer.step()
    assert guard.skipped


def train_dropping(model, optimizer, data):
    for x, y in data:
        loss = F.mse_loss(model(x), y)
        if loss.isfinite():
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def test_a_batch_that_the_script_drops_costs_no_other(messages):
    guard, model, optimizer = guarded()
    train_dropping(model, optimizer, batches(4, bad_at=2))
    plain = make_model()
    train(plain, optim.Adam(plain.parameters()), batches(4))
    assert_same(list(model.parameters()), list(plain.parameters()))
    assert nanguard.scan(model).finite
    assert "skip" not in [each.action for each in guard.incidents]
    assert len(with_word(messages, "led to no update")) == 1


@pytest.mark.parametrize("use", ["eval", "state_dict"])
def test_a_dropped_last_batch_is_gone_before_the_model_is_used(use):
    _, model, optimizer = guarded()
    train(model, optimizer, batches(2))
    before = state_of(model, optimizer)
    train_dropping(model, optimizer, [batch(9, NAN)])
    getattr(model, use)()
    assert_same(dict(model.named_buffers()), {k: before[0][k] for k, _ in model.named_buffers()})


@pytest.mark.parametrize("frozen", [False, True])
def test_a_teacher_made_later_keeps_its_statistics(installed, frozen):
    student = make_model()
    optimizer = optim.Adam(student.parameters())
    teacher = copy.deepcopy(student).requires_grad_(not frozen)
    for x, _ in batches(3, bad_at=3):
        before = teacher[1].running_mean.clone()
        with torch.no_grad():
            target = teacher(x)
        train(student, optimizer, [(x, target)])
    assert len(installed) == 1
    assert_same(teacher[1].running_mean, before)
    reference = weakref.ref(teacher[1])
    del teacher
    nanguard.uninstall()
    gc.collect()
    assert reference() is None


class SignOfRatio(optim.Optimizer):
    """Divides by the gradient, keeps a count in its group, and starts its state at Inf."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "count": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for each in group["params"]:
                self.state[each].setdefault("least", torch.full_like(each, math.inf))
                each -= group["lr"] * each.grad / each.grad.abs()


def test_an_unknown_optimizers_bad_update_is_undone():
    guard, weight = Guard(), torch.ones(2, requires_grad=True)
    optimizer = guard.protect(SignOfRatio([weight]))
    for slope in (1.0, 0.0, 1.0):
        optimizer.zero_grad()
        (weight * slope).sum().backward()
        optimizer.step()
    assert summary(guard) == [(1, "nonfinite", "skip")]
    assert weight.tolist() == pytest.approx([0.8, 0.8])
    assert optimizer.param_groups[0]["count"] == 2


class Sharp(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = optim.SGD(self.param_groups, 0.1, momentum=0.9)

    def climb(self):
        self.shifts = [(each, 0.05 * each.grad) for each in self.param_groups[0]["params"]]
        for each, shift in self.shifts:
            each.data += shift

    def descend(self):
        for each, shift in self.shifts:
            each.data -= shift
        self.base.step()

    def step(self, closure):
        self.climb()
        closure()
        self.descend()


@pytest.mark.parametrize("bad_at", [0, 3])
@pytest.mark.parametrize("in_two_calls", [False, True])
def test_an_optimizer_that_moves_the_weights_first(installed, in_two_calls, bad_at):
    def run(data):
        model = make_model()
        optimizer = Sharp(model.parameters())
        for x, y in data:
            differentiate(model, optimizer, x, y)
            if in_two_calls:
                optimizer.climb()
                differentiate(model, optimizer, x, y)
                optimizer.descend()
            else:
                optimizer.step(lambda x=x, y=y: differentiate(model, optimizer, x, y))
        return model.state_dict()

    assert_same(run(batches(5, bad_at)), run(batches(5)))
    assert [each.action for each in installed] == ["skip"]


@pytest.mark.own_failure
@pytest.mark.parametrize("policy", [Policy(), Policy(rollbacks=1), Policy("sanitize")])
def test_copies_that_do_not_fit_are_done_without(policy, monkeypatch, messages):
    monkeypatch.setattr(memory, "_SMALL", 0)
    monkeypatch.setattr(memory, "available", lambda: 0)

    class Own(optim.SGD):
        def step(self):
            super().step()

    guard, model, optimizer = guarded(policy, lambda each: Own(each, 0.1))
    train(model, optimizer, batches(4, bad_at=2))
    assert len(guard.incidents) == 1 and nanguard.scan(model).finite
    assert len(with_word(messages, "the copy for verifying")) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a request that does not fit fails")
def test_the_free_memory_is_known():
    assert 0 < memory.available() < math.inf


def test_a_rollback_restores_an_average_and_names_other_copies(messages):
    nanguard.install(Policy(rollbacks=2))
    try:
        torch.manual_seed(0)
        model = nn.Linear(4, 2)
        average, by_hand = optim.swa_utils.AveragedModel(model), copy.deepcopy(model)
        optimizer = optim.SGD(model.parameters(), 0.1)
        for step in range(40):
            optimizer.param_groups[0]["lr"] = 100.0 if 10 <= step < 16 else 0.1
            train(model, optimizer, [batch(0)])
            average.update_parameters(model)
            by_hand.weight.data.lerp_(model.weight.data, 0.1)
    finally:
        nanguard.uninstall()
    assert nanguard.scan(average.module).absmax < 2
    assert len(with_word(messages, "another Linear")) == 1


def test_a_finite_divergence_is_rolled_back_where_no_patience_is_set():
    seen = []
    start(run.RunSettings(Policy(rollbacks=1), on_incident=seen.append))
    try:
        model = nn.Linear(4, 2)
        optimizer = optim.SGD(model.parameters(), 0.1)
        for step in range(30):
            optimizer.param_groups[0]["lr"] = 30.0 if 10 <= step < 18 else 0.1
            train(model, optimizer, [batch(0)])
    finally:
        nanguard.uninstall()
    assert [each.action for each in seen] == ["rollback"]


class Meter:
    def __init__(self):
        self.sum = 0.0


@pytest.mark.parametrize("kind", ["after", "before", "meter", "checked"])
def test_a_total_that_took_a_bad_loss_is_named(kind, messages):
    _, model, optimizer = guarded()
    total, best, meter = 0.0, math.inf, Meter()
    for x, y in batches(6, bad_at=2):
        last = differentiate(model, optimizer, x, y).item()
        if kind == "before":
            total += last
        optimizer.step()
        if kind == "after" or (kind == "checked" and math.isfinite(last)):
            total += last
        meter.sum += last if kind == "meter" else 0.0
        best = max(best, last)
    names = re.findall(r"the script's `(.*?)`", " ".join(messages()))
    assert names == {"meter": ["meter.sum"], "checked": []}.get(kind, ["total"])


def test_a_plateau_scheduler_that_is_given_nan_is_told_of_once(messages):
    scheduler = optim.lr_scheduler.ReduceLROnPlateau(guarded()[2])
    scheduler.step(1.0)
    assert not messages()
    scheduler.step(NAN)
    scheduler.step(metrics=torch.tensor(NAN))
    assert len(with_word(messages, "ReduceLROnPlateau")) == 1


def train_recurrent(bad_steps, carry):
    guard, rnn = Guard(Policy(patience=99, max_bad_fraction=1)), nn.LSTM(3, 4)
    optimizer, state = guard.protect(optim.Adam(rnn.parameters()), rnn), None
    for step in range(10):
        chunk = torch.randn(5, 6, 3)
        chunk[1, 2, 0] = NAN if step in bad_steps else 0
        output, state = rnn(chunk, state)
        state = carry(state)
        optimizer.zero_grad()
        output.square().mean().backward()
        optimizer.step()
    return [each.diagnosis for each in guard.incidents]


def test_carried_state_is_blamed_and_not_the_batches_after():
    first, *later = train_recurrent([3], lambda state: [each.detach() for each in state])
    assert (first.cause, first.rows) == ("bad-input", [2])
    assert len(later) == 6
    assert all("`state[" in each.detail and each.rows is None for each in later)
    cured = train_recurrent(
        [3], lambda state: [each.detach().nan_to_num(0, 0, 0) for each in state]
    )
    assert len(cured) == 1


def test_bad_batches_in_a_row_are_not_taken_for_carried_state():
    found = train_recurrent([3, 4, 5], lambda state: None)
    assert {each.cause for each in found if each} == {"bad-input"}


@pytest.mark.parametrize("trained_before", [False, True])
def test_eval_mode_is_named_only_if_the_layers_once_trained(trained_before):
    guard, model, optimizer = guarded()
    train(model.train(trained_before), optimizer, batches(2))
    model.eval()
    optimizer.zero_grad()
    (model(batch(0)[0]).sum() * 1e20).backward()
    optimizer.step()
    assert ("eval mode" in guard.incidents[0].diagnosis.fix) == trained_before


@pytest.mark.parametrize("dead", [False, True])
def test_a_stop_saves_the_last_good_weights(tmp_path, dead):
    guard, model = Guard(Policy(patience=2, rollbacks=0), out=tmp_path), make_model()
    optimizer = guard.protect(optim.Adam(model.parameters()), model)
    train(model, optimizer, batches(2))
    good = copy.deepcopy(model.state_dict())
    if dead:
        model[0].weight.data.fill_(NAN)
    with pytest.raises(NonFiniteError) as caught:
        train(model, optimizer, [batch(0, NAN)] * 2)
    line = re.search("load them with (.*)", str(caught.value))
    assert (line is None) == dead
    if line:
        fresh = make_model()
        eval(line[1], {"model": fresh, "torch": torch})
        assert_same(fresh.state_dict(), good)


def test_one_batch_is_one_message_however_many_optimizers_it_reaches(installed, messages):
    model = make_model()
    optimizers = [optim.Adam([each]) for each in model.parameters()]
    train(model, optimizers[0], batches(3))  # Their counts of steps differ.
    for x, y in batches(3, bad_at=1):
        model.zero_grad()
        F.mse_loss(model(x), y).backward()
        for each in optimizers:
            each.step()
    assert len(installed) == len(optimizers)
    assert len(messages()) == 1 and nanguard.scan(model).finite


def test_threads_build_and_train_at_once(installed):
    def trial(number):
        model = nn.Sequential()
        for _ in range(20):
            model.append(nn.Linear(4, 4)).append(nn.BatchNorm1d(4))
        model.append(nn.Linear(4, 2))
        train(model, optim.SGD(model.parameters(), 1e-4), batches(2, 1 if number == 5 else None))
        return nanguard.scan(model).finite

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(trial, range(16)))
    finally:
        sys.setswitchinterval(interval)
    assert len(installed) == 1


@pytest.mark.parametrize("made_here", [False, True])
def test_a_pass_counts_for_no_optimizer_of_another_thread(installed, made_here):
    def build():
        model = make_model()
        return model, optim.SGD(model.parameters(), 0.1)

    with ThreadPoolExecutor(1) as pool:
        ours, theirs = build(), build() if made_here else pool.submit(build).result()
        ours[1].zero_grad()
        loss = F.mse_loss(ours[0](batch(0, NAN)[0]), batch(0)[1])
        # Their first pass, which is healthy, runs in the middle of our bad one.
        loss.register_hook(lambda _: pool.submit(differentiate, *theirs, *batch(1)).result() * 0)
        loss.backward()
        pool.submit(theirs[1].step).result()
    assert not installed
    ours[1].step()
    assert [each.action for each in installed] == ["skip"]


def test_steps_may_each_run_in_a_new_thread(installed):
    model = make_model()
    optimizer = optim.SGD(model.parameters(), 0.1)

    def step(x, y):
        differentiate(model, optimizer, x, y)
        for each in model.parameters():
            each.grad.nan_to_num_()  # Only the pass shows the fault.
        optimizer.step()

    # They stay alive, since a thread that ends passes its identity on.
    pools = [ThreadPoolExecutor(1) for _ in range(3)]
    for pool, pair in zip(pools, batches(2, bad_at=2), strict=True):
        pool.submit(step, *pair).result()
    for pool in pools:
        pool.shutdown()
    assert [(each.step, each.diagnosis.rows) for each in installed] == [(2, [3])]


def test_no_garbage_is_collected_while_a_generators_lock_is_held(installed):
    model, x, collecting = make_model(), batch(0)[0], {}
    model.noise = torch.Generator()
    optimizer = optim.SGD(model.parameters(), 0.1)

    def note_call(frame, event, function):
        owner = getattr(function, "__self__", None)
        if type(owner) is torch.Generator and function.__name__ == "get_state":
            collecting.setdefault(owner is model.noise, set()).add(gc.isenabled())

    sys.setprofile(note_call)
    try:
        (model(x).sum() * torch.nan).backward()
        optimizer.step()
    finally:
        sys.setprofile(None)
    assert installed[0].diagnosis is not None  # so a replay has read the generators too
    assert collecting == {True: {False}, False: {False}} and gc.isenabled()


@pytest.mark.skipif(torch.__version__ < "2.6", reason="it cannot pass for a new one")
def test_a_release_newer_than_any_tested_is_probed_and_guarded():
    source = """if True:
        import torch
        torch.__version__, state = "2.99.0", torch.get_rng_state()
        import nanguard
        nanguard.install()
        assert torch.equal(state, torch.get_rng_state())
        weight = torch.zeros(1, requires_grad=True)
        optimizer = torch.optim.SGD([weight], 0.1)
        weight.sqrt().backward()
        optimizer.step()
        assert weight == 0
        graphs, layer = [], torch.nn.Sequential(torch.nn.Tanh())
        torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph)(weight)
        assert graphs, "the probes have kept PyTorch's modules from being compiled"
    """
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 0 and "singularity" in done.stderr, done.stderr
