"""Runs one `training_step` so that the guard can run it again."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from nanguard.backends.torch import Guard, _trainers
from nanguard.guard.step import replaying
from nanguard.integrations._rerun import Rerun, ignore, on_this_rank
from nanguard.patching.patches import shadowed


def run(
    guard: Guard,
    module: Any,
    step: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    trainer = module.trainer

    def forward_and_backward(*args: Any, **kwargs: Any) -> None:
        with _unnoticed(trainer, module), on_this_rank(trainer.strategy.model):
            output = step(*args, **kwargs)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if loss is not None:
                share = loss / trainer.accumulate_grad_batches
                trainer.strategy.backward(share, trainer.optimizers[0])

    def with_its_updates(*args: Any, **kwargs: Any) -> Any:
        with _unnoticed(trainer, module) if replaying() else contextlib.nullcontext():
            return step(*args, **kwargs)

    if module.automatic_optimization:
        _trainers.offer(guard, Rerun(forward_and_backward, module.training_step), args, kwargs)
        return step(*args, **kwargs)
    return guard.watch(Rerun(with_its_updates, module.training_step))(*args, **kwargs)


@contextlib.contextmanager
def _unnoticed(trainer: Any, module: Any) -> Iterator[None]:
    """Callbacks, loggers and the count of steps do not learn of a replay."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(shadowed(trainer, "callbacks", []))
        for name in ("log", "log_dict"):
            stack.enter_context(shadowed(module, name, ignore))
        for optimizer in trainer.strategy._lightning_optimizers:
            for name in ("_on_before_step", "_on_after_step"):
                stack.enter_context(shadowed(optimizer, name, ignore))
        yield
