"""The supremum of a function over each cell, from its values at five Chebyshev points."""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from numpy.polynomial import chebyshev

NODES = 5
_NEWTON_STEPS = 3


def shares() -> Float[np.ndarray, " nodes"]:
    """Where a cell is sampled, from end to end."""
    return (1 + chebyshev.chebpts2(NODES)) / 2


def supremum(values: Float[Array, "nodes ..."]) -> Float[Array, "..."]:
    """The peak of the interpolant, raised between the nodes by an estimate of its error.

    A function that is infinite at some nodes is taken to be no higher than at the others.
    """
    nodes, finite = chebyshev.chebpts2(NODES), jnp.isfinite(values).all(0)
    sampled, values = values.max(0), jnp.where(finite, values, 0)
    to_series = np.linalg.inv(chebyshev.chebvander(nodes, NODES - 1))
    to_powers = np.linalg.inv(np.vander(nodes, increasing=True))

    def combined(weights: np.ndarray) -> Array:
        return sum((w * value for w, value in zip(weights, values, strict=True)), jnp.zeros(()))

    # The second term extrapolates the series, in case its last coefficient is small by chance.
    _, first, second, third, last = (abs(combined(row)) for row in to_series)
    error = 2 * (last + third**2 / (first + second + third + 1e-14 * abs(values[0]) + 1e-100))

    a = [combined(row) for row in to_powers]

    def height(s: Array | float) -> Array:
        return a[0] + s * (a[1] + s * (a[2] + s * (a[3] + s * a[4])))

    s = jnp.asarray(nodes)[jnp.argmax(lax.stop_gradient(values), axis=0)]
    for _ in range(_NEWTON_STEPS):
        slope = a[1] + s * (2 * a[2] + s * (3 * a[3] + s * 4 * a[4]))
        bend = 2 * a[2] + s * (6 * a[3] + s * 12 * a[4])
        near = abs(slope) + 1e-100 < -bend
        s = jnp.clip(s - jnp.where(near, slope, 0) / jnp.where(near, bend, 1), -1, 1)
    peak = height(s) + error * jnp.minimum(10 * (1 - s**2), 1)
    for middle in (nodes[1:] + nodes[:-1]) / 2:
        peak = jnp.maximum(peak, height(middle) + error)
    return jnp.where(finite & (peak > sampled), peak, sampled)
