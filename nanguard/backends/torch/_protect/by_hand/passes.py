"""Follows each backward pass: judges those of known weights, and now and then looks for more."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nanguard.backends.torch import _internals
from nanguard.backends.torch._arrays import scan_tensors
from nanguard.backends.torch._arrays.device import capturing
from nanguard.backends.torch._explain import interface as explain
from nanguard.backends.torch._protect import optimizer
from nanguard.backends.torch._protect.buffers import restore_others
from nanguard.backends.torch._protect.by_hand import candidates
from nanguard.backends.torch._protect.by_hand.candidates import are_finite
from nanguard.backends.torch._protect.by_hand.gate import HandTrained, PassGate
from nanguard.backends.torch._protect.by_hand.successors import (
    Shapes,
    Successors,
    Verdict,
    is_the_scripts_loop,
    shapes_of,
)
from nanguard.backends.torch._protect.parameters import leaves_of
from nanguard.backends.torch._protect.ranks import in_process_group
from nanguard.backends.torch._protect.snapshot import copies_of, load
from nanguard.backends.torch._thread import thread
from nanguard.guard.supervisor import Supervisor

_LOOKING = "looking for updates by hand"
_OVERFLOWED = (
    "an update by hand made float16 weights non-finite. They are restored; momentum that the "
    "script keeps for them is not. From now on, gradients that overflow are zeroed"
)
_UNGUARDED = (
    "tensors that the script differentiates have held NaN in several passes in a row. If they are "
    "weights, nanguard did not recognise their update and has not protected them; it would guard "
    "that of a torch.optim optimizer"
)
_MOST_WITH_NAN = 5
_ON_RANKS = (
    "some weights are updated without a torch.optim optimizer. On several ranks, such updates "
    "are not guarded"
)
_TOO_EARLY = (
    "an update by hand made weights non-finite before nanguard knew that they are trained. They "
    "are restored; momentum that the script keeps for them is not"
)


class _Pace:
    """Looking walks the graph and reads the weights, so it gets rarer while it finds nothing."""

    def __init__(self, at_once: int, longest: int) -> None:
        self._at_once, self._longest = at_once, longest
        self.reset()

    def reset(self) -> None:
        self._looks, self._wait = 0, 0

    def due(self) -> bool:
        self._wait -= 1
        if self._wait > 0:
            return False
        self._looks += 1
        self._wait = min(2 ** min(max(self._looks - self._at_once, 0), 16), self._longest)
        return True


class Passes:
    """One thread's."""

    def __init__(self, supervisor: Supervisor) -> None:
        self.supervisor = supervisor
        self._trained: list[HandTrained] = []
        self._candidates = candidates.Candidates()
        self._successors = Successors()
        self._renewed: dict[Shapes, HandTrained] = {}  # those that are new tensors at each step
        self._overflowed: HandTrained | None = None  # whose weights are held
        self._held: list[tuple[weakref.ref[torch.Tensor], torch.Tensor]] = []
        self._number = self._checks = 0
        self._restored = False  # The coming pass is of weights that were non-finite until now.
        self._optimizers = 0, 0
        self._alone, self._beside = _Pace(16, 64), _Pace(3, 1024)
        self._nested = _Pace(1, 64)
        self._with_nan: dict[Shapes, int] = {}  # passes in a row, of what is not guarded

    def before_backward(self) -> list[list[int]]:
        """The result goes to `after_backward`."""
        if not (self._checks or self._trained or self._renewed):
            return []
        self._before()
        return [_stamp(each.tensors()) for each in self._trained]

    def after_backward(
        self, stamps: list[list[int]], roots: list[torch.Tensor], losses: list[torch.Tensor]
    ) -> None:
        """`losses` is `roots` itself, unless a `GradScaler` has scaled them."""
        scaled = losses is not roots
        fed, gates = thread.fed_pass == thread.passes, []
        for trained, stamp in zip(self._trained, stamps, strict=True):
            if stamp != _stamp(tensors := trained.tensors()):
                gates.append(PassGate(trained, [t.grad for t in tensors], losses, scaled, True))
        if (due := (self._beside if fed or gates else self._alone).due()) or self._renewed:
            leaves = [each for each in leaves_of(roots) if each.grad is not None]
            if new := self._find(leaves, lambda each: each.grad, due, fed, scaled):
                gates.append(PassGate(new, [t.grad for t in new.tensors()], losses, scaled, True))
        self._number += 1
        restored, self._restored = self._restored, False
        for gate in () if gates and capturing() else gates:
            self._run(gate, restored)

    def before_grad(self) -> None:
        if self._checks or self._trained or self._renewed:
            self._before()

    def after_grad(
        self, inputs: Sequence[Any], gradients: Sequence[Any], roots: Sequence[torch.Tensor]
    ) -> list[Any] | None:
        """`inputs` has None for what cannot be a weight. Gives the gradients, if it judged any."""
        scaled = bool(thread.unscaled)
        losses = list(thread.unscaled or roots)
        pairs = zip(inputs, gradients, strict=True)
        found = {id(each): gradient for each, gradient in pairs if each is not None}
        reached = [t for t in self._trained if not found.keys().isdisjoint(map(id, t.tensors()))]
        if (due := (self._beside if reached else self._alone).due()) or self._renewed:
            leaves = [each for each in inputs if found.get(id(each)) is not None]
            new = self._find(leaves, lambda each: found[id(each)], due, False, scaled)
            reached += filter(None, [new])
        self._number += 1
        restored, self._restored = self._restored, False
        if not reached or capturing():
            return None
        for trained in reached:
            keys = list(map(id, trained.tensors()))
            gate = PassGate(trained, list(map(found.get, keys)), losses, scaled, in_place=False)
            self._run(gate, restored)
            found.update(zip(keys, gate.gradients, strict=True))
        return [found.get(id(each), given) for each, given in zip(inputs, gradients, strict=True)]

    def before_nested_grad(self, inputs: Sequence[torch.Tensor]) -> None:
        """For gradients that cannot be judged: within a transform, or differentiated in turn."""
        if self._nested.due() and not capturing():
            with explain.paused(), self.supervisor.warn_on_error(_LOOKING):
                from nanguard.backends.torch._internals import tracing

                with tracing.without_transforms():
                    self._warn_if_dead(list(map(tracing.underlying, inputs)), self._nested)

    def _warn_if_dead(self, tensors: Sequence[torch.Tensor], pace: _Pace) -> None:
        """The last resort, for an update that is not recognised."""
        count = self._with_nan.pop(shapes := shapes_of(tensors), 0) + 1
        found = candidates.unowned(tensors)
        if self.supervisor.has_said(_UNGUARDED) or not scan_tensors([""] * len(found), found).nan:
            return
        if is_the_scripts_loop():
            self._with_nan[shapes] = count
            pace.reset()
            if count == _MOST_WITH_NAN:
                self.supervisor.say_once(_UNGUARDED, _UNGUARDED)

    def _run(self, gate: PassGate, restored: bool) -> None:
        gate.run(explainable=not restored)
        if gate.overflowed:
            with explain.paused(), self.supervisor.warn_on_error(_LOOKING):
                self._hold(gate.trained.tensors())
                self._overflowed = gate.trained

    def _before(self) -> None:
        # An optimizer takes its weights over when it is made, or else at its first update.
        optimizers = (
            optimizer.adoptions(),
            sum(not each.tracker.step for each in optimizer.everyone()) if self._trained else 0,
        )
        if self._optimizers != optimizers:
            self._optimizers = optimizers
            self._keep(lambda tensors: len(candidates.unowned(tensors)) == len(tensors))
            while self._renewed and optimizer.everyone():
                self._renewed.popitem()[1].close()
        self._keep(bool)
        if not self._checks or capturing():
            return
        self._checks -= 1
        with explain.paused(), self.supervisor.warn_on_error(_LOOKING):
            tensors, first_pass = self._candidates.take_trained()
            self._restored = self._restore_held()
            if tensors:
                self._adopt(tensors, first_pass)

    def _find(
        self,
        leaves: Sequence[torch.Tensor],
        gradient_of: Callable[[torch.Tensor], Any],
        due: bool,
        fed: bool,
        scaled: bool,
    ) -> HandTrained | None:
        """The leaves that nothing guards yet, if they need it in this pass."""
        if capturing():
            return None
        with explain.paused(), self.supervisor.warn_on_error(_LOOKING):
            known = {id(tensor) for each in self._trained for tensor in each.tensors()}
            tensors = candidates.unowned(each for each in leaves if id(each) not in known)
            if trained := self._renewed.get(shapes_of(tensors)):
                trained.go_on_with(tensors)
                return trained
            if tensors and due:
                gradients = list(map(gradient_of, tensors))
                return self._renew(tensors, gradients) or self._look(
                    tensors, gradients, fed, scaled
                )
        return None

    def _renew(self, tensors: list[torch.Tensor], gradients: list[Any]) -> HandTrained | None:
        # Beside an optimizer, such tensors are an attack, or the inner loop of meta-learning.
        if optimizer.everyone() or _under_an_engine() or not self._candidates.are_new(tensors):
            return None
        verdict = self._successors.judge(tensors, gradients)
        if verdict is Verdict.UNRELATED:
            self._warn_if_dead(tensors, self._alone)
            return None
        if verdict is Verdict.RESTORED:
            self._restored = True
            restore_others()
            self.supervisor.say_once(_TOO_EARLY, _TOO_EARLY)
        self._alone.reset()
        trained = self._renewed[shapes_of(tensors)] = HandTrained(self.supervisor, tensors, 1)
        trained.may_be_scaled = False  # Letting an overflow through takes weights that stay.
        return trained

    def _look(
        self, tensors: list[torch.Tensor], gradients: list[Any], fed: bool, scaled: bool
    ) -> HandTrained | None:
        """Notes the tensors. Returns them if they need guarding at once."""
        self._candidates.add(tensors, gradients, self._number, fed)
        self._checks = 2
        if fed or scaled or are_finite(gradients):
            return None
        only_weights = all(isinstance(each, torch.nn.Parameter) for each in tensors)
        is_bad = only_weights and not candidates.may_be_scaled(tensors)
        if is_bad and candidates.has_unknown_optimizer():
            self._candidates.clear()
            return self._adopt(tensors, self._number)
        self._hold(tensors)  # They may train nothing, so their gradients stay as they are.
        return None

    def _hold(self, tensors: Sequence[torch.Tensor]) -> None:
        """Keeps the values until the next pass, in case an update ruins them."""
        if are_finite(tensors):
            self._held = [(weakref.ref(t), values) for t, values in copies_of(tensors, "cpu")]
            self._checks = 2

    def _restore_held(self) -> bool:
        held, self._held = self._held, []
        overflowed, self._overflowed = self._overflowed, None
        pairs = [(t, values) for reference, values in held if (t := reference()) is not None]
        tensors = candidates.unowned(each for each, _ in pairs)
        if are_finite(tensors) or len(tensors) < len(pairs) or _under_an_engine():
            return False
        load(pairs)
        restore_others()
        text = _OVERFLOWED if overflowed else _TOO_EARLY
        self.supervisor.say_once(text, text)
        if overflowed:
            overflowed.may_be_scaled = False
        return True

    def _adopt(self, tensors: Sequence[torch.Tensor], first_pass: int) -> HandTrained | None:
        if _under_an_engine():
            if in_process_group() and "deepspeed.runtime.engine" not in sys.modules:
                self.supervisor.say_once(_ON_RANKS, _ON_RANKS)
            return None
        self._alone.reset()
        self._beside.reset()
        self._trained.append(HandTrained(self.supervisor, tensors, self._number - first_pass))
        return self._trained[-1]

    def _keep(self, wanted: Callable[[list[torch.Tensor]], bool]) -> None:
        for each in [each for each in self._trained if not wanted(each.tensors())]:
            self._trained.remove(each)
            self._alone.reset()
            each.close()


def _under_an_engine() -> bool:
    """Ranks would have to agree, and DeepSpeed starts a process group even for one."""
    alone = torch.distributed.is_available() and torch.distributed.is_initialized()
    return in_process_group() or (alone and "deepspeed.runtime.engine" in sys.modules)


def _stamp(tensors: Sequence[torch.Tensor]) -> list[int]:
    return _internals.stamp([grad for each in tensors if (grad := each.grad) is not None])
