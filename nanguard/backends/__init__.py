"""One adapter for each framework: torch, tensorflow, jax, dynet and numpy."""
