from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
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

from nanguard.backends.torch import Guard, Policy


def modes():
    return torch._C._len_torch_dispatch_stack()


def run_with_side_effects(policy):
    guard, model, optimizer = guarded(policy, model=make_model(dropout=0.5))
    teacher, generator = make_model(), torch.Generator().manual_seed(1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    @guard.watch
    def step(data):
        y = data.pop("y") + torch.randn(8, 2, generator=generator) + teacher(batch(0)[0])
        with torch.no_grad():
            model[0].weight.mul_(0.99)
        differentiate(model, optimizer, data["x"], y)
        optimizer.step()
        scheduler.step()

    for x, y in batches(2, bad_at=1):
        step({"x": x, "y": y})
    gradients = [each.grad for each in teacher.parameters()]
    randomness = torch.get_rng_state(), generator.get_state()
    return guard, [state_of(model, optimizer), teacher.state_dict(), gradients, randomness]


def test_a_replay_leaves_no_mark():
    guard, replayed = run_with_side_effects(Policy())
    assert guard.incidents[0].diagnosis.cause == "bad-input"
    assert_same(replayed, run_with_side_effects(Policy(replay=False))[1])


def test_a_replay_draws_the_same_random_numbers():
    guard, model, optimizer = guarded(Policy(patience=100, max_bad_fraction=1.0))

    @guard.watch
    def step(x):
        optimizer.zero_grad()
        (model(x).mean(dim=1) * (torch.rand(8) - 0.1).log()).mean().backward()
        optimizer.step()

    while not guard.incidents:
        state = torch.get_rng_state()
        step(batch(0)[0])
    torch.set_rng_state(state)
    assert guard.incidents[0].diagnosis.rows == (torch.rand(8) < 0.1).nonzero().flatten().tolist()


def test_under_warn_the_replay_sees_the_weights_from_before_the_update():
    guard, model, optimizer = guarded(Policy("warn"))
    guard.watch(train)(model, optimizer, [batch(0, NAN)])
    assert guard.incidents[0].diagnosis.cause == "bad-input"
    assert model[0].weight.isnan().all()
    assert model[1].running_mean.isnan().all()


def test_the_second_of_two_updates_is_explained_and_the_first_is_not_repeated():
    guard, first, first_optimizer = guarded()
    second = make_model()
    second_optimizer = guard.protect(torch.optim.Adam(second.parameters()), second)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(first_optimizer, 0.5)

    @guard.watch
    def step(x, y):
        train(first, first_optimizer, [(x, y)])
        scheduler.step()
        second(x).log().mean().backward()
        second_optimizer.step()

    step(*batch(0))
    assert [each.diagnosis.op for each in guard.incidents] == ["log"]
    assert (scheduler.last_epoch, first_optimizer.state[first[0].bias]["step"]) == (1, 1)


def test_an_unprotected_optimizer_does_not_step_in_a_replay():
    guard, model, optimizer = guarded()
    other = make_model()
    other_optimizer = torch.optim.Adam(other.parameters())

    @guard.watch
    def step(x, y):
        train(other, other_optimizer, batches(1))
        train(model, optimizer, [(x, y)])

    step(*batch(0, NAN))
    assert other_optimizer.state[other[0].bias]["step"] == 1
    diagnosis = guard.incidents[0].diagnosis
    assert diagnosis.cause == "bad-input"


def test_the_update_may_come_after_the_watched_function():
    guard, model, optimizer = guarded()
    guard.watch(differentiate)(model, optimizer, *batch(0, NAN))
    optimizer.step()
    assert guard.incidents[0].diagnosis.rows == [3]


def test_the_watched_function_may_only_compute_the_loss():
    guard, model, optimizer = guarded()
    guard.watch(lambda x: model(x).log().mean())(batch(0)[0]).backward()
    optimizer.step()
    assert guard.incidents[0].diagnosis.op == "log"


def test_a_replay_runs_under_the_autocast_that_the_call_ran_under():
    guard, model, optimizer = guarded()
    with torch.autocast("cpu", torch.float16):
        loss = guard.watch(lambda x: model(x).float().mean())(batch(0, 6e4)[0] * 10)
    loss.backward()
    optimizer.step()
    assert guard.incidents[0].diagnosis.cause == "overflow"


def test_watching_without_protecting_is_pointed_out(messages):
    assert Guard().watch(lambda: 1)() == 1
    assert "protects no optimizer" in "".join(messages())


def test_a_replay_puts_back_the_attributes_of_modules():
    class Counting(nn.Linear):
        def forward(self, x):
            self.sizes.append(len(x))
            return super().forward(x)

    model = Counting(4, 2)
    model.sizes = []
    guard, model, optimizer = guarded(model=model)
    guard.watch(train)(model, optimizer, [batch(0, NAN)])
    assert guard.incidents[0].diagnosis.rows == [3]
    assert model.sizes == [8]


def test_a_method_decorated_in_its_class_gets_its_attributes_put_back():
    guard, model, optimizer = guarded()

    class Trainer:
        @guard.watch
        def step(self, x, y):
            self.steps += 1
            train(model, optimizer, [(x, y + torch.rand(1, generator=self.noise))])

    trainer, twin = Trainer(), torch.Generator()
    trainer.steps, trainer.noise = 0, torch.Generator()
    trainer.step(*batch(0, NAN))
    torch.rand(1, generator=twin)
    assert_same([trainer.steps, trainer.noise.get_state()], [1, twin.get_state()])
    del Trainer.step  # Caches hold the class, which would keep the guard for later tests.


def test_a_gradient_spoiled_after_backward_is_not_called_transient():
    guard, model, optimizer = guarded()

    @guard.watch
    def step(x, y):
        differentiate(model, optimizer, x, y)
        model[0].bias.grad.div_(0.0)
        optimizer.step()

    step(*batch(0))
    assert "div_" in guard.incidents[0].diagnosis.source


def test_a_block_with_a_default_device_ends_and_leaves_the_recorder_on():
    guard, model, optimizer = guarded()
    with torch.device("meta"):
        nn.Identity()(torch.ones(1))  # The recorder steps aside, and comes back inside the block.
    assert torch.ones(1).is_cpu
    (model(batch(0)[0]).square() - 1e9).log().sum().backward()
    optimizer.step()
    assert guard.incidents[0].diagnosis.op == "log"


@pytest.mark.parametrize("spoil", [lambda y: (-y.exp()).log(), lambda y: (y * 0).sqrt()])
def test_a_nan_whose_birth_was_not_seen_has_no_cause(spoil):
    guard, model, optimizer = guarded()
    with ThreadPoolExecutor(1) as elsewhere:
        unseen = elsewhere.submit(spoil, model(batch(0)[0])).result()
    unseen.sum().backward()
    optimizer.step()
    found = guard.incidents[0].diagnosis
    assert (found.cause, found.op, found.line) == ("unknown", None, None)
    assert "--trace" in found.fix and "before the step" not in found.detail


def test_a_step_that_changes_its_batch_does_so_once():
    guard, model, optimizer = guarded()
    x, y = batch(0, NAN)
    expected = y * 2
    guard.watch(lambda x, y: train(model, optimizer, [(x, y.mul_(2))]))(x, y)
    assert_same(y, expected)


def test_a_step_that_draws_its_own_data_loses_none():
    guard, model, optimizer = guarded()
    data = iter(batches(1, bad_at=0))
    guard.watch(lambda: train(model, optimizer, [next(data)]))()
    assert guard.incidents[0].diagnosis.rows == [3]
    assert len(list(data)) == 1


def test_a_bare_loop_is_explained_at_once_and_is_not_traced_after():
    guard, model, optimizer = guarded()
    train(model, optimizer, [batch(0, NAN), batch(1), batch(2, NAN)])
    assert [each.diagnosis.rows for each in guard.incidents] == [[3], [3]]
    assert modes() == 0


@pytest.fixture
def compiler():
    """`torch.compile`, with a list of the graphs that it has run."""
    runs = []

    def backend(graph, inputs):
        return lambda *args: (runs.append(graph), graph(*args))[1]

    yield lambda thing, **options: torch.compile(thing, backend=backend, **options), runs
    torch.compiler.reset()


@pytest.mark.parametrize("part", ["model", "loss", "step"])
def test_compiled_code_is_protected_explained_and_stays_compiled(part, compiler):
    compile_, runs = compiler
    guard, model, optimizer = guarded()
    forward = compile_(model, fullgraph=True) if part == "model" else model

    def loss_of(x, y):
        return F.mse_loss(forward(x), y)

    loss_of = compile_(loss_of, fullgraph=True) if part == "loss" else loss_of

    def step(x, y):
        optimizer.zero_grad()
        loss_of(x, y).backward()
        optimizer.step()

    step = guard.watch(compile_(step) if part == "step" else step)
    data = batches(4, bad_at=2)
    for each in data[:-1]:
        step(*each)
    earlier = set(runs)
    runs.clear()
    step(*data[-1])
    assert runs and earlier.issuperset(runs)
    plain = make_model()
    train(plain, torch.optim.Adam(plain.parameters()), batches(4))
    torch.testing.assert_close(model[4].weight, plain[4].weight)
    assert model[1].num_batches_tracked == 4
    assert summary(guard) == [(2, "nonfinite", "skip")]
    assert guard.incidents[0].diagnosis.rows == [3]


def test_a_compiled_update_is_guarded_and_stays_compiled(compiler):
    compile_, runs = compiler
    guard, model = Guard(Policy(replay=False)), nn.Linear(4, 2)
    optimizer = guard.protect(torch.optim.Adam(model.parameters()), model)
    update = compile_(optimizer.step)
    for each in batches(2, bad_at=2):
        differentiate(model, optimizer, *each)
        update()
    assert len(runs) == 2
    assert summary(guard) == [(2, "nonfinite", "skip")]
