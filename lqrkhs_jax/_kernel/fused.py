"""Loops as single CPU kernels, for operands that may turn out to be constants."""

from collections.abc import Callable
from typing import Any

from jax import lax
from jaxtyping import PyTree

from .._loops import kernel


def fused(fn: Callable[..., PyTree], *operands: PyTree) -> PyTree:
    """`fn(*operands)`, where `fn` closes over no array."""
    # XLA would fold a constant operand into the kernel, and then abort on the unused parameter.
    operands = lax.optimization_barrier(operands)
    return kernel(lambda: fn(*operands))


def scan(step: Callable[..., Any], init: PyTree, xs: PyTree, *, reverse: bool = False) -> PyTree:
    return fused(lambda init, xs: lax.scan(step, init, xs, reverse=reverse), init, xs)
