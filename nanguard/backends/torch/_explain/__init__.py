"""Traces bad steps, by replay or as they run."""
