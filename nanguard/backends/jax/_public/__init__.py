"""The guard as an optax wrapper on public API, for a JAX that cannot be hooked."""
