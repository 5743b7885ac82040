"""The Riccati sweep, which solves in time and memory linear in the number of stages

minimise    Σ ½ wᵀ hessian w + gradientᵀ w
subject to  x[k] = dynamics[k − 1] w[k − 1] + defects[k].
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array, Float

from .._linalg import einsum, eliminate, matmul, matvec, reciprocal, stored
from .._loops import scan_live
from .program import Program, Unknowns

_ROUNDING = 1e-15
_LARGEST_BY_HAND = 60_000


class Stage(NamedTuple):
    """The least cost from here on has the Hessian `value` in x.

    `basis` stacks a root on a gain. The Hessian in v has the inverse rootᵀ diag(scale) root, and
    the best v is gainᵀ x.
    """

    value: Float[Array, "... n n"]
    basis: Float[Array, "... width decisions"]
    scale: Float[Array, "... decisions"]

    def invert(self, gradient: Float[Array, " decisions"]) -> Float[Array, " decisions"]:
        """Applies the inverse of the Hessian in v, if there is no x."""
        return einsum("wv,w->v", self.basis, self.scale * matvec(self.basis, gradient))


class Factor(NamedTuple):
    stages: Stage
    start: Stage | None  # whose decision is the free part of the start
    weakest_start: Float[Array, ""]  # its least pivot, relative to the terms that made it


def factorise(program: Program, hessian: Float[Array, "stages width width"]) -> Factor:
    n, width = program.n, program.shape[1]

    def step(value: Array, stage: tuple[Array, Array]) -> tuple[Array, Stage]:
        dynamics = stage[0][:, :-1]
        ahead = einsum("nv,nw->vw", dynamics, matmul(value, dynamics))
        result = _eliminate(stage[1] + ahead, width - n)
        return result.value, result

    stages = program.dynamics, hessian
    value, factors = scan_live(step, jnp.zeros((n, n)), stages, program.live, reverse=True)
    if not any(program.free):
        return Factor(factors, None, jnp.ones(()))
    # What is left of a direction without curvature is rounding error, which must not be inverted.
    terms = ((abs(value) + 0.1 * hessian[0, -n:, -n:]) * np.eye(n)).sum(1)
    block = (value + 1e-13 * terms * np.eye(n)) * np.outer(program.free, program.free)
    start = _eliminate_small(block, n)
    pivots = reciprocal(start.scale * terms)
    return Factor(factors, start, jnp.min(pivots, where=np.array(program.free), initial=1))


def solve(
    program: Program, factor: Factor, gradient: Unknowns, defects: Float[Array, "stages n"]
) -> tuple[Unknowns, Float[Array, "stages n"]]:
    """The minimiser, and the multipliers of the dynamics."""
    n, live = program.n, program.live

    def backward(slope: Array, inputs: tuple[Stage, Array, Array, Array]) -> tuple[Array, tuple]:
        stage, dynamics, gradient, defect = inputs
        total = gradient + einsum("nw,n->w", dynamics[:, :-1], slope)
        along = matvec(stage.basis, total[:-n])
        slope = total[-n:] + along[-n:] + matvec(stage.value, defect)
        return slope, (slope, stage.scale * along[:-n])

    def forward(handed: Array, inputs: tuple[Stage, Array, Array, tuple]) -> tuple[Array, tuple]:
        stage, dynamics, defect, (slope, correction) = inputs
        amounts = stored(jnp.concatenate([-correction, handed + defect]))
        w = stored(jnp.concatenate([einsum("wv,w->v", stage.basis, amounts), amounts[-n:]]))
        return matvec(dynamics[:, :-1], w), (w, slope + matvec(stage.value, handed))

    stages = factor.stages, program.dynamics
    inputs = *stages, gradient, defects
    slope, swept = scan_live(backward, jnp.zeros(n), inputs, live, reverse=True)
    first = jnp.zeros(n) if factor.start is None else -factor.start.invert(slope)
    w, costate = scan_live(forward, first, (*stages, defects, swept), live)[1]
    return w, costate if factor.start is None else costate * ~np.outer(
        np.arange(len(w)) == 0, program.free
    )


def _eliminate(matrix: Float[Array, "width width"], count: int) -> Stage:
    # Cancellation can leave a pivot slightly negative; this is as large as the error in it.
    matrix = matrix * (1 + _ROUNDING * len(matrix) * np.diag(np.arange(len(matrix)) < count))
    if count * len(matrix) ** 2 <= _LARGEST_BY_HAND:
        return _eliminate_small(matrix, count)
    lower = lax.linalg.cholesky(matrix[:count, :count], symmetrize_input=False)
    root = solve_triangular(lower, jnp.eye(count), lower=True)
    half = matrix[count:, :count] @ root.T
    value = matrix[count:, count:] - half @ half.T
    return Stage((value + value.T) / 2, jnp.concatenate([root, -half @ root]), jnp.ones(count))


def _eliminate_small(matrix: Float[Array, "width width"], count: int) -> Stage:
    matrix = eliminate(matrix, count)
    columns, value = matrix[:, :count], matrix[count:, count:]
    basis = columns * np.tri(*columns.shape, k=-1) + np.eye(*columns.shape)
    scale = reciprocal((columns[:count] * np.eye(count)).sum(0))
    return Stage(stored((value + value.T) / 2), basis, scale)
