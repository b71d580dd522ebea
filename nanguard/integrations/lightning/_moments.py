"""When the patches are applied. Each of Lightning's two packages has moments of its own."""

from nanguard.integrations.lightning._packages import NAMES
from nanguard.patching.patches import Moment

CALLBACK = {name: Moment("a trainer with a `GuardCallback` is set up") for name in NAMES}
INSTALL = {name: Moment("`nanguard.install` or `nanguard run` starts") for name in NAMES}
