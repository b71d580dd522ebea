"""Chooses how this JAX is guarded: through hooks where they pass their probes, else without."""

from __future__ import annotations

import functools
import importlib
from typing import NamedTuple

from nanguard.backends.jax._supervisor import JaxSupervisor
from nanguard.backends.jax._versions import OLDEST_HOOKED, RELEASES
from nanguard.patching.patches import Patch


class Mode(NamedTuple):
    supervisor: type[JaxSupervisor]
    patches: tuple[Patch, ...] = ()
    why_unhooked: str | None = None


@functools.cache
def mode() -> Mode:
    # Both are imported by name: the hooks' modules do not load on every release.
    reason = f"its hooks need JAX {'.'.join(map(str, OLDEST_HOOKED))} or later"
    if RELEASES.at_least(*OLDEST_HOOKED):
        try:
            patches = importlib.import_module("nanguard.backends.jax._hooked.patches")
            patches.probe()
            hooked = importlib.import_module("nanguard.backends.jax._hooked.supervisor")
            return Mode(hooked.HookedSupervisor, patches.PATCHES)
        except Exception as error:
            reason = f"its hooks fail their probes ({type(error).__name__}: {error})"
    with RELEASES.supported():
        public = importlib.import_module("nanguard.backends.jax._public.supervisor")
    public.PublicSupervisor.reason = reason
    return Mode(public.PublicSupervisor, why_unhooked=reason)
