"""The recorder itself: what it sees, and that a traced run is the same run."""

import copy
import gc
import math
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import nanguard
from nanguard.backends.torch._explain import recorder as _recorder
from nanguard.backends.torch._explain.ops import tape as _recorder_tape
from nanguard.backends.torch._explain.recorder import TorchRecorder
from nanguard.core.measurements import Role
from nanguard.diagnosis.diagnose import diagnose


@pytest.fixture(autouse=True)
def _no_warnings_from_the_tracer(caplog):
    torch.manual_seed(0)
    yield
    assert not [each for each in caplog.get_records("call") if each.name == "nanguard"]


class Sqrt(nn.Module):
    def forward(self, x):
        return x.sqrt()


class Mixture(nn.Module):
    """Many kinds of layer, with masks, random numbers and buffers."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 8, padding_idx=0)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
        self.conv = nn.Sequential(nn.Conv1d(8, 8, 3, padding=1), nn.BatchNorm1d(8), nn.ReLU(True))
        self.lstm = nn.LSTM(8, 4, batch_first=True, bidirectional=True)
        self.head = nn.Linear(8, 9)

    def forward(self, ids):
        causal = torch.ones(5, 5).tril().log()
        hidden = self.encoder(self.table(ids), causal)
        hidden = self.conv(hidden.mT).mT
        hidden = checkpoint(lambda x: self.lstm(x.float())[0], hidden, use_reentrant=False)
        scores = self.head(hidden)
        scores[..., 0] = -math.inf
        return F.cross_entropy(scores.flatten(0, 1), ids.flatten(), ignore_index=0)


def train(model, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_healthy_run_keeps_its_bits_and_raises_no_alarm(options):
    plain, batches = Mixture(), torch.randint(9, (2, 3, 5))
    traced = copy.deepcopy(plain)

    torch.manual_seed(1)
    train(plain, torch.optim.AdamW(plain.parameters(), **options), batches)
    random_state = torch.get_rng_state()
    torch.manual_seed(1)
    optimizer = torch.optim.AdamW(traced.parameters(), **options)
    assert nanguard.explain(train, traced, optimizer, batches) is None

    torch.testing.assert_close(traced.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_trace_keeps_no_activation_alive():
    model, seen = nn.Linear(3, 3), []

    with TorchRecorder([model]) as recorder:
        hidden = model(torch.randn(4, 3))
        masked = torch.cat([hidden, hidden]).masked_fill(torch.eye(8, 3).bool(), -math.inf)
        picked = masked[torch.tensor([0, 1])]
        picked.softmax(1).pow(2).sum().backward()
        seen += [weakref.ref(each.untyped_storage()) for each in (hidden, masked, picked)]
        del hidden, masked, picked
        assert [each() for each in seen] == [None] * 3

    assert any(record.remap for record in recorder.trace.records)


def test_a_long_evaluation_between_steps_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr(_recorder, "_MOST_IDLE_RECORDS", 20)
    model = nn.Sequential(nn.Linear(2, 2), Sqrt())

    with TorchRecorder([model]) as recorder:
        with torch.no_grad():
            for _ in range(50):
                model(torch.ones(3, 2))
        assert len(recorder.trace.records) < 25
        for _ in range(10):
            model(torch.full((3, 2), 0.0) - 100 * model[0].weight[0].detach()).sum().backward()

    assert diagnose(recorder.trace).op == "sqrt"


def test_the_module_is_named_by_its_path_in_both_directions():
    model = nn.ModuleDict({"head": nn.Sequential(nn.Linear(2, 2, bias=False), Sqrt())})

    def step(batch):
        model["head"](batch).sum().backward()

    forward = nanguard.explain(step, -model["head"][0].weight.detach())
    model.zero_grad()
    backward = nanguard.explain(step, torch.zeros(3, 2))

    assert (forward.module, forward.phase) == ("head.1", "forward")
    assert (backward.module, backward.phase) == ("head.1", "backward")


def test_a_bad_weight_is_named_even_if_the_trace_saw_the_model_being_made():
    def step(batch):
        with torch.device("meta"):
            model = nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2))
        model.to_empty(device="cpu")
        for module in model:
            module.reset_parameters()
        nn.init.constant_(model[1].weight, math.nan)
        return model(batch).sum()

    found = nanguard.explain(step, torch.randn(3, 2))

    assert (found.cause, found.phase, found.rows) == ("bad-parameter", "input", None)
    assert "1.weight" in found.detail


DATA = torch.randn(40, 3, 2, generator=torch.Generator().manual_seed(0))
DATA[14, 1, 0] = math.nan
WAYS_TO_A_BATCH = {
    "slice": lambda: DATA[12:18],
    "index": lambda: DATA[torch.tensor([30, 1, 14, 7, 9, 0])],
    "numpy": lambda: torch.from_numpy(DATA.double().numpy()[12:18]).float(),
    "list": lambda: torch.tensor(DATA[12:18].tolist()),
    "loader": lambda: list(DataLoader(TensorDataset(DATA), batch_size=6))[2][0],
    "padded": lambda: nn.utils.rnn.pad_sequence(list(DATA[12:18]), batch_first=True),
}


@pytest.mark.parametrize("way", WAYS_TO_A_BATCH)
def test_rows_are_counted_in_the_batch_and_not_in_the_data_set(way):
    model = nn.Sequential(nn.Flatten(0, 1), nn.Linear(2, 2), nn.BatchNorm1d(2))

    found = nanguard.explain(lambda: model(WAYS_TO_A_BATCH[way]()).sum().backward())

    assert (found.cause, found.rows, found.batch_size) == ("bad-input", [2], 6)


def test_rows_of_a_batch_that_the_step_draws_at_random():
    model, scale = nn.Linear(3, 2), torch.ones(5, 1)
    scale[3] = 1e6

    found = nanguard.explain(lambda: model(torch.randn(5, 3)).abs().mul(scale.clone()).exp().sum())

    assert found.rows == [3]


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_rows_of_sequences_with_time_first(layer):
    model, sequences = layer(3, 4), torch.randn(7, 5, 3)
    sequences[4, 2, 0] = math.nan

    found = nanguard.explain(lambda batch: model(batch)[0].sum(), sequences)

    assert (found.cause, found.rows, found.batch_size) == ("bad-input", [2], 5)


def test_plain_tensors_serve_as_weights_where_there_is_no_module():
    def step(weights, batch):
        (batch @ weights).square().sum(1).sqrt().sum().backward()

    batch = torch.randn(5, 3)
    batch[1] = 0
    spoiled = torch.full((3, 4), math.nan, requires_grad=True)

    assert nanguard.explain(step, torch.randn(3, 4, requires_grad=True), batch).rows == [1]
    assert nanguard.explain(step, spoiled, batch).cause == "bad-parameter"


def test_a_bad_label_among_good_inputs():
    model, targets = nn.Linear(3, 1), torch.zeros(5)
    targets[3] = math.nan

    def step(inputs, targets):
        return F.binary_cross_entropy_with_logits(model(inputs).squeeze(1), targets)

    found = nanguard.explain(step, torch.randn(5, 3), targets)

    assert (found.cause, found.rows) == ("bad-input", [3])


def test_uninitialised_memory_that_is_overwritten_takes_no_blame():
    model = nn.Linear(2, 2)

    def step(batch):
        result = torch.empty(4, 2)
        result.numpy()[:] = np.nan
        for row, hidden in enumerate(model(batch)):
            result[row] = hidden.abs()
        return (result - torch.tensor([[0.0], [0], [1e9], [0]])).log().sum()

    assert nanguard.explain(step, torch.randn(4, 2)).op == "log"


def test_gradients_count_as_autograd_delivers_them_before_clipping():
    weight = nn.Parameter(torch.zeros(2))

    def step():
        weight.sqrt().sum().backward()
        nn.utils.clip_grad_value_([weight], 1.0)

    assert nanguard.explain(step).op == "sqrt"
    assert weight.grad.isfinite().all()


def test_a_gradient_that_adds_up_to_inf():
    weight = nn.Parameter(torch.zeros(2))

    def step():
        for _ in range(2):
            (weight * 3e38).sum().backward()

    assert nanguard.explain(step).cause == "overflow"


def test_a_sparse_gradient():
    table = nn.Embedding.from_pretrained(torch.zeros(5, 2), freeze=False, sparse=True)

    found = nanguard.explain(lambda ids: table(ids).sqrt().sum().backward(), torch.tensor([1, 3]))

    assert (found.op, found.phase) == ("sqrt", "backward")


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f, x: grad(f(x.requires_grad_()), x),
        lambda f, x: torch.func.grad(f)(x),
        lambda f, x: torch.func.vmap(torch.func.grad(f))(x),
    ],
    ids=["autograd.grad", "func.grad", "vmap"],
)
def test_gradients_that_are_computed_and_dropped(differentiate):
    def step(x):
        differentiate(lambda values: values.sqrt().sum(), x)

    found = nanguard.explain(step, torch.tensor([[1.0], [0.0], [2.0]]))

    assert (found.op, found.phase, found.rows) == ("sqrt", "backward", [1])


def test_a_gradient_that_dies_behind_a_checkpoint_raises_no_alarm():
    weight = nn.Parameter(torch.tensor([-1.0, 1.0]))

    def step():
        checkpoint(torch.sqrt, weight.relu(), use_reentrant=True).sum().backward()

    assert nanguard.explain(step) is None


def test_running_statistics_lead_back_to_their_batch():
    model, batch = nn.BatchNorm1d(2), torch.randn(4, 2)
    batch[1] = 1e25

    with TorchRecorder([model]) as recorder:
        assert model(batch).isfinite().all()
        recorder.target(Role.BUFFER, model.running_var)

    found = diagnose(recorder.trace)
    assert (found.cause, found.op) == ("overflow", "batch_norm")


@pytest.mark.parametrize("foreach", [False, True])
def test_a_bad_update_is_traced_into_the_optimizer(foreach):
    weight = nn.Parameter(torch.ones(2, dtype=torch.float16))
    optimizer = torch.optim.Adam([weight], foreach=foreach)

    with TorchRecorder() as recorder:
        (weight * 0).sum().backward()
        optimizer.step()
        recorder.target(Role.RESULT, weight)

    found = diagnose(recorder.trace)
    assert (found.phase, found.source) == ("update", "optimizer.step()")
    assert "0 / 0" in found.detail


def test_several_steps_lead_back_to_the_one_that_spoiled_the_weights():
    def train_with(rate, data):
        weight = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([weight], lr=0.1, momentum=0.9)
        for batch in data:
            optimizer.zero_grad()
            (weight * batch).sqrt().sum().backward()
            optimizer.step()
            optimizer.param_groups[0]["lr"] = rate

    by_gradient = nanguard.explain(train_with, 0.1, [1.0, 0.0, 1.0])
    by_rate = nanguard.explain(train_with, math.nan, [1.0, 1.0, 1.0])

    assert (by_gradient.op, by_gradient.phase) == ("sqrt", "backward")
    assert (by_rate.cause, by_rate.source) == ("optimizer", "optimizer.step()")


def test_a_value_is_followed_through_a_python_number():
    batch = torch.tensor([1.0, 0.0, 1.0])

    assert nanguard.explain(lambda x: {"loss": x.log().sum().item()}, batch).op == "log"
    assert nanguard.explain(lambda x: x * float(x.log().mean()), batch).op == "log"
    assert nanguard.explain(lambda x: x.log().numpy(), batch).cause == "unknown"
    assert nanguard.explain(lambda x: x.sum().item(), batch) is None


def test_a_compiled_model_is_traced_eagerly_and_compiles_afterwards():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model = torch.compile(nn.Sequential(nn.Linear(2, 2, bias=False), Sqrt()), backend=backend)
    with TorchRecorder([model]) as recorder:
        model(torch.zeros(3, 2)).sum().backward()

    found = diagnose(recorder.trace)
    assert (found.module, found.source, graphs) == ("1", "return x.sqrt()", [])
    assert "torch.compile" in recorder.trace.inexact
    model(torch.zeros(3, 2))
    assert graphs


def test_fast_inference_with_nested_tensors_is_unchanged():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model, batch = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False, False, False]])

    with torch.no_grad():
        expected = model(batch, src_key_padding_mask=padding)
    assert not expected[padding].any()  # Only the path with nested tensors leaves padding at 0.
    with torch.no_grad(), TorchRecorder():
        assert torch.equal(model(batch, src_key_padding_mask=padding), expected)


def test_what_scripts_do_between_steps_still_works(tmp_path):
    class Tagged(torch.Tensor):
        pass

    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.LazyLinear(1))

    with TorchRecorder([model]):
        model(torch.randn(3, 2).as_subclass(Tagged).data).sum().backward()
        average = copy.deepcopy(model).double().float()
        average[0].weight.data.lerp_(model[0].weight.data, 0.5)
        torch.save(average.state_dict(), tmp_path / "model.pt")
        average.load_state_dict(torch.load(tmp_path / "model.pt"))
        with torch.inference_mode():
            printed = str(average.eval()(torch.ones(3, 2))[1:].numpy())

    assert printed == str(model.eval()(torch.ones(3, 2))[1:].detach().numpy())


def test_it_starts_and_stops_inside_the_users_own_modes():
    recorder, matrix = TorchRecorder(), torch.ones(2, 2)
    engine = torch.autograd._engine_run_backward

    with FlopCounterMode(display=False) as first:
        recorder.start()
    matrix @ matrix
    with FlopCounterMode(display=False) as second:
        with recorder.paused():
            matrix + matrix
        recorder.stop()
        recorder.stop()
        matrix @ matrix

    assert [record.op for record in recorder.trace.records] == ["matmul"]
    assert (first.get_total_flops(), second.get_total_flops()) == (0, 16)
    assert torch._C._len_torch_dispatch_stack() == 0
    assert torch.autograd._engine_run_backward is engine


def test_an_error_of_the_step_passes_through_and_ends_the_trace():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        nanguard.explain(torch.mm, torch.ones(2, 3), torch.ones(2, 3))

    gc.collect()
    assert torch._C._len_torch_dispatch_stack() == 0


@pytest.mark.own_failure
def test_a_broken_recorder_costs_one_warning_and_not_the_step(monkeypatch, caplog):
    monkeypatch.setattr(_recorder_tape, "record_steps", None)
    weight = nn.Parameter(torch.ones(2))

    with TorchRecorder():
        (weight * 3).sum().backward()

    assert weight.grad.tolist() == [3, 3]
    assert ["the tracer failed" in each.message for each in caplog.records] == [True]
    caplog.clear()


def test_a_division_in_place_by_a_number_is_quoted_when_it_overflows():
    batch = torch.full((2,), 5000.0, dtype=torch.float16)

    diagnosis = nanguard.explain(lambda x: x.clone().div_(0.01).sum(), batch)

    assert "5e+03 / 0.01" in str(diagnosis)
