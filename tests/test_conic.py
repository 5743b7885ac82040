"""The interior-point method and the square-root step on small programs, against dense solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from scipy.optimize import LinearConstraint, minimize

from lqrkhs_jax._conic import loop, start
from lqrkhs_jax._conic.program import Points, Program, Rows
from lqrkhs_jax._conic.scaling import scale

STAGES, N, M = 8, 2, 2
WIDTH = N + M


def drawn(seed, room=None):
    """Its equalities, and its rows with this much `room`, hold on a random trajectory."""
    rng = np.random.default_rng(seed)
    dynamics, x, w = rng.normal(size=(STAGES, N, WIDTH + 1)) / 2, rng.normal(size=N), []
    first = x
    for stage in dynamics:
        w.append(np.r_[rng.normal(size=M), x, 1])
        x = stage @ w[-1]
    w, roots = np.array(w), rng.normal(size=(STAGES, WIDTH + 1, 2 * WIDTH))
    stage, pins = np.array([3, 7, 7]), rng.normal(size=(3, 1, WIDTH + 1))
    pins[:, 0, -1] -= np.sum(pins[:, 0] * w[stage], 1)
    rows = ()
    if room is not None:
        matrix = rng.normal(size=(STAGES, 2, 1, WIDTH + 1))
        values = np.einsum("srcw,sw->src", matrix, w)
        limit = np.stack([values - room, values + room], axis=1)
        rows = (Rows(matrix, limit, np.ones((STAGES, 2, 2), bool)),)
    cost = roots @ roots.swapaxes(1, 2)
    return Program(dynamics, cost, first, (False,) * N, Points(stage, pins), rows)


def dense(program):
    """The Hessian and the gradient at zero, and the equalities as E w = e."""
    select = np.eye(STAGES * WIDTH).reshape(STAGES, WIDTH, -1)
    pins = program.equalities
    flows = program.dynamics[:-1, :, :-1] @ select[:-1] - select[1:, M:]
    E = np.vstack([select[0, M:], *flows, *(pins.matrix[..., :-1] @ select[pins.stage])])
    e = np.r_[program.start, -program.dynamics[:-1, :, -1].ravel(), -pins.matrix[:, 0, -1]]
    hessian = 2 * scipy.linalg.block_diag(*program.cost[:, :-1, :-1])
    return hessian, 2 * program.cost[:, :-1, -1].ravel(), E, e


@jax.jit
def minimised(program):
    found = start.survey(program, tuple(jnp.zeros(2) for _ in program.rows), 2e-16)
    scaled = scale(program, found.sizes, tuple(0 * rows.limit for rows in program.rows))
    return loop.minimise(scaled, start.cold(scaled, found), loop.Stop(1e-11, 1e-11, 1e4, 60))


@pytest.mark.parametrize("seed", range(6))
def test_equalities_alone_match_the_dense_optimality_conditions(seed):
    program = drawn(seed)
    hessian, gradient, E, e = dense(program)
    conditions = np.block([[hessian, E.T], [E, np.zeros((len(e), len(e)))]])
    expected, run = np.linalg.solve(conditions, np.r_[-gradient, e]), minimised(program)
    assert run.status == loop.Status.CONVERGED and run.steps <= 3
    np.testing.assert_allclose(run.iterate.w.ravel(), expected[: len(hessian)], atol=1e-9)
    np.testing.assert_allclose(run.iterate.prices, expected[-3:], rtol=1e-7)


@pytest.mark.parametrize("seed", range(6))
def test_rows_match_slsqp(seed):
    program = drawn(seed, room=0.3)
    (hessian, gradient, E, e), (rows,) = dense(program), program.rows
    G = scipy.linalg.block_diag(*rows.matrix[:, :, 0, :-1])
    lower, upper = (rows.limit[..., 0] - rows.matrix[:, None, :, 0, -1]).swapaxes(0, 1)
    best = minimize(
        lambda w: (w @ hessian @ w / 2 + gradient @ w, hessian @ w + gradient),
        np.zeros(len(gradient)),
        jac=True,
        method="SLSQP",
        constraints=[LinearConstraint(E, e, e), LinearConstraint(G, lower.ravel(), upper.ravel())],
        options={"ftol": 1e-13, "maxiter": 500},
    )
    run = minimised(program)
    assert run.status == loop.Status.CONVERGED and run.steps <= 20
    np.testing.assert_allclose(run.totals.cost, best.fun + program.cost[:, -1, -1].sum(), rtol=1e-8)
    np.testing.assert_allclose(run.iterate.w.ravel(), best.x, atol=1e-5)


def test_limits_that_cross_make_the_multipliers_diverge():
    assert minimised(drawn(0, room=-0.1)).status == loop.Status.DIVERGED
