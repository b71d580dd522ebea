"""Traces the real steps, for `--trace`: each from the end of one update to the next."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._protect.parameters import Parameters
from nanguard.backends.torch._thread import inside_backward, thread
from nanguard.diagnosis.trace import Trace
from nanguard.guard.step import replaying
from nanguard.guard.step import thread as shared
from nanguard.reporting.failures import WarnOnError

if TYPE_CHECKING:
    from nanguard.backends.torch._explain.recorder import TorchRecorder

_IDLE_CALLS = 2000  # more than a frozen teacher makes within one step


def new_recorder(
    models: Iterable[torch.nn.Module],
    warn_on_error: WarnOnError,
    around: Callable[..., Any] | None = None,
) -> TorchRecorder | None:
    with warn_on_error("the tracer"):
        from nanguard.backends.torch._explain.recorder import TorchRecorder

        return TorchRecorder(models, warn_on_error, around)
    return None


def on_engine_call(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Shows a backward pass to this thread's recorders. Other threads' passes are left alone."""
    from nanguard.backends.torch._explain.recorder import TorchRecorder

    for each in shared.recorders:
        if isinstance(each, TorchRecorder):
            run = functools.partial(each.differentiate, run)
    return run(*args, **kwargs)


class Client(Protocol):
    """Stands for an optimizer whose steps are traced."""

    parameters: Parameters
    warn_on_error: WarnOnError


class Tracer:
    """A thread has one recorder, however many guards and optimizers want their steps traced."""

    def __init__(self) -> None:
        self._clients: weakref.WeakSet[Client] = weakref.WeakSet()
        self._stepped: set[int] = set()
        self._spent = False  # an update has been judged since the targets were marked
        self._idle = 0  # modules called in a row for evaluation

    def trace_for(self, client: Client) -> Trace | None:
        return thread.recorder.result() if thread.recorder and client in self._clients else None

    def before_backward(self) -> None:
        """One optimizer's bad loss must not be taken for the next one's."""
        if not self._clients:
            self.stop()
        elif self._spent and thread.recorder is not None:
            thread.recorder.trace.targets.clear()
            self._spent = False

    def before_forward(self, module: torch.nn.Module) -> None:
        """Suspends tracing during evaluation, which may last for hours and end in no update."""
        if thread.recorder is None and not thread.tracer_waits:
            return  # The hook is for another thread.
        self._idle = (
            0 if getattr(module, "training", False) or torch.is_grad_enabled() else self._idle + 1
        )
        if not self._clients:
            self.stop()
        elif self._idle == _IDLE_CALLS:
            self.stop(until_training=True)
        elif thread.tracer_waits and not self._idle:
            self._restart()

    def enrol(self, client: Client) -> None:
        """Traces the client's coming step."""
        self._clients.add(client)
        if thread.recorder is None or not (self._stepped or thread.recorder.trace.targets):
            self._restart()

    def after_update(self, client: Client, wanted: bool) -> None:
        """Starts afresh once each optimizer has had its turn: they may share a forward pass."""
        if wanted:
            self._clients.add(client)
        else:
            self._clients.discard(client)
        again, self._spent = id(client) in self._stepped, True
        self._stepped.add(id(client))
        waiting = any(id(each) not in self._stepped for each in self._clients)
        if thread.recorder is None or again or not waiting:
            self._restart()

    def dismiss(self, client: Client) -> None:
        self._clients.discard(client)
        self.stop_unless_needed()

    def stop_unless_needed(self) -> None:
        if not self._clients:
            self.stop()

    def reset(self) -> None:
        self._clients.clear()
        self.stop()

    def stop(self, *, until_training: bool = False) -> None:
        thread.tracer_waits = until_training
        if not until_training:
            _internals.set_forward_hook("tracer", None)
        recorder, thread.recorder = thread.recorder, None
        self._stepped.clear()
        self._spent = False
        if recorder is not None:
            recorder.stop()

    def _restart(self) -> None:
        self.stop()
        clients = list(self._clients)
        if clients:
            models = {id(model): model for client in clients for model in client.parameters.models}
            thread.recorder = new_recorder(models.values(), clients[0].warn_on_error)
        if thread.recorder is not None:
            thread.recorder.start()
            _internals.allow_forward_hook()
            _internals.set_forward_hook("tracer", _before_forward)


def tracer() -> Tracer:
    """This thread's, which is made when it is first needed."""
    if thread.tracer is None:
        thread.tracer = Tracer()
    return cast(Tracer, thread.tracer)


def stop_tracing() -> None:
    tracer().stop()


def _before_forward(module: torch.nn.Module, args: Any) -> None:
    if not (_internals.versions.is_compiling() or replaying() or inside_backward()):
        tracer().before_forward(module)
