"""Marks a step in its jaxpr, plans its updates, and compiles it again with gates inside."""
