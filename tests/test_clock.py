"""A float32 caller's horizon may lie far from zero, or is refused if its times arrive rounded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lqrkhs_jax as lq

WALK = lq.System(0.0, 1.0)


@pytest.fixture(autouse=True)
def single_precision():
    with jax.enable_x64(False):
        yield


def detour(t0, horizon):
    """x' = u passes through 1 and 3, a quarter and a half of the way along."""
    stops = lq.Waypoint(t0 + horizon * np.array([0.25, 0.5]), [1.0, 3.0])
    drift = lq.Samples(t0 + horizon * np.array([0, 0.5]), [0.0, 1 / horizon], kind="hold")
    return lq.Problem(WALK, t0, t0 + horizon, 0.0, drift, constraints=[stops])


@pytest.mark.parametrize(("t0", "horizon"), [(0.0, 2.0), (1.7e9, 3600.0), (-1e7 - 0.3, 0.01)])
def test_python_and_numpy_times_lose_nothing(t0, horizon):
    sol = lq.solve(detour(t0, horizon))
    assert_allclose(sol.cost, 20 / horizon, rtol=1e-5)
    t = t0 + horizon * np.array([0.125, 0.375, 1.0])
    assert_allclose(sol.x(t)[:, 0], [0.5, 2, 3.5], rtol=1e-5)
    assert_allclose(sol.multipliers[0], np.array([[8.0], [-16]]) / horizon, rtol=1e-5)
    assert np.isnan(sol.x(t + 1.01 * horizon)).all()
    assert_allclose((sol.knots - t0)[np.array([0, -1])], [0, horizon], atol=1e-6 * horizon)


@pytest.mark.parametrize("t0", [1.7e9, 1e5])
def test_times_that_arrive_too_coarse_are_refused(t0):
    problem = jax.tree.map(jnp.asarray, detour(t0, 1.0))
    with pytest.raises(ValueError, match="subtract `t0` from every time"):
        lq.solve(problem)


def test_the_kernel_and_the_likelihood_share_the_clock():
    t0, s = 1.7e9, np.array([0.5, 2.0])
    assert_allclose(lq.Kernel(WALK, t0, t0 + 3).gram(t0 + s)[..., 0, 0], np.minimum.outer(s, s))
    seen = lq.Problem(WALK, t0, t0 + 3, 0.0, costs=[lq.Target(t0 + 2, 1.0, 1.0)])
    assert_allclose(lq.log_likelihood(seen), -(1 / 3 + np.log(6 * np.pi)) / 2, rtol=1e-6)
