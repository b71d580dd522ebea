"""Guards code that knows nothing of nanguard: `install`, child processes, and how a run ends."""
