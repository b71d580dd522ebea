"""Guards updates in `compat.v1` graphs, which a `Session` runs."""
