"""Speed as ratios to a peer in the same run: `python -m benchmarks [name ...]`.

A benchmark is a module here that defines `run()`, a generator of `timing.Row`:

    def run() -> Iterator[Row]:
        seconds = medians({"guarded": guarded_step, "plain": plain_step})
        yield Row("guarded step", "unguarded", seconds["guarded"], seconds["plain"], target=1.10)

Each module runs in a process of its own. One that sets `NEEDS_GPU = True` runs only when named.
Each timed function must wait for its own work to finish (`block_until_ready`, `synchronize`).
"""
