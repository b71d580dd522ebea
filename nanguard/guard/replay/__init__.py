"""Running a step again under a recorder, without leaving a mark on the run."""
