"""Dense algebra on small blocks.

Up to `SMALL` rows, XLA runs fused elementwise arithmetic far faster than a library call.
"""

import jax.numpy as jnp
import jax.scipy.linalg
from jaxtyping import Array, Bool, Float

SMALL = 8


def transpose(matrix: Float[Array, "... i j"]) -> Float[Array, "... j i"]:
    return jnp.swapaxes(matrix, -1, -2)


def symmetric(matrix: Float[Array, "... n n"]) -> Float[Array, "... n n"]:
    return (matrix + transpose(matrix)) / 2


def matmul(a: Float[Array, "... i k"], b: Float[Array, "... k j"]) -> Float[Array, "... i j"]:
    if max(a.shape[-1], min(a.shape[-2], b.shape[-1])) > SMALL:
        return a @ b
    terms = [a[..., :, k, None] * b[..., None, k, :] for k in range(a.shape[-1])]
    return sum(terms[1:], terms[0])


def matvec(a: Float[Array, "... i k"], x: Float[Array, "... k"]) -> Float[Array, "... i"]:
    return matmul(a, x[..., None])[..., 0]


def is_definite(matrix: Float[Array, "... n n"]) -> Bool[Array, "..."]:
    factor = jax.scipy.linalg.cholesky(symmetric(matrix), lower=True)
    return (jnp.diagonal(factor, axis1=-2, axis2=-1) > 0).all(-1)
