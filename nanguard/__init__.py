"""Keep NaN and Inf from ruining a training run, and say where they came from."""
