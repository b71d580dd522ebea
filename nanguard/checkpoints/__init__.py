"""Finds and reads saved checkpoints for `nanguard scan`. Nothing here is public."""
