"""FSDP1, unknown engines, and ranks that do not always update together."""

import functools

import torch
import torch.distributed as dist
from rank_jobs import RANK, Net, batch, batches, causes, fit_with_lightning, listed, numbers
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import nanguard
from nanguard.backends.torch import Guard, Policy, clip_by_global_norm

FSDP1 = {
    "fsdp1": {},
    "fsdp1, nested": {"auto_wrap_policy": ModuleWrapPolicy([torch.nn.Linear])},
    "fsdp1, original parameters": {"use_orig_params": True},
    "fsdp1, gradients only": {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP},
}


def update(model, optimizer, arguments, between=tuple):
    optimizer.zero_grad()
    model(**arguments)["loss"].backward()
    between()
    optimizer.step()


def fsdp1(options):
    guard, states = Guard(), []
    for faulty in (True, False):
        model = FullyShardedDataParallel(Net(), device_id=torch.device("cpu"), **options)
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        step = functools.partial(update, model, optimizer)
        if faulty:
            guard.protect(optimizer, model)
            step = guard.watch(step)
        for each in batches(faulty):
            step(each)
        states.append(numbers([*model.parameters(), *model.buffers()]))
    return {
        "same": states[0] == states[1],
        "incidents": listed(guard.incidents),
        "causes": causes(guard.incidents),
    }


def fsdp1_under_lightning():
    import lightning.pytorch as pl

    class OnTheCpu(pl.strategies.FSDPStrategy):
        """Lightning's own takes the device for a GPU."""

        def _setup_model(self, model):
            return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)

        def barrier(self, name=None):
            dist.barrier()

    incidents = []
    nanguard.install(on_incident=incidents.append)
    try:
        module = fit_with_lightning(OnTheCpu(accelerator=pl.accelerators.CPUAccelerator()))
    finally:
        nanguard.uninstall()
    return listed(incidents), nanguard.scan(module).finite


def fsdp1_clip():
    model = FullyShardedDataParallel(Net(), device_id=torch.device("cpu"), use_orig_params=True)
    model(batch(0))["loss"].backward()
    return float(model.clip_grad_norm_(1e9)), float(clip_by_global_norm(model, 1.0)[1])


def local_steps():
    """Rank 0 trains alone before the model is wrapped, and between two spells of DDP."""
    guard, model = Guard(Policy(spike="skip", snapshot_every=3, rollbacks=1)), Net()
    optimizer = guard.protect(torch.optim.SGD(model.parameters(), 1e-4), model)
    for _ in range(2 if RANK == 0 else 0):
        update(model, optimizer, {"x": batch(0)})
    wrapped = DistributedDataParallel(model)
    update(wrapped, optimizer, {"x": batch(0)})
    for _ in range(70 if RANK == 0 else 1):  # Rank 0 alone would know a spike after that.
        with wrapped.no_sync():
            update(model, optimizer, {"x": batch(0)})
    for each in [{"x": batch(0)}, {"x": batch(0), "shift": 1e6}, *batches(True)]:
        update(wrapped, optimizer, each)
    return [each.kind for each in guard.incidents]


def bucket_views():
    guard, model = Guard(), DistributedDataParallel(Net(), gradient_as_bucket_view=True)
    optimizer = guard.protect(torch.optim.SGD(model.parameters(), 0.01), model)
    for each in batches(True):
        optimizer.zero_grad()
        with model.no_sync():
            model(**each)["loss"].backward()
        model(batch(7))["loss"].backward()
        optimizer.step()
    return listed(guard.incidents)


def averaged_twice():
    """The first of two passes hands rank 1's NaN to rank 0, before that has made its second."""
    guard, model = Guard(), DistributedDataParallel(Net())
    optimizer = guard.protect(torch.optim.SGD(model.parameters(), 0.01), model)
    for each in batches(True):
        optimizer.zero_grad()
        for arguments in (each, {"x": batch(7)}):
            model(**arguments)["loss"].backward()
        optimizer.step()
    return causes(guard.incidents)


def spoiled_once(culprits):
    """A fault that no replay shows, on some ranks or, from the all-reduce, on none."""
    guard, model = Guard(), DistributedDataParallel(Net())
    optimizer = guard.protect(torch.optim.SGD(model.parameters(), 0.01), model)
    factors = [torch.nan] if RANK in culprits else []
    model.module.last.bias.register_hook(lambda it: it * (factors.pop() if factors else 1))
    if not culprits:

        def spoil(state, bucket):
            work = dist.all_reduce(bucket.buffer().fill_(torch.nan), async_op=True)
            return work.get_future().then(lambda done: done.value()[0])

        model.register_comm_hook(None, spoil)
    update(model, optimizer, {"x": batch(0)})
    return causes(guard.incidents)[0]


def power_sgd():
    guard, model = Guard(), DistributedDataParallel(Net())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = guard.protect(torch.optim.SGD(model.parameters(), 0.01), model)
    step = guard.watch(functools.partial(update, model, optimizer))
    for each in [*batches(False), *batches(True)]:
        step(each)
    return listed(guard.incidents)


def averaged_by_hand():
    guard, model = Guard(), Net()
    optimizer = guard.protect(torch.optim.SGD(model.parameters(), 0.01), model)
    for each in batches(True):
        update(
            model, optimizer, each, lambda: [dist.all_reduce(p.grad) for p in model.parameters()]
        )
    return listed(guard.incidents), numbers(model.parameters())


def unknown_engine(inside_step):
    """Each rank updates one layer, and sends it to the other."""
    guard, model = Guard(), Net()
    layers = model.first, model.last

    def share():
        for owner, layer in enumerate(layers):
            dist.broadcast(layer.weight.data, owner)

    class Sharing(torch.optim.SGD):
        def step(self):
            super().step()
            share()

    kind = Sharing if inside_step else torch.optim.SGD
    optimizer = guard.protect(kind(layers[RANK].parameters(), 0.01), model)
    for each in batches(True):
        update(model, optimizer, each, tuple if inside_step else share)
    return listed(guard.incidents)


def on_the_side():
    """A parameter outside DDP, in a job that uses it, is still protected."""
    guard, model = Guard(), DistributedDataParallel(Net())
    factor = torch.nn.Parameter(torch.ones(()))
    optimizer = guard.protect(torch.optim.SGD([factor], 0.01))
    for step in range(3):
        optimizer.zero_grad()
        (model(batch(0, step == 1))["loss"] * factor).backward()
        optimizer.step()
    return listed(guard.incidents), nanguard.scan(factor).finite


def scenarios(folder):
    yield "by hand", averaged_by_hand
    yield "unknown", lambda: [unknown_engine(False), unknown_engine(True)]
    for name, options in FSDP1.items():
        yield name, functools.partial(fsdp1, options)
    yield "fsdp1 clip", fsdp1_clip
    yield "local steps", local_steps
    yield "bucket views", bucket_views
    yield "averaged twice", averaged_twice
    yield "spoiled once", lambda: [spoiled_once(each) for each in ([1], [0, 1], [])]
    yield "power sgd", power_sgd
    yield "on the side", on_the_side
    yield "fsdp1 under lightning", fsdp1_under_lightning
