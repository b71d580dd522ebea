"""All that nanguard patches in Python itself."""

from nanguard.guard.replay import barriers, sandbox
from nanguard.runner import ending

PATCHES = (*ending.PATCHES, *sandbox.PATCHES, *barriers.PATCHES)
