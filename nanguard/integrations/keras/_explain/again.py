"""Calls one of Keras's step functions so that the batch can be traced later, on each backend."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from nanguard.diagnosis.trace import Trace
from nanguard.guard.interfaces import Replayable
from nanguard.guard.replay.sandbox import replay_sandbox
from nanguard.guard.supervisor import Supervisor
from nanguard.integrations.keras._versions import keras_of, metrics_variables, ops_for
from nanguard.reporting.reporter import Batch

# Given the name of a value in the logs.
SourceMaker = Callable[[str], "Replayable | None"]


def call_step(
    supervisor: Supervisor, model: Any, function: Any, args: tuple[Any, ...]
) -> tuple[Any, Any, SourceMaker]:
    """Returns what `function` does, the logs in that, and the way to a replay of its batch."""
    backend = supervisor.framework
    batches: list[Any] = []
    if backend == "tensorflow":
        adapter = importlib.import_module("nanguard.backends.tensorflow._trainers")
        logs, source = adapter.call_step(supervisor, function, args, model.run_eagerly)
        return logs, logs, lambda name: source(name, metrics_variables(model))
    if backend == "jax":
        result = function(args[0], _noted(args[1], batches))
    else:
        result, batches = function(*args), list(args[0])

    def make(name: str) -> Replayable | None:
        alone = len(batches) == model.steps_per_execution == 1
        return _TestStep(backend, model, batches[0], name) if alone else None

    return result, result[0] if backend == "jax" else result, make


def unlogged(supervisor: Supervisor) -> contextlib.AbstractContextManager[None]:
    """PyTorch's flight recorder would give a second notice of what Keras reads from its logs."""
    if supervisor.framework != "torch":
        return contextlib.nullcontext()
    return importlib.import_module("nanguard.backends.torch._trainers").paused()


def _noted(batches: Iterator[Any], noted: list[Any]) -> Iterator[Any]:
    for batch in batches:
        noted.append(batch)
        yield batch


class _TestStep(Replayable):
    """The model's `test_step` on one batch, from empty metrics. It writes no variable."""

    def __init__(self, backend: str, model: Any, data: Any, name: str) -> None:
        self._backend, self._model, self._data, self._name = backend, model, data, name

    def batch(self) -> Batch:
        return (self._data,), {}

    def can_replay(self) -> bool:
        return True

    def replay(self) -> Trace | None:
        tracer = importlib.import_module(f"nanguard.backends.{self._backend}._explain.call")
        model, trace = self._model, None
        empty = [ops_for(model).zeros(each.shape, each.dtype) for each in model.metrics_variables]
        with replay_sandbox(), contextlib.ExitStack() as stack:
            if self._backend == "jax":
                groups = model.trainable_variables, model.non_trainable_variables
                params, state = ([each.value for each in group] for group in groups)
                step = functools.partial(self._on_jax, state, empty)
                trace = tracer.trace_call(step, (params, self._data), {})
            else:
                torch = importlib.import_module("torch")
                mapping = list(zip(model.metrics_variables, empty, strict=True))
                stack.enter_context(keras_of(model).StatelessScope(mapping))
                stack.enter_context(torch.random.fork_rng(devices=[]))
                stack.enter_context(torch.no_grad())
                trace = tracer.trace_call(self._on_torch, (self._data,), {"model": model})
        if trace is not None:
            trace.inexact = "which ran the batch alone, in the mode of an evaluation"
        return trace

    def _on_jax(self, state: Any, metrics: Any, params: Any, data: Any) -> Any:
        return self._model.test_step((params, state, metrics), data)[0].get(self._name)

    def _on_torch(self, data: Any, model: Any) -> Any:
        return model.test_step(data).get(self._name)
