"""Makes the calls of a plan again, traced or not."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._explain.flight import kinds, state
from nanguard.backends.torch._explain.ops.call import tensors_in
from nanguard.backends.torch._explain.ops.stack import replayed_call
from nanguard.backends.torch._explain.recorder import TorchRecorder
from nanguard.backends.torch._explain.replay import backward
from nanguard.backends.torch._explain.replay.plan import Plan, Reference, Setting, function_of
from nanguard.backends.torch._explain.replay.recurrent import WholeLayers
from nanguard.backends.torch._explain.replay.sandbox import ReplaySandbox
from nanguard.backends.torch._explain.replay.screen import Screen
from nanguard.backends.torch._explain.replay.strays import Strays
from nanguard.backends.torch._internals.flight import is_ddp_sink
from nanguard.backends.torch._protect.parameters import holds_floats, local, unwrapped
from nanguard.backends.torch._thread import thread
from nanguard.core.frameworks import packages_of
from nanguard.core.measurements import Role
from nanguard.core.scan import measure
from nanguard.diagnosis.limits import Abandoned
from nanguard.guard.replay.effects import StepEffects
from nanguard.guard.replay.log import Entry, Outside, Result, resolve
from nanguard.guard.replay.sandbox import ReplayEnd, replay_sandbox
from nanguard.reporting.failures import WarnOnError


class Player:
    """One replay. Subclasses see each call through `meet`, `after` and `failed`."""

    def __init__(self, plan: Plan, setting: Setting) -> None:
        self.plan, self.setting = plan, setting
        self.recorder: TorchRecorder | None = None
        self.doubt = plan.doubt
        self.unseen: set[Outside] = set()  # made by code that neither the log nor the replay saw
        self._screen = Screen(setting.together)
        self._sandbox = ReplaySandbox(self._screen, setting.together)
        self._results: dict[Entry, list[torch.Tensor]] = {}
        self._outside: dict[Outside, torch.Tensor] = {}
        self._trained = set(map(id, setting.trained))
        self._updates_to_pass = 0

    def play(self, warn_on_error: WarnOnError | None = None) -> None:
        """Traces it, if `warn_on_error` is given. An error in the replay raises `Abandoned`."""
        plan, setting = self.plan, self.setting
        if not plan.whole:
            raise Abandoned("the flight recorder no longer holds all of the step")
        called = [function_of(each) for each in plan.entries if each.kind == kinds.COMPILED]
        wholes = (each for each in plan.entries if each.kind == kinds.WHOLE)
        called += [it for each in wholes for it in each.args if callable(it)]
        modules = [*plan.modules(), *(it for it in called if isinstance(it, torch.nn.Module))]
        with contextlib.ExitStack() as stack:
            stack.enter_context(state.neutral(setting.flight.sources))
            stack.enter_context(self._sandbox.preserved([*setting.models, *modules], called))
            custom = [function_of(each) for each in plan.entries if each.kind == kinds.FUNCTION]
            stack.enter_context(StepEffects(len, custom).preserved())
            self._sandbox.hold(setting.trained)
            self._rewind()
            stack.enter_context(replay_sandbox())
            stack.callback(setattr, thread, "player", thread.player)
            thread.player = self
            stack.enter_context(self._screened(warn_on_error))
            self._play_all()
        if self._screen.skipped_collective:
            self.doubt = "which ran without the other ranks"
        elif self._sandbox.saw_update:
            self.doubt = "which came after the step's other updates"

    def meet(self, outside: Outside, tensor: torch.Tensor) -> None:
        """`tensor` takes the place of a tensor from outside the log."""

    def after(self, entry: Entry, args: Any, kwargs: Any, result: Any) -> None:
        """A call has returned. Raising `ReplayEnd` ends the replay."""

    def failed(self, entry: Entry, args: Any, kwargs: Any, error: Exception) -> bool:
        """True if the error was expected. The replay ends either way."""
        return False

    def reach_update(self) -> None:
        """A logged function holds an update. The replay ends at the one that it is to explain."""
        self._updates_to_pass -= 1
        if self._updates_to_pass < 0:
            raise ReplayEnd
        self.doubt = "which came after the step's other updates"

    def backward(self, roots: Any, seeds: Any = None, **options: Any) -> None:
        tensors = tensors_in(roots)
        leaves, reentrant = backward.read_graph(tensors)
        if not self.setting.together:
            self._sandbox.hold(leaves)
        if reentrant or self.setting.together:
            with _real_backward():
                torch.autograd.backward(roots, seeds, **options)
        else:
            keep = self._uses_gradients
            backward.differentiate(roots, seeds, options, leaves, self._on_gradient, keep)

    @functools.cached_property
    def _uses_gradients(self) -> bool:
        return any(each.kind & (kinds.GRADIENT | kinds.COMPILED) for each in self.plan.entries)

    def _screened(
        self, warn_on_error: WarnOnError | None
    ) -> contextlib.AbstractContextManager[Any]:
        if warn_on_error is None:
            return self._screen.applied()
        self.recorder = TorchRecorder(self.setting.models, warn_on_error, self._screen.handle)
        return self.recorder

    def _rewind(self) -> None:
        writes = (each for each in reversed(self.plan.entries) if each.kind & kinds.WRITES)
        for tensor, values in (*self.setting.earlier, *(it.note for it in writes if it.note)):
            if (target := local(tensor)).shape == values.shape:
                self._screen.save(target)
                target.copy_(values)

    def _play_all(self) -> None:
        plan, last_uses = self.plan, _last_uses(self.plan)
        with contextlib.suppress(ReplayEnd):
            for entry in plan.entries:
                self._play(entry)
                for done in last_uses.get(entry, ()):
                    self._results.pop(done, None)
        self._results.clear()
        gradients = [each.grad for each in self.setting.trained if each.grad is not None]
        if self.recorder is None:
            return
        if all(value.marks is None for _, value in self.recorder.trace.targets):
            self.recorder.target(Role.GRADIENT, gradients)  # The script may spoil them later.
        self.recorder.target(Role.BUFFER, list(self._sandbox.buffers()))

    def _play(self, entry: Entry) -> None:
        args, kwargs = resolve([entry.args, entry.kwargs or {}], self._tensor_for)
        strays = self._strays_of(entry) if entry.kind & kinds.OPAQUE else None
        if self.recorder is not None:
            self.recorder.called_from(entry.lines())
        function, layers = self._function_for(entry), self._whole_layers(entry)
        try:
            with state.restored(entry.state), strays or contextlib.nullcontext(), layers:
                result = replayed_call(function, args, kwargs)
        except Exception as error:
            if self.failed(entry, args, kwargs, error):
                raise ReplayEnd from None
            reason = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            raise Abandoned(f"the replay raised {reason}") from None
        self._results[entry] = tensors = self.setting.flight.log.arrays_in(result)
        if strays is not None:
            strays.consider(tensors)
            self._outside.update(strays.twins())
        self.after(entry, args, kwargs, result)

    def _function_for(self, entry: Entry) -> Callable[..., Any]:
        function = function_of(entry)
        if entry.kind == kinds.BACKWARD:
            return self.backward
        if entry.kind == kinds.LOSS:
            return self._on_loss
        if entry.kind == kinds.FUNCTION:
            return (lambda _, *outputs: outputs) if is_ddp_sink(function) else function.apply
        if entry.kind & (kinds.MODULE | kinds.COMPILED):
            self._updates_to_pass = entry.note or 0
        if entry.kind == kinds.COMPILED:
            self.doubt = "which ran without torch.compile"
        elif entry.kind == kinds.MODULE:
            if _internals.uncompiled(function) is not function:
                self.doubt = "which ran without torch.compile"
            module = unwrapped(function)
            if entry.state.training is not None and function.training != entry.state.training:
                module.train(entry.state.training)
            return _call_of(module)
        return function

    def _whole_layers(self, entry: Entry) -> contextlib.AbstractContextManager[object]:
        inner = function_of(entry).modules() if entry.kind == kinds.MODULE else ()
        if self.recorder and any(isinstance(each, torch.nn.RNNBase) for each in inner):
            options = (each.kwargs or {} for each in self.plan.entries)
            if not any(each.get("create_graph") for each in options):
                return WholeLayers(self.recorder)
        return contextlib.nullcontext()

    def _on_loss(self, loss: torch.Tensor) -> None:
        if self.recorder is not None:
            self.recorder.target(Role.LOSS, loss)

    def _on_gradient(self, leaf: torch.Tensor, gradient: torch.Tensor) -> None:
        others = isinstance(leaf, torch.nn.Parameter) and id(leaf) not in self._trained
        if self.recorder is not None and not (others and self._trained):
            self.recorder.target(Role.GRADIENT, gradient)

    def _strays_of(self, entry: Entry) -> Strays | None:
        wanted = [
            each
            for each in self._suspects
            if self.plan.outside[each] > entry.number and each not in self._outside
        ]
        return Strays(wanted) if wanted else None

    @functools.cached_property
    def _suspects(self) -> list[Outside]:
        """The outside tensors that a module may have made: without a graph, only the bad ones."""
        found, tags = [], self.setting.flight.batches
        first = next(each.number for each in self.plan.entries if each.kind & kinds.OPAQUE)
        with _internals.unrecorded():
            for outside, number in self.plan.outside.items():
                tensor = outside.array()
                if number <= first or tensor.layout is not torch.strided or tensor.is_nested:
                    continue
                is_plain = holds_floats(tensor) and not outside.facts.tracked
                is_bad = is_plain and not tags.tag_of(tensor) and not measure(tensor).finite
                found += [outside] if outside.facts.computed or is_bad else []
        return found

    def _tensor_for(self, reference: Reference) -> torch.Tensor | None:
        reference = self.plan.origin(reference)
        if isinstance(reference, Result):
            results = self._results[reference.entry]
            if reference.place >= len(results):
                raise Abandoned("a call returned something else in the replay")
            return results[reference.place]
        if reference not in self._outside:
            self._outside[reference] = tensor = self._stand_in(reference)
            self.meet(reference, tensor)
        return self._outside[reference]

    def _stand_in(self, outside: Outside) -> torch.Tensor:
        """It shares the tensor's memory, but not its place in autograd's graph."""
        tensor, facts = outside.array(), outside.facts
        if facts.computed or self.plan.is_forgotten(outside):
            self.unseen.add(outside)
        if facts.computed:
            self.doubt = "part of which the flight recorder had not seen"
        elif facts.tracked or isinstance(tensor, torch.nn.Parameter):
            self._sandbox.hold([tensor])
            return tensor
        with _internals.unrecorded():
            return tensor.data.requires_grad_(facts.tracked)


def _call_of(module: torch.nn.Module) -> Callable[..., Any]:
    """A subclass's own `__call__` ran outside the entry, and is left out. But that of a Keras
    layer is what tells the layers below it that they are training."""
    if "keras" in packages_of(type(module)):
        return module
    return functools.partial(torch.nn.Module.__call__, module)


@contextlib.contextmanager
def _real_backward() -> Iterator[None]:
    player, thread.player = thread.player, None
    try:
        yield
    finally:
        thread.player = player


def _last_uses(plan: Plan) -> Mapping[Entry, list[Entry]]:
    last = {each: each for each in plan.entries}
    for entry in plan.entries:
        for reference in map(plan.origin, entry.references()):
            if isinstance(reference, Result):
                last[reference.entry] = entry
    by_user: dict[Entry, list[Entry]] = {}
    for maker, user in last.items():
        by_user.setdefault(user, []).append(maker)
    return by_user
