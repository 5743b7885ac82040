"""A float32 caller's horizon may lie far from zero, or is refused if its times arrive rounded."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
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


@pytest.fixture
def headless():
    plt.switch_backend("Agg")
    yield
    plt.close("all")


def test_a_distant_sweep_keeps_its_times_and_waypoints(headless):
    """x reaches 1 at the first waypoint, and 3 at the second, where it stays."""
    t0, s, starts = 1.7e9, np.array([1.0, 2.0]), np.array([[0.0], [-1.0]])
    stops = lq.Waypoint(t0 + s, [1.0, 3.0])
    sols = lq.solve_batch(lq.Problem(WALK, t0, t0 + 4, starts, constraints=[stops]), ["x0"])
    assert_allclose(sols.cost, [5, 8], rtol=1e-5)
    assert_allclose(sols.multipliers[0], [[[2], [-4]], [[0], [-4]]], atol=1e-4)
    assert_allclose(sols.knots[:, [0, -1]] - t0, [[0, 4], [0, 4]])

    lines = lq.plot.sweep(sols).axes[0].collections[0].get_segments()
    lines.append(lq.plot.solution(sols[0]).axes[0].lines[0].get_xydata())
    for (t, x), (x0,) in zip(map(np.transpose, lines), starts[[0, 1, 0]], strict=True):
        assert_allclose([t[0] - t0, t[-1] - t0], [0, 4])
        assert_allclose(x, np.interp(t - t0, [0, *s], [x0, 1, 3]), atol=1e-4)
    assert_allclose(plt.gcf().axes[0].lines[1].get_xydata() - [t0, 0], [[1, 1], [2, 3]])


def test_a_distant_kernel_is_drawn_at_its_own_times(headless):
    t0, s = 1.7e9, np.array([0.0, 3.0])
    (image,) = lq.plot.kernel(lq.Kernel(WALK, t0, t0 + 3), points=2).axes[0].collections
    assert_allclose(image.get_array(), np.minimum.outer(s, s))
    assert_allclose(image.get_coordinates()[1, 1] - t0, 1.5)
