"""Runs a step one primitive at a time, to find where its NaN or Inf came from."""
