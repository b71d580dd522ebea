"""The moments at which the rows of the patch tables are applied."""

from nanguard.patching.patches import Moment

GUARDING = Moment("a guard first protects or watches, or `nanguard.install` is called")
DIFFERENTIATING = Moment("JAX is guarded, and while `nanguard.explain` runs")
INSTALLING = Moment("`nanguard.install` or `nanguard run` starts")
