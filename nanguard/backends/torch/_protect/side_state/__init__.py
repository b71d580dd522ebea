"""State beside the optimizer's own: restored where that can be done, and named where it cannot."""
