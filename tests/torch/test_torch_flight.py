"""The flight recorder: what it explains in a loop that nobody watches, and what it leaves alone."""

import gc
import inspect
import math
import sys
import threading
import traceback
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Subset, TensorDataset
from torch_training import NAN, assert_same, batch, batches, guarded, make_model, state_of, train

import nanguard
from nanguard.backends.torch import Guard, Policy
from nanguard.backends.torch._explain.flight import kinds
from nanguard.backends.torch._explain.flight.boundaries import flight
from nanguard.backends.torch._protect.backward import on_backward
from nanguard.guard.replay import log
from nanguard.guard.supervisor import show_uncaught


@pytest.fixture(autouse=True)
def _no_failure_of_its_own(caplog):
    yield
    assert not [each for each in caplog.get_records("call") if "failed (" in each.getMessage()]


def linear():
    torch.manual_seed(0)
    return guarded(model=nn.Linear(4, 2))


def first(guard, optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return guard.incidents[0].diagnosis


def positive(bad=-1.0):
    x = torch.ones(8, 4) + torch.arange(8.0)[:, None]
    x[5, 2] = bad
    return x


def test_a_healthy_run_keeps_its_bits_and_its_random_state():
    def run(guard):
        model = make_model(dropout=0.5)
        optimizer = torch.optim.Adam(model.parameters())
        optimizer = guard.protect(optimizer, model) if guard else optimizer
        for x, y in batches(3):
            train(model, optimizer, [(x.add_(torch.randn_like(x)), y)])
        return state_of(model, optimizer), torch.get_rng_state()

    assert_same(run(Guard()), run(None))


def test_the_bad_micro_batch_is_explained_and_saved(tmp_path):
    model, guard = nn.Linear(4, 2), Guard(out=tmp_path)
    optimizer = guard.protect(torch.optim.SGD(model.parameters(), 0.1), model)
    for x in (positive(1), positive(), positive(1)):
        model(x.sqrt()).mean().backward()
    optimizer.step()
    (incident,) = guard.incidents
    assert (incident.diagnosis.op, incident.diagnosis.rows) == ("sqrt", [5])
    assert nanguard.load_batch(tmp_path / incident.batch)[0][0][5, 2].isnan()


def test_a_batch_that_was_changed_in_place_is_rewound_and_put_back():
    data = torch.stack([positive(), positive()])
    guard, model, optimizer = linear()
    x = data[1].log_()
    expected = data.clone()
    assert first(guard, optimizer, model(x).mean()).op == "log"
    assert_same(data, expected)


def test_a_tensor_that_a_hook_took_out_of_the_model_is_followed():
    guard, model, optimizer = guarded(model=nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)))
    taken = []
    model[0].register_forward_hook(lambda _, __, output: taken.append(output))
    loss = model(positive()).mean() + (taken[0] * 0).sqrt().mean()
    found = first(guard, optimizer, loss)
    assert (found.op, found.phase, len(taken)) == ("sqrt", "backward", 1)


def test_a_custom_function_under_another_name_runs_its_own_derivative():
    class Steep(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, gradient):
            return gradient / 0

    steep = Steep.apply
    guard, model, optimizer = linear()
    assert "gradient / 0" in first(guard, optimizer, steep(model(positive())).mean()).source


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_is_replayed(reentrant):
    guard, model, optimizer = linear()
    hidden = checkpoint(lambda h: (h * 0).sqrt(), model(positive()), use_reentrant=reentrant)
    assert first(guard, optimizer, hidden.mean()).op == "sqrt"


def test_a_generators_pass_outlives_the_critics_update():
    guard, generator, optimizer = linear()
    critic = nn.Linear(2, 1)
    critics = guard.protect(torch.optim.SGD(critic.parameters(), 0.1), critic)
    for scale in (1, 1, 0):
        fake = (generator(positive()).square() * scale).sqrt()
        train(critic, critics, [(fake.detach(), torch.zeros(8, 1))])
        optimizer.zero_grad()
        critic(fake).mean().backward()
        optimizer.step()
    assert [each.diagnosis.op for each in guard.incidents] == ["sqrt"]


def test_a_thread_has_a_log_of_its_own():
    guard, model, optimizer = linear()
    thread = threading.Thread(
        target=lambda: first(guard, optimizer, model(positive()).mul(0).log().mean())
    )
    thread.start()
    thread.join()
    assert guard.incidents[0].diagnosis.op == "log"


def test_a_long_recurrent_layer_is_one_operation():
    guard, model, optimizer = guarded(model=nn.GRU(2, 3, batch_first=True))
    x = torch.ones(4, 100, 2)
    x[2, 50, 0] = -1
    found = first(guard, optimizer, model(x.log())[0].mean())
    assert (found.op, found.rows) == ("log", [2])


def test_the_line_inside_a_foreign_optimizer_is_blamed():
    class Normalised(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight -= weight.grad / weight.grad.norm()

    guard, model, optimizer = guarded(
        None, lambda weights: Normalised(weights, {}), nn.Linear(4, 2)
    )
    found = first(guard, optimizer, model(positive()).mean() * 0)
    assert found.cause == "optimizer" and "grad.norm()" in found.source
    assert nanguard.scan(model).finite


def test_the_bad_input_is_called_by_its_name():
    sample = {"features": positive(NAN)}
    guard, model, optimizer = linear()
    found = first(guard, optimizer, model(sample["features"]).mean())
    assert found.detail.startswith("sample['features'] held NaN in column 2")


def table(bad):
    x = torch.rand(40, 4) + 1
    x[27, 1] = bad
    return x


def by_size(samples):
    return (torch.stack(sorted((x for (x,) in samples), key=lambda x: float(x[0]))),)


def fit(loader, prepare=torch.log):
    guard, model, optimizer = linear()
    for x, *_ in loader:
        train(model, optimizer, [(prepare(x), torch.zeros(len(x), 2))])
    return guard.incidents[0].diagnosis


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "prefetch_factor": 3}])
def test_the_sample_is_found_through_a_shuffled_loader(options):
    data = Subset(TensorDataset(table(-1)), range(8, 40))
    assert fit(DataLoader(data, 8, shuffle=True, **options)).samples == [27]


def test_no_sample_is_given_where_the_rows_are_in_another_order():
    data = TensorDataset(table(-1))
    for found in (
        fit(DataLoader(data, 8, collate_fn=by_size)),
        fit(DataLoader(data, 8), lambda x: x[torch.arange(8).roll(1), :].log()),
    ):
        assert found.samples is None and "samples 24, 25, 26, 27, 28" in found.detail
    assert fit(DataLoader(TensorDataset(table(NAN)), 8, collate_fn=by_size)).samples == [27]


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("kind", ["torch", "numpy", "converted"])
def test_a_data_set_that_makes_the_nan_is_blamed(kind):
    class Roots(torch.utils.data.Dataset):
        x = table(-1) if kind == "torch" else table(-1).numpy()

        def __len__(self):
            return 40

        def __getitem__(self, index):
            root = self.x[index] ** 0.5
            return (torch.from_numpy(root) if kind == "converted" else root), 0

    found = fit(DataLoader(Roots(), 8), lambda x: x)
    assert "** 0.5" in found.source and found.samples == [27]


def exits(y):
    if not math.isfinite(y.sum().item()):
        sys.exit(1)


def asserts(y):
    assert not y.isnan().any()


class Checking(nn.Module):
    def forward(self, y):
        return torch.distributions.Normal(y, 1.0, validate_args=True).sample()


def raised(guard, action, *args):
    with pytest.raises((Exception, SystemExit)) as caught:
        action(*args)
    show_uncaught(caught.value)
    return [each.diagnosis for each in guard.incidents]


def bce(y):
    F.binary_cross_entropy(y.sigmoid(), torch.ones(8, 2))


def draws(y):
    torch.multinomial(y.softmax(1), 1)


def replaces_the_loss(y):
    loss = y.mean()
    (torch.tensor(0.0) if loss.isnan() else loss).backward()


def replaces_what_it_has_read(y):
    loss = y.mean()
    (loss if math.isfinite(loss.item()) else torch.tensor(0.0)).backward()


def detaches(y):
    assert not torch.ones(1).isnan()
    y.mean().detach().backward()


CHECKS = [exits, asserts, Checking(), Checking().forward, bce, draws]


@pytest.mark.parametrize("action", [*CHECKS, replaces_the_loss, replaces_what_it_has_read])
def test_an_error_that_a_nan_caused_is_explained(action):
    guard, model, optimizer = linear()
    train(model, optimizer, batches(1))
    (found,) = raised(guard, action, model(positive().log()))
    assert (found.op, found.rows) == ("log", [5])


def wrong_shape(y):
    assert y.shape == (1,)


@pytest.mark.parametrize(
    "action",
    [wrong_shape, lambda y: y @ y, lambda y: {}["nan"], lambda y: sys.exit(2), Checking, detaches],
)
def test_any_other_error_gets_no_word(action):
    guard, model, optimizer = linear()
    train(model, optimizer, batches(1))
    assert raised(guard, action, model(positive().log())) == []


def test_a_validation_loss_summed_over_batches_leads_to_its_sample():
    loader = DataLoader(TensorDataset(table(-1)), 8)
    guard, model, optimizer = linear()
    train(model, optimizer, batches(1))
    with torch.inference_mode():
        scores = model(positive()).masked_fill(positive()[:, :2] > 3, -math.inf)
        assert scores.min().item() == -math.inf and not guard.incidents
        total = sum(model(x.log()).mean() for (x,) in loader)
        assert f"{total:.3f}" == "nan"
    (incident,) = guard.incidents
    found = incident.diagnosis
    assert (incident.action, found.op, found.samples) == ("warn", "log", [27])


def test_reading_a_bad_training_loss_is_no_incident_of_its_own():
    guard, model, optimizer = linear()
    loss = model(positive().log()).mean()
    assert math.isnan(loss.detach().item())
    first(guard, optimizer, loss)
    assert math.isnan(loss.item()) and len(guard.incidents) == 1


def test_the_log_holds_no_activation_no_model_and_few_batches():
    _, model, optimizer = linear()
    train(model, optimizer, batches(1))
    other, held = nn.Linear(4, 2), []
    with torch.no_grad():
        gone = [weakref.ref(other(positive())), weakref.ref(other)]
        del other
        gc.collect()
        assert [each() for each in gone] == [None, None]
        for _ in range(40):
            x = torch.from_numpy(np.empty((2**18, 4), np.float32))
            held.append(weakref.ref(x))
            model(x[:1])
    assert sum(each() is not None for each in held) * x.nbytes <= 2.5 * log.MOST_BYTES


def test_it_rests_during_many_tiny_calls_and_is_back_for_training():
    guard, model, optimizer = linear()
    here, x = flight(), torch.ones(1)
    here.pace.credit = 0
    with torch.no_grad():
        for _ in range(100_000):
            x = x + 1
            if not here.awake:
                break
        x = x + 1
    assert not here.awake and (sys.gettrace() or not torch.overrides.has_torch_function((x,)))
    assert first(guard, optimizer, model(positive()).mul(0).log().mean()).op == "log"


def test_an_evaluation_that_draws_nothing_keeps_one_random_state():
    _, model, _optimizer = linear()
    x = positive()
    with torch.no_grad():
        for _ in range(3):
            model(x)
        torch.rand(1)
        model(x)
    states = [each.state.random for each in flight().log.entries if each.kind == kinds.MODULE]
    assert len(states) == 4 and len(set(map(id, states))) == 2


def test_a_step_too_long_to_log_is_logged_after_its_first_incident():
    guard, model, optimizer = linear()
    here = flight()
    here.sleep()
    here.pace.credit = -(10**6)
    for _ in range(2):
        optimizer.zero_grad()
        state, other = model(positive()), torch.ones(1)
        for _ in range(10_000):
            other = other.tanh()
        state.mul(0).log().mean().backward()
        optimizer.step()
    assert [each.diagnosis and each.diagnosis.op for each in guard.incidents] == [None, "log"]


def test_backward_may_take_arguments_that_a_later_release_adds():
    def later_backward(roots, *, added):
        assert added
        inspect.unwrap(torch.autograd.backward)(roots)

    guard, model, optimizer = linear()
    on_backward(later_backward, model(positive()).mul(0).log().mean(), added=True)
    optimizer.step()
    assert guard.incidents[0].diagnosis.op == "log"


@pytest.mark.skipif(not hasattr(torch.jit, "freeze"), reason="this release has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_frozen_module_is_logged_like_any_other():
    guard, model, optimizer = linear()
    frozen = torch.jit.freeze(torch.jit.script(nn.Linear(4, 4).eval()))
    assert first(guard, optimizer, model(frozen(positive())).mul(0).log().mean()).op == "log"


def test_warnings_and_tracebacks_point_at_the_script():
    _, model, _optimizer = linear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        F.mse_loss(torch.ones(2, 1), torch.ones(2))
    assert [each.filename for each in caught] == [__file__]
    for action in (lambda: model(torch.ones(3)), lambda: torch.ones(2) @ torch.ones(3)):
        with pytest.raises(RuntimeError) as error:
            action()
        assert not any("nanguard/" in each.filename for each in traceback.extract_tb(error.tb))


def test_without_replay_nothing_is_explained():
    guard, model, optimizer = guarded(Policy(replay=False))
    train(model, optimizer, [batch(0, NAN)])
    assert guard.skipped and guard.incidents[0].diagnosis is None
