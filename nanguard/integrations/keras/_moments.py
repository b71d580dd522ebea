"""When each group of patches is first needed. `_patches.py` has the patches."""

from __future__ import annotations

from nanguard.patching.patches import Moment

CALLBACK = Moment("a `GuardCallback` is made, or `install` is called")
LOADING = Moment("`GuardCallback` is imported, or `install` is called")
AUTOMATIC = Moment("`install` is called")
