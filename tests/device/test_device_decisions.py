"""Steps that the device decides: with a fused optimizer, and in a CUDA graph."""

import contextlib
import gc
import math
import sys

import pytest
import torch
from torch import nn

from nanguard import NonFiniteError, Policy
from nanguard.backends.torch import Guard, clip_by_global_norm

FUSED = {
    "adamw": lambda weights, **more: torch.optim.AdamW(weights, 0.01, fused=True, **more),
    "sgd": lambda weights, **_: torch.optim.SGD(weights, 0.01, momentum=0.9, fused=True),
}


@pytest.fixture(autouse=True)
def lagging():
    """The device is behind the host, as a busy one is. Call the result to keep a real one so."""
    fake = sys.modules.get("fakecuda")
    if fake is None:
        yield lambda: torch.cuda._sleep(100_000_000)
        return
    fake.lagging.value = 1
    yield tuple
    fake.lagging.value = 0


def batch(seed, row=None):
    x = torch.randn(6, 4, generator=torch.Generator().manual_seed(seed))
    if row is not None:
        x[row, 1] = math.nan
    return x.cuda()


class Run:
    def __init__(self, guard=None, kind="adamw", scaled=False, clip=False, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).cuda()
        self.model.register_buffer("mask", torch.full((2,), -math.inf, device="cuda"))
        self.optimizer = FUSED.get(kind, kind)(self.model.parameters(), **options)
        self.scaler, self.clip = torch.amp.GradScaler(init_scale=4.0, enabled=scaled), clip
        if guard is not None:
            guard.protect(self.optimizer, self.model)

    def step(self, x, root=1.0, shift=0.0):
        self.optimizer.zero_grad()
        loss = (root * self.model(x).square().mean()).sqrt() + shift  # fault
        self.scaler.scale(loss).backward()
        if self.clip:
            clip_by_global_norm(self.model, 0.1)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def train(self, seeds):
        for seed in seeds:
            self.step(batch(seed))
        return self

    def state(self):
        state = self.optimizer.state_dict()["state"]
        return self.model.state_dict(), state, self.scaler.get_scale()


def assert_same(one, other):
    torch.testing.assert_close(one.state(), other.state(), rtol=0, atol=0)


def listed(guard):
    return [(each.step, each.action) for each in guard.incidents]


@pytest.mark.parametrize(
    "options", [{}, {"kind": "sgd"}, {"scaled": True}, {"clip": True}], ids=str
)
def test_a_healthy_step_does_not_wait(meter, options):
    if fake := sys.modules.get("fakecuda"):
        fake.lagging.value = 0
    guard, x = Guard(), batch(3)
    run = Run(guard, **options).train(range(3))
    with meter() as used:
        run.step(x)
    assert used.syncs == 0
    assert_same(run, Run(**options).train(range(4)))
    assert not guard.incidents


@pytest.mark.parametrize(
    "options", [{}, {"kind": "sgd"}, {"scaled": True}, {"clip": True}], ids=str
)
@pytest.mark.parametrize("fault", ["input", "gradient", "loss"])
def test_a_skip_is_whole_and_is_explained_a_step_later(lagging, options, fault):
    heard = []
    guard = Guard(on_incident=heard.append)
    run = Run(guard, **options).train(range(3))
    x = batch(9, row=2 if fault == "input" else None)
    faults = {"gradient": {"root": 0.0}, "loss": {"shift": math.nan}}.get(fault, {})
    lagging()
    run.step(x, **faults)
    assert not heard
    run.train([3])
    if options == {"scaled": True} and fault == "gradient":  # as any overflow, for now
        assert (heard, run.scaler.get_scale()) == ([], 2.0)
        return
    (incident,) = heard
    assert (incident.step, incident.action) == (3, "skip")
    assert_same(run, Run(**options).train(range(4)))
    if fault == "input":
        assert (incident.diagnosis.cause, incident.diagnosis.rows) == ("bad-input", [2])
    elif fault == "gradient":
        assert incident.diagnosis.cause == "singularity"
        assert "sqrt()" in incident.diagnosis.source


def test_a_reader_of_the_guard_is_up_to_date(lagging):
    guard = Guard()
    run, x = Run(guard).train(range(3)), batch(9, row=4)
    lagging()
    run.step(x)
    assert guard.skipped
    assert guard.incidents[0].diagnosis.rows == [4]


def test_a_batch_that_is_overwritten_in_place_is_still_explained(lagging):
    guard, x = Guard(), batch(0)
    run = Run(guard)
    for seed in range(7):
        x.copy_(batch(seed, row=1 if seed == 5 else None))
        lagging()
        run.step(x)
    assert listed(guard) == [(5, "skip")]
    assert guard.incidents[0].diagnosis.rows == [1]


def test_bad_steps_in_a_row_stop_the_run_at_the_usual_step():
    guard = Guard(Policy(patience=3))
    run = Run(guard).train(range(3))
    with pytest.raises(NonFiniteError):
        for _ in range(3):
            run.step(batch(9, row=0))
    assert listed(guard) == [(3, "skip"), (4, "skip"), (5, "raise")]


def test_a_policy_that_raises_does_so_from_the_very_step():
    run = Run(Guard(Policy("raise"))).train(range(3))
    with pytest.raises(NonFiniteError):
        run.step(batch(9, row=0))


def test_the_last_step_of_a_freed_optimizer_is_not_passed_over(lagging, messages):
    guard = Guard()
    run, x = Run(guard).train(range(3)), batch(9, row=0)
    lagging()
    run.step(x)
    del run
    gc.collect()
    assert guard.incidents or "was bad, and was skipped" in messages()[-1]


def test_a_teachers_statistics_are_restored_too(lagging, installed):
    run, teacher = Run(), nn.BatchNorm1d(4).cuda()
    for seed in range(6):
        x = batch(seed, row=0 if seed == 3 else None)
        lagging()
        with torch.no_grad():
            teacher(x)
        run.step(x)
    assert teacher.running_mean.isfinite().all()


class _Graph:
    """On the stand-in, a captured step runs at once. So a replay is a capture that is read."""

    def __init__(self, fake, step):
        self.fake, self.step = fake, step

    def replay(self):
        from nanguard.backends.torch._device import graphs

        self.fake.capturing.value = 1
        try:
            graphs.on_capture_end(lambda _: self.step(), self)
        finally:
            self.fake.capturing.value = 0
        graphs.on_replay(lambda _: None, self)


def captured(run):
    """Warms up on two batches. Returns a function that runs the step's graph on a batch."""
    fake, x = sys.modules.get("fakecuda"), batch(0)
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run.train(range(2))
    torch.cuda.current_stream().wait_stream(side)
    graph = _Graph(fake, lambda: run.step(x)) if fake else torch.cuda.CUDAGraph()
    with contextlib.nullcontext() if fake else torch.cuda.graph(graph):
        if not fake:
            run.step(x)
    return lambda values: (x.copy_(values), graph.replay())


@pytest.mark.parametrize(
    "options", [{}, {"kind": "sgd"}, {"scaled": True}, {"clip": True}], ids=str
)
def test_a_graph_with_a_fused_optimizer_is_protected(options, messages):
    guard = Guard()
    run, plain = Run(guard, capturable=True, **options), Run(capturable=True, **options)
    replay, replay_plain = captured(run), captured(plain)
    for seed in range(8):
        replay(batch(seed, row=1 if seed in (2, 3) else None))
        if seed not in (2, 3):
            replay_plain(batch(seed))
    assert listed(guard) == [(4, "skip"), (5, "skip")]
    assert_same(run, plain)
    assert not any("not protected" in each for each in messages())


def test_a_graph_that_stays_bad_stops_the_run():
    replay = captured(Run(Guard(), capturable=True))
    with pytest.raises(NonFiniteError, match="5 bad steps in a row"):
        for _ in range(12):
            replay(batch(0, row=1))


def test_any_other_graph_runs_with_one_warning(messages):
    def make(weights):
        return torch.optim.SGD(weights, 0.01, momentum=0.9)

    runs = Run(Guard(Policy(rollbacks=1, snapshot_every=2)), make), Run(None, make)
    for replay in map(captured, runs):
        for seed in range(3):
            replay(batch(seed))
    assert_same(*runs)
    assert sum("CUDA graph is not protected" in each for each in messages()) == 1
