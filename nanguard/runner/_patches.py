"""All that nanguard patches in Python itself."""

from nanguard.guard.replay import sandbox
from nanguard.runner import ending

PATCHES = (*ending.PATCHES, *sandbox.PATCHES)
