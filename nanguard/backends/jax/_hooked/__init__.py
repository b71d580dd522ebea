"""The guard inside JAX's own dispatch, which gives whole skips and explanations."""
