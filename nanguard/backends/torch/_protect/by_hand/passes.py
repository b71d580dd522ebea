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
from nanguard.backends.torch._protect.backward import tensors_among
from nanguard.backends.torch._protect.buffers import restore_others
from nanguard.backends.torch._protect.by_hand import candidates
from nanguard.backends.torch._protect.by_hand.gate import Gradients, HandTrained, PassGate
from nanguard.backends.torch._protect.parameters import leaves_of
from nanguard.backends.torch._protect.ranks import in_process_group
from nanguard.backends.torch._protect.snapshot import copies_of, load
from nanguard.backends.torch._thread import thread
from nanguard.guard.supervisor import Supervisor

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
        self._held: list[tuple[weakref.ref[torch.Tensor], torch.Tensor]] = []
        self._number = self._checks = 0
        self._restored = False  # The coming pass is of weights that were non-finite until now.
        self._optimizers = 0, 0
        self._alone, self._beside = _Pace(16, 64), _Pace(3, 1024)

    def before_backward(self) -> list[list[int]]:
        """The result goes to `after_backward`."""
        if not (self._checks or self._trained):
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
        if (self._beside if fed or gates else self._alone).due():
            leaves = (each for each in leaves_of(roots) if each.grad is not None)
            if new := self._look(leaves, lambda each: each.grad, fed, scaled):
                gates.append(PassGate(new, [t.grad for t in new.tensors()], losses, scaled, True))
        self._number += 1
        restored, self._restored = self._restored, False
        for gate in () if gates and capturing() else gates:
            gate.run(explainable=not restored)

    def grad(
        self, run: Callable[[], Any], roots: Sequence[torch.Tensor], inputs: Sequence[Any]
    ) -> Any:
        scaled = bool(thread.unscaled)
        losses = list(thread.unscaled or roots)
        if self._checks or self._trained:
            self._before()
        restored, self._restored = self._restored, False
        result = run()
        found = dict(zip(map(id, inputs), result, strict=True))
        reached = [t for t in self._trained if not found.keys().isdisjoint(map(id, t.tensors()))]
        if (self._beside if reached else self._alone).due():
            leaves = (t for t in tensors_among(inputs) if t.is_leaf and found[id(t)] is not None)
            reached += filter(None, [self._look(leaves, lambda t: found[id(t)], False, scaled)])
        self._number += 1
        for trained in () if reached and capturing() else reached:
            keys = list(map(id, trained.tensors()))
            gradients: Gradients = list(map(found.get, keys))
            gate = PassGate(trained, gradients, losses, scaled, in_place=False)
            gate.run(explainable=not restored)
            found.update(zip(keys, gate.gradients, strict=True))
        return tuple(found[id(each)] for each in inputs) if reached else result

    def _before(self) -> None:
        # An optimizer takes its weights over when it is made, or else at its first update.
        optimizers = (
            optimizer.adoptions(),
            sum(not each.tracker.step for each in optimizer.everyone()) if self._trained else 0,
        )
        if self._optimizers != optimizers:
            self._optimizers = optimizers
            self._keep(lambda tensors: len(candidates.unowned(tensors)) == len(tensors))
        self._keep(bool)
        if not self._checks or capturing():
            return
        self._checks -= 1
        with explain.paused(), self.supervisor.warn_on_error("looking for updates by hand"):
            tensors, first_pass = self._candidates.take_trained()
            self._restored = self._restore_held()
            if tensors:
                self._adopt(tensors, first_pass)

    def _look(
        self, leaves: Any, gradient_of: Callable[[torch.Tensor], Any], fed: bool, scaled: bool
    ) -> HandTrained | None:
        """Notes the leaves that nothing guards. Returns them if they need guarding at once."""
        if capturing():
            return None
        with explain.paused(), self.supervisor.warn_on_error("looking for updates by hand"):
            known = {id(tensor) for each in self._trained for tensor in each.tensors()}
            tensors = candidates.unowned(each for each in leaves if id(each) not in known)
            if not tensors:
                return None
            gradients = list(map(gradient_of, tensors))
            self._candidates.add(tensors, gradients, self._number, fed)
            self._checks = 2
            if fed or scaled or _are_finite(gradients):
                return None
            only_weights = all(isinstance(each, torch.nn.Parameter) for each in tensors)
            if only_weights and candidates.has_unknown_optimizer():
                self._candidates.clear()
                return self._adopt(tensors, self._number)
            # They may train nothing, so they stay as they are. If they do, this undoes the harm.
            if _are_finite(tensors):
                self._held = [(weakref.ref(t), values) for t, values in copies_of(tensors, "cpu")]
        return None

    def _restore_held(self) -> bool:
        held, self._held = self._held, []
        pairs = [(t, values) for reference, values in held if (t := reference()) is not None]
        tensors = candidates.unowned(each for each, _ in pairs)
        if _are_finite(tensors) or len(tensors) < len(pairs) or _under_an_engine():
            return False
        load(pairs)
        restore_others()
        self.supervisor.say_once(_TOO_EARLY, _TOO_EARLY)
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


def _are_finite(tensors: Sequence[torch.Tensor]) -> bool:
    return scan_tensors([""] * len(tensors), tensors).finite
