"""DeepSpeed on two ranks of the CPU: bare, and under accelerate, transformers and Lightning."""

import functools
import os
import sys

import torch
from rank_jobs import RANK, Net, batch, batches, causes, fit_with_lightning, listed, numbers

import nanguard
from nanguard.backends.torch import Guard, Policy
from nanguard.backends.torch._ranks.deepspeed import PATCHES

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import deepspeed.comm.torch

sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # a fast path that needs compiling
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It asks for a fast one.

OFFLOAD = {"zero_force_ds_cpu_optimizer": False}
SETUPS = {
    "stage 0": (0, {}),
    "stage 1": (1, {}),
    "stage 2": (2, {}),
    "stage 3": (3, {}),
    "stage 0, bfloat16": (0, {"bf16": {"enabled": True}}),
    "stage 1, float32 sums": (
        1,
        {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
    ),
    "stage 2, float16": (2, {"fp16": {"enabled": True, "loss_scale": 4}}),
    "stage 3, bfloat16": (3, {"bf16": {"enabled": True}}),
    "stage 2, offloaded": (2, OFFLOAD),
    "stage 3, offloaded": (3, OFFLOAD),
    "stage 2, accumulating": (2, {"gradient_accumulation_steps": 2}),
}


def config(stage, options):
    zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
    zero |= {"offload_optimizer": {"device": "cpu"}} if options is OFFLOAD else {}
    base = {"train_micro_batch_size_per_gpu": 4, "gradient_clipping": 1.0}
    return {**base, "zero_optimization": zero, **options}


def make(stage, options):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config(stage, options))[0]


def state_of(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return numbers(model.state_dict().values())


def train(engine, faulty):
    for each in batches(faulty):
        for part in [each, {"x": batch(7)}][: engine.gradient_accumulation_steps()]:
            engine.backward(engine(**part)["loss"])
            engine.step()
    return state_of(engine.module)


def bare(stage, options):
    engine, guard = make(stage, options), Guard()
    guard.protect(engine.optimizer, engine)
    guarded, plain = train(engine, True), train(make(stage, options), False)
    return {
        "same": guarded == plain,
        "incidents": listed(guard.incidents),
        "causes": causes(guard.incidents),
    }


def dynamic_scale():
    """The scale falls after an overflow, which is no incident, and not after a bad batch."""
    options = {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}}
    engine, guard = make(2, options), Guard()
    guard.protect(engine, engine)
    scales = []
    for step in range(12):
        engine.backward(engine(batch(0, (step, RANK) == (11, 1)))["loss"])
        engine.step()
        scales.append(engine.optimizer.loss_scale)
    return listed(guard.incidents), scales


def stop():
    engine = make(3, {})
    Guard(Policy("raise")).protect(engine.optimizer, engine)
    try:
        train(engine, True)
    except nanguard.NonFiniteError as error:
        return error.incident.step


def installed(run):
    incidents = []
    nanguard.install(on_incident=incidents.append)
    try:
        model = run()
    finally:
        nanguard.uninstall()
    finite = bool(torch.tensor(state_of(model)).isfinite().all())
    return {"finite": finite, "incidents": listed(incidents), "causes": causes(incidents)}


def with_accelerate():
    from accelerate import Accelerator, DeepSpeedPlugin
    from accelerate.state import AcceleratorState

    plugin = DeepSpeedPlugin(hf_ds_config=config(1, {"gradient_accumulation_steps": 1}))
    accelerator, model = Accelerator(deepspeed_plugin=plugin), Net()
    engine, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    assert isinstance(engine, deepspeed.DeepSpeedEngine)
    for each in batches(True):
        accelerator.backward(engine(**each)["loss"])
        optimizer.step()
    AcceleratorState._reset_state(reset_partial_state=True)
    return model


def with_transformers(folder):
    from transformers import Trainer, TrainingArguments

    data = [{"x": row} for seed in range(6) for row in batch(seed, seed == 2 and RANK == 1)]
    data = [each for each in data for _ in range(2)]  # Each rank takes every other row.
    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=4,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        deepspeed=config(2, {"train_batch_size": "auto"}),
        optim="adamw_torch",
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    model = Net()
    Trainer(model, arguments, train_dataset=data).train()
    return model


def with_lightning():
    import lightning.pytorch as pl

    class OnTheCpu(pl.strategies.DeepSpeedStrategy):
        """Lightning's own refuses anything but CUDA."""

        setup_environment = pl.strategies.DDPStrategy.setup_environment
        setup_distributed = pl.strategies.DDPStrategy.setup_distributed

        def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
            return deepspeed.initialize(model=model, optimizer=optimizer, config=self.config)[:2]

    settings = config(3, {})
    del settings["gradient_clipping"]
    return fit_with_lightning(
        OnTheCpu(config=settings, accelerator=pl.accelerators.CPUAccelerator())
    )


def scenarios(folder):
    for name, setup in SETUPS.items():
        yield name, functools.partial(bare, *setup)
    yield "dynamic scale", dynamic_scale
    yield "stop", stop
    yield "probes", lambda: [each.fires() for each in PATCHES]
    yield "lightning", lambda: installed(with_lightning)
    yield "accelerate", lambda: installed(with_accelerate)
    yield "transformers", lambda: installed(lambda: with_transformers(folder))
