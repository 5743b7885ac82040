"""Loops as single CPU kernels, safe for constant operands and for derivatives of a `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jaxtyping import PyTree

from .._loops import kernel


def fused(fn: Callable[..., PyTree], *operands: PyTree) -> PyTree:
    """`fn(*operands)`, where `fn` closes over no array."""

    @jax.custom_jvp
    def run(*operands: PyTree) -> PyTree:
        # XLA would fold a constant operand into the kernel, then abort on the unused parameter.
        operands = lax.optimization_barrier(operands)
        return kernel(lambda: fn(*operands))

    # The values come from `run` itself. Under `vmap`, JAX assumes that a rule puts the batch axes
    # where its function does, and a plain loop puts them elsewhere than a kernel.
    run.defjvp(lambda primals, tangents: (run(*primals), jax.jvp(fn, primals, tangents)[1]))
    return run(*operands)


def scan(step: Callable[..., Any], init: PyTree, xs: PyTree, *, reverse: bool = False) -> PyTree:
    return fused(lambda init, xs: lax.scan(step, init, xs, reverse=reverse), init, xs)
