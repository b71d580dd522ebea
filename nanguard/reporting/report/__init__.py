"""The HTML page that `nanguard report` makes from a run's folder."""
