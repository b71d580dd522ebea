"""Keeps bad steps away from the parameters."""
