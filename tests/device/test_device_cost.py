"""What the guard adds to a step on a GPU: operators, host syncs, reads and memory."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from nanguard.backends.torch import Guard, clip_by_global_norm

TENSORS = 300


class Many(nn.Module):
    def __init__(self, masks=0, rebuilt=False):
        super().__init__()
        self.weights = nn.ParameterList(torch.ones(8) for _ in range(TENSORS))
        self.rebuilt = rebuilt
        for index in range(masks):
            self.register_buffer(f"mask{index}", torch.full((8, 8), -math.inf).triu(1))

    def forward(self, x):
        for mask in self.buffers() if self.rebuilt else ():
            mask.fill_(-math.inf).triu_(1)
        return (torch.stack(list(self.weights)) * x).square().mean()


@pytest.fixture
def two_ranks(stand_in):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield
    dist.destroy_process_group()


def ddp(model):
    def unreduced(_, bucket):
        (done := torch.futures.Future()).set_result(bucket.buffer())
        return done

    wrapper = nn.parallel.DistributedDataParallel(model, init_sync=False)
    wrapper.register_comm_hook(None, unreduced)
    wrapper.logger = mock.Mock()  # Its timer needs CUDA's events.
    return wrapper


def fsdp(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.init_device_mesh("cuda", (2,)))


def make_step(
    guarded,
    wrap=None,
    dtype=torch.float32,
    optimizer=torch.optim.AdamW,
    parts=1,
    clip=False,
    **kind,
):
    """Returns a step that has run a few times."""
    model = Many(**kind).to("cuda", dtype)
    forward = wrap(model) if wrap else model
    optimizer = optimizer(model.parameters(), eps=1e-4, foreach=True)
    x, guard = torch.ones(8, device="cuda", dtype=dtype), Guard()
    if guarded:
        guard.protect(optimizer, model)

    def step():
        optimizer.zero_grad()
        for _ in range(parts):
            forward(x).backward()
        if clip and guarded:
            clip_by_global_norm(model.parameters(), 1.0)
        optimizer.step()

    for _ in range(3):
        step()
    assert not guard.incidents
    return step


def added(stand_in, **kind):
    """The operators and the number of syncs."""
    counts = []
    for guarded in (False, True):
        step = make_step(guarded, **kind)
        stand_in.take_launches()
        stand_in.syncs.value = 0
        step()
        counts.append((stand_in.take_launches(), stand_in.syncs.value))
    (plain, plain_syncs), (launches, syncs) = counts
    return launches - plain, syncs - plain_syncs


ALONE = {
    "plain": {},
    "float16": {"dtype": torch.half},
    "masks": {"masks": 30},
    "rebuilt masks": {"masks": 30, "rebuilt": True},
    "clipped": {"clip": True},
}


@pytest.mark.parametrize("kind", ALONE)
def test_a_healthy_step_takes_few_operators(stand_in, kind):
    launches, _ = added(stand_in, **ALONE[kind])
    assert launches.total() <= 40


@pytest.mark.parametrize("kind", ALONE)
def test_a_healthy_step_waits_once(meter, kind):
    step = make_step(True, **ALONE[kind])
    with meter() as used:
        step()
    assert used.syncs == 1


def test_an_update_that_must_be_verified_takes_few_operators_too(stand_in):
    launches, syncs = added(stand_in, dtype=torch.half, optimizer=torch.optim.RAdam)
    assert (launches.total() <= 40, syncs) == (True, 2)


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("wrap", [ddp, fsdp])
def test_so_does_one_on_several_ranks(stand_in, two_ranks, wrap, clip):
    launches, syncs = added(stand_in, wrap=wrap, clip=clip)
    assert launches.total() <= 40
    assert syncs == 1


@pytest.mark.parametrize("fault", ["loss", "buffer"])
def test_ranks_that_confer_on_the_device_still_see_a_fault(two_ranks, fault):
    guard, model = Guard(), Many(masks=1).cuda()
    optimizer = guard.protect(torch.optim.SGD(model.parameters(), 0.01), model)
    forward = ddp(model)
    forward.broadcast_buffers = False
    for step in range(4):
        loss = forward(torch.ones(8, device="cuda"))
        if step == 2:
            (model.mask0 if fault == "buffer" else loss).add_(math.nan)
        loss.backward()
        optimizer.step()
    assert [(each.step, each.action) for each in guard.incidents] == [(2, "skip")]


@pytest.mark.parametrize(
    ("kind", "reads"),
    [({}, 2), ({"parts": 8}, 2), ({"clip": True}, 3), ({"parts": 4, "clip": True}, 3)],
)
def test_the_gradients_are_read_twice_and_once_more_to_clip(stand_in, kind, reads):
    launches, _ = added(stand_in, **kind)
    assert sum(count for name, count in launches.items() if "foreach" in name) == reads


@pytest.mark.parametrize("kind", ["float16", "constant buffers", "bad step"])
def test_the_peak_memory_grows_by_less_than_a_tenth(meter, kind):
    def train(guarded):
        dtype = torch.half if kind == "float16" else torch.float
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(16))).to("cuda", dtype)
        for layer in model if kind == "constant buffers" else ():
            layer.register_buffer("packed", torch.zeros(2**20, dtype=torch.int32, device="cuda"))
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-4, fused=True)

        def step(x):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()

        guard = Guard()
        if guarded:
            guard.protect(optimizer, model)
            step = guard.watch(step)
        for value in (1, 1, math.nan if kind == "bad step" else 1):
            step(torch.full((2, 512), value, device="cuda", dtype=dtype))
        assert len(guard.incidents) == (guarded and kind == "bad step")

    peaks = []
    for guarded in (False, False, True):  # The first has cuBLAS take its workspace.
        with meter() as used:
            train(guarded)
        peaks.append(used.peak)
    assert peaks[2] <= 1.1 * peaks[1]
