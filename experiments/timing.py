"""How the benchmarks measure, and print."""

import time

import jax


def seconds(run, *args):
    """The least time over at least two calls and half a second, after one call to compile."""
    jax.block_until_ready(run(*args))
    times = []
    while len(times) < 2 or sum(times) < 0.5:
        start = time.perf_counter()
        jax.block_until_ready(run(*args))
        times.append(time.perf_counter() - start)
    return min(times)


def show(name, figures):
    print(f"{name:34}", *(f"{key} {value:<8.3g}" for key, value in figures.items()), flush=True)
