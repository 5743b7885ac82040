"""The Kalman filter: a Cholesky factorisation, in linear time, of a Markov chain's covariance."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._linalg import SMALL, matmul, matvec, reciprocal, symmetric, transpose
from .triples import Triple


def innovations(
    mean: Float[Array, "n k"],
    covariance: Float[Array, "n n"],
    steps: Triple,
    rows: Float[Array, "N p n"],
    values: Float[Array, "N p"],
    noise: Float[Array, "N p"],
) -> tuple[Float[Array, "N p k"], Float[Array, "N p"]]:
    """Each value less its prediction from the earlier ones, and the variance of that difference.

    After step i, the value (i, j) is rows[i, j] · x plus an independent error of variance `noise`.
    Columns of `mean` after the first carry derivatives with respect to an unknown start.
    """
    first = jnp.eye(mean.shape[1])[0]

    def observe(state: tuple[Array, Array], item: tuple[Array, ...]) -> tuple[tuple, tuple]:
        (mean, covariance), (row, value, noise) = state, item
        spread = matvec(covariance, row)
        variance = matvec(spread[None], row)[0] + noise
        error = value * first - matvec(transpose(mean), row)
        gain = spread[:, None] * reciprocal(variance)
        return (mean + gain * error, covariance - gain * spread), (error, variance)

    def advance(state: tuple[Array, Array], item: tuple[Triple, tuple]) -> tuple[tuple, tuple]:
        (mean, covariance), (step, observed) = state, item
        mean = matmul(step.F, mean) if step.f is None else matmul(step.F, mean) + step.f * first
        covariance = matmul(step.F, matmul(symmetric(covariance), transpose(step.F))) + step.W
        return lax.scan(observe, (mean, covariance), observed, unroll=rows.shape[1] <= SMALL // 2)

    return lax.scan(advance, (mean, covariance), (steps, (rows, values, noise)))[1]
