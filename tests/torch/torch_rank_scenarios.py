"""Run on two ranks by torchrun. Each rank writes what it saw in each scenario as JSON."""

import contextlib
import datetime
import json
import logging
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_training import NAN, batch

import nanguard
from nanguard.backends.torch import Guard, Policy, clip_by_global_norm

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))  # A hang must fail.
RANK = dist.get_rank()


class Model(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        # The last layer has one row, so rank 1's shard of it is empty.
        super().__init__(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))


class Run:
    def __init__(self, engine, policy=None, *, guarded=True, clip=False, scaler=None, out=None):
        self.model = self.forward = Model()
        if engine == "fsdp":
            fully_shard(self.model[0])
            fully_shard(self.model)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-3)
        self.guard, self.clip = Guard(policy, out=out), clip
        self.scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        if guarded:
            self.guard.protect(self.optimizer, self.model)
            self.step = self.guard.watch(self.step)
        if engine == "ddp":  # after `protect`, as trainers do
            self.forward = DistributedDataParallel(self.model, gradient_as_bucket_view=True)

    def step(self, x, y, shift=0.0, root=1.0):
        self.optimizer.zero_grad()
        output = self.forward(x)
        loss = F.mse_loss(output, y) + shift + (root * output.square().mean()).sqrt()
        dist.all_reduce(loss.detach().clone())  # as for logging
        self.scaler.scale(loss).backward()
        if self.clip:
            self.norm = clip_by_global_norm(self.model.parameters(), 1e-3)[1].item()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def good(self, count=1):
        for seed in range(count):
            x, y = batch(seed % 3 * 2 + RANK)
            self.step(x, y[:, :1])
        return self

    def bad(self, rank, poison=None, size=1.0, **faults):
        x, y = batch(RANK, poison if rank == RANK else None)
        if rank == RANK:
            self.step(x, size * y[:, :1], **faults)
        else:
            self.step(x, y[:, :1])
        return self

    def report(self):
        whole = [getattr(each, "full_tensor", each.detach)() for each in self.model.parameters()]
        return {
            "weights": torch.cat([each.flatten() for each in whole]).tolist(),
            "buffers": self.model[1].running_mean.tolist(),
            "incidents": [[i.step, i.rank, i.kind, i.action] for i in self.guard.incidents],
            "causes": [each.diagnosis and each.diagnosis.cause for each in self.guard.incidents],
        }


def count_collectives(run):
    with torch.profiler.profile() as profile:
        run.good()
    return sum(event.name.startswith("c10d::") for event in profile.events())


def stop(run):
    try:
        run.bad(1, NAN)
    except nanguard.NonFiniteError as error:
        return error.incident.rank
    return None


def clipping(engine):
    run = Run(engine, clip=True).good()
    whole = [getattr(p.grad, "full_tensor", p.grad.detach)() for p in run.model.parameters()]
    return run.norm, nanguard.scan(whole).norm


def dead_shard(engine):
    run = Run(engine, Policy(snapshot_every=1)).good()
    if RANK == 1:
        state = run.optimizer.state[run.model[0].weight]["exp_avg"]
        (state.to_local() if engine == "fsdp" else state).fill_(NAN)
    try:
        run.good()
    except nanguard.NonFiniteError as error:
        return error.incident.rank, error.incident.diagnosis and error.incident.diagnosis.cause
    return None


def saved_shards(dead):
    """The weights before a stop, and those of a new model that has loaded what the stop saved."""
    out = Path(sys.argv[1], f"saved-{dead}")
    policy = Policy(rollbacks=1, snapshot_every=1000) if dead else Policy("raise")
    run = Run("fsdp", policy, out=out)
    run.model[3].bias.data.add_(1.0)  # so that a new model differs
    expected = (run if dead else run.good(2)).report()["weights"]
    with contextlib.suppress(nanguard.NonFiniteError):
        for _ in range(4):
            run.good(dead)
            if dead and RANK == 1:
                run.model[0].weight.data.to_local().fill_(NAN)
            run.bad(1, NAN)
    (path,) = out.glob(f"weights/*-rank{RANK}.pt")
    fresh = Run("fsdp", guarded=False)
    fresh.model.load_state_dict(torch.load(path, weights_only=True))
    return expected, fresh.report()["weights"]


def accumulation(engine, **fault):
    """The fault is in the middle one of rank 1's three parts."""
    run = Run(engine).good()

    @run.guard.watch
    def part(x, shift=0.0, factor=1.0):
        (run.forward(x * factor).mean() + shift).backward()

    run.optimizer.zero_grad()
    for index in range(3):
        part(batch(index)[0], **(fault if (index, RANK) == (1, 1) else {}))
    run.optimizer.step()
    return run.good().report()


def uneven_inputs():
    run = Run("ddp")
    with run.forward.join():
        for seed in range(2 + 2 * RANK):
            run.optimizer.zero_grad()
            run.forward(batch(seed, NAN if (seed, RANK) == (1, 1) else None)[0]).mean().backward()
            run.optimizer.step()
    return [each.step for each in run.guard.incidents], nanguard.scan(run.model).finite


def lone_optimizer():
    """Nothing ties this model to the other rank, which never updates."""
    guard, model = Guard(), Model()
    optimizer = guard.protect(torch.optim.SGD(model.parameters()), model)
    if RANK == 1:
        model(batch(0, NAN)[0]).mean().backward()
        optimizer.step()
    return [each.rank for each in guard.incidents]


def scenarios(engine):
    faulty = Run(engine).good().bad(1, NAN).bad(0, NAN).good().bad(1, shift=NAN).bad(1, root=0.0)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    return {
        "plain": Run(engine, guarded=False).good().good().good(2).report(),
        "faulty": faulty.bad(1, size=1e19).good(2).report(),
        "collectives": [count_collectives(Run(engine, guarded=g).good(3)) for g in (False, True)],
        "stop": stop(Run(engine, Policy("raise")).good()),
        "start": Run(engine).report(),
        "rollback": Run(engine, Policy(patience=1, rollbacks=1)).good(2).bad(1, NAN).report(),
        "sanitize": Run(engine, Policy("sanitize")).good().bad(1, root=0.0).good().report(),
        "spike": Run(engine, Policy(spike="skip")).good(66).bad(1, size=1e3).report(),
        "scaler": Run(engine, scaler=scaler).bad(1, size=1e3).bad(1, NAN).report(),
        "bad part": accumulation(engine, factor=NAN),
        "bad part's loss": accumulation(engine, shift=NAN),
        "clip": clipping(engine),
        "dead": dead_shard(engine),
    }


logging.disable(logging.CRITICAL)
results = {engine: scenarios(engine) for engine in ("ddp", "fsdp")}
results |= {"uneven": uneven_inputs(), "lone": lone_optimizer()}
results["saved"] = [saved_shards(dead) for dead in (False, True)]
Path(sys.argv[1], f"rank{RANK}.json").write_text(json.dumps(results))
dist.barrier()
dist.destroy_process_group()
