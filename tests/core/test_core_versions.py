import math

import pytest

from nanguard.patching.patches import Moment, Patch
from nanguard.patching.versions import Releases


def releases(installed):
    return Releases("Frame", installed, oldest=(2, 1), newest_tested=(2, 14))


def row(probe):
    return Patch("math:sqrt", lambda original, x: original(x), Moment("never"), "", probe)


@pytest.mark.parametrize("installed", ["2.1.0", "2.14.3+cpu", "2.15.0a0+git123", "3.0"])
def test_a_release_that_passes_its_probes_is_accepted(installed):
    releases(installed).probe([row(lambda: math.sqrt(1))])


def test_only_an_untested_release_is_probed():
    releases("2.14.9").probe([row(tuple)])
    with pytest.raises(RuntimeError, match=r"Frame 2\.15\.0 \(.*math\.sqrt.*2\.1 to 2\.14"):
        releases("2.15.0").probe([row(tuple)])


def test_an_old_release_is_refused_by_name():
    with pytest.raises(RuntimeError, match=r"Frame 1\.13\.1 \(it is too old\).*2\.1 to 2\.14"):
        releases("1.13.1").probe([])
