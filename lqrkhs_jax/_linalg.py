"""Dense algebra on small blocks.

Up to `SMALL` rows, XLA runs fused elementwise arithmetic far faster than a library call.
"""

import math

import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

SMALL = 8
LARGEST_REDUCTION = 4095
"""The most elements that XLA sums on a CPU without calling a library."""


def transpose(matrix: Float[Array, "... i j"]) -> Float[Array, "... j i"]:
    return jnp.swapaxes(matrix, -1, -2)


def symmetric(matrix: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    return (matrix + transpose(matrix)) / 2


def stored(x: Float[Array, "..."]) -> Float[Array, "..."]:
    """`x`, computed once. XLA repeats cheap arithmetic for every reader, but never a division."""
    return x / lax.optimization_barrier(jnp.ones((), x.dtype))


def matmul(a: Float[Array, "... i k"], b: Float[Array, "... k j"]) -> Float[Array, "... i j"]:
    left, right = a[..., :, :, None], b[..., None, :, :]
    if math.prod(jnp.broadcast_shapes(left.shape, right.shape)) <= LARGEST_REDUCTION:
        return (left * right).sum(-2)
    if a.shape[-1] > 2 * SMALL or a.shape[-1] * a.shape[-2] * b.shape[-1] > 2 * SMALL**3:
        return a @ b
    terms = [a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1])]
    return sum(terms[1:], terms[0])


def matvec(a: Float[Array, "... i k"], x: Float[Array, "... k"]) -> Float[Array, "... i"]:
    return matmul(a, x[..., None])[..., 0]


def is_definite(matrix: Float[Array, "... n n"]) -> Bool[Array, "..."]:
    factor = jax.scipy.linalg.cholesky(symmetric(matrix), lower=True)
    return (jnp.diagonal(factor, axis1=-2, axis2=-1) > 0).all(-1)


def eliminate(matrix: Float[Array, "n n ..."], count: int) -> Float[Array, "n n ..."]:
    """Gaussian elimination, in place, of the first `count` unknowns of a semidefinite matrix.

    With the leading block L D Lᵀ, the result holds D on its diagonal and L⁻¹ below that. Under
    the block is −(what stood there) × block⁻¹, and the trailing block is the Schur complement.
    Any batch axes come last, where they vectorise.
    """
    size, batch = len(matrix), (1,) * (matrix.ndim - 2)
    index = np.arange(size)
    for j in range(min(count, size - 1)):
        row, column = (lax.slice_in_dim(matrix, j, j + 1, axis=axis) for axis in (0, 1))
        pivot, below = row[:, j : j + 1], (index > j).reshape(size, 1, *batch)
        ratio = (below * column) / jnp.where(pivot > 0, pivot, jnp.inf)
        kept = ~(below & (index == j).reshape(1, size, *batch))
        matrix = kept * matrix - ratio * jnp.where((index == j).reshape(1, size, *batch), 1, row)
    return matrix


def reciprocal(pivot: Float[Array, "..."]) -> Float[Array, "..."]:
    """Zero for a pivot that is not positive, which leaves its unknown alone."""
    return 1 / jnp.where(pivot > 0, pivot, jnp.inf)


def spectral_radius(matrix: Float[Array, "... n n"]) -> Float[Array, "..."]:
    """A slight overestimate, ‖matrix⁶⁴‖^(1/64), which hardly depends on the states' units."""
    matrix, logarithm = lax.stop_gradient(matrix), 0.0
    for squarings in range(0, 7, 2):
        norm = abs(matrix).sum(-1).max(-1) + 1e-300
        logarithm += jnp.log(norm) / 2**squarings
        matrix /= norm[..., None, None]
        for _ in range(2):
            matrix = matmul(matrix, matrix)
    return jnp.exp(logarithm)
