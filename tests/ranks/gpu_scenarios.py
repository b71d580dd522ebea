"""DDP on two ranks that share one GPU, where the ranks confer on the device."""

import functools

import torch
from rank_jobs import Net, batches, causes, listed, numbers
from torch.nn.parallel import DistributedDataParallel

from nanguard.backends.torch import Guard, clip_by_global_norm


def ddp(clip=False, fused=False, parts=1, **options):
    guard, states = Guard(), []
    for faulty in (True, False):
        model = DistributedDataParallel(Net().cuda(), **options)
        optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=fused)
        if faulty:
            guard.protect(optimizer, model)
        for each in batches(faulty):
            optimizer.zero_grad()
            for _ in range(parts):
                model(**{**each, "x": each["x"].cuda()})["loss"].backward()
            if clip:
                clip_by_global_norm(model, 1.0)
            optimizer.step()
        states.append(numbers(model.parameters()))
    return {
        "same": states[0] == states[1],
        "incidents": listed(guard.incidents),
        "causes": causes(guard.incidents),
    }


def scenarios(folder):
    yield "plain", ddp
    yield "clipped", functools.partial(ddp, clip=True, fused=True)
    yield "bucket views", functools.partial(ddp, parts=2, gradient_as_bucket_view=True)
