"""Plays the flight recorder's log, and leaves no mark on the run."""
