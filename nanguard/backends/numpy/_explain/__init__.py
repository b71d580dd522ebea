"""Traces a step, by running a rewritten copy of the user's functions."""
