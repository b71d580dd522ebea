"""The supported releases of PyTorch. How they differ is in `_internals/versions.py`."""

import torch

from nanguard.patching.versions import Releases

RELEASES = Releases("PyTorch", torch.__version__, oldest=(2, 1), newest_tested=(2, 14))
