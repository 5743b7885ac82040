"""`Ball` and `Pointwise`. Knots are padded to one length, so that tests share compiled code."""

import dense_gram
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from problems import pendulum

import lqrkhs_jax as lq

MASS, PUSH = np.eye(2, k=1), np.array([[0.0], [1.0]])
SPRING = 2 * np.pi * (MASS - MASS.T)
DENSE = np.linspace(0, 1, 4001)


def padded(knots, length=201):
    return np.pad(knots, (0, length - len(knots)), mode="edge")


def even(count, length=201):
    return padded(np.linspace(0, 1, count), length)


def below(limit, A=MASS, R=0.5, end=(0.0, -1.0)):
    """By default the problem of Bryson and Denham, whose least cost is 4 / (9 limit)."""
    ending = np.zeros((2, 2)) if end is None else np.eye(2)
    return lq.Problem(
        lq.System(A, PUSH, R=R),
        x0=np.array([0.0, 1.0]),
        constraints=[
            lq.Bound(np.array([1.0, 0.0]), upper=limit),
            lq.Waypoint(1.0, np.array(end or (0.0, 0.0)), C=ending),
        ],
    )


def solve(problem, knots, tightening):
    return lq.solve(problem, knots=knots, tightening=tightening, throw=False)


@pytest.mark.parametrize(
    "problem, centres",
    [
        (below(1 / 9), np.linspace(0, 1, 50)),
        (below(0.2), np.linspace(0, 1, 90) ** 1.4),
        (below(0.9, SPRING, end=(0.0, 0.9)), np.linspace(0, 1, 31)),
    ],
    ids=["arc", "uneven", "peak inside a stretch"],
)
def test_ball_is_the_dense_gram_program(problem, centres):
    expected = dense_gram.steer_below(problem, centres, samples=301)
    assert_allclose(solve(problem, padded(centres), lq.Ball()).cost, expected, rtol=1e-6)


def test_the_sets_nest():
    problem, counts = below(1 / 9), (51, 101, 201)
    inner = [solve(problem, even(count), lq.Ball()) for count in counts]
    outer = [solve(problem, even(count), lq.Pointwise()) for count in counts]
    costs = [solution.cost for solution in outer] + [4] + [s.cost for s in reversed(inner)]
    assert np.isfinite(costs).all() and (np.diff(costs) > -1e-7).all()
    assert costs[2] > 4 - 1e-5 and costs[4] < 4.3
    assert all(solution.x(DENSE)[:, 0].max() <= 1 / 9 for solution in inner)
    assert outer[0].x(DENSE)[:, 0].max() > 1 / 9 + 1e-8


def test_a_peak_between_knots():
    problem = below(0.8, SPRING, R=1.0, end=None)
    assert solve(problem, even(3), lq.Ball()).result == lq.RESULTS.mesh_too_coarse
    assert_allclose(solve(problem, even(3), lq.Pointwise()).x(DENSE)[:, 0].max(), 1, rtol=1e-6)
    fine = solve(problem, even(201), lq.Ball())
    assert fine.x(DENSE)[:, 0].max() <= 0.8
    assert 0.351795 < fine.cost < 0.351795 + fine.stats["gap"] * fine.cost


def test_only_a_proof_makes_a_problem_infeasible():
    stuck = below(-0.5, A=np.zeros((2, 2)))
    assert solve(stuck, even(50), lq.Ball()).result == lq.RESULTS.infeasible
    assert solve(below(1 / 9), even(4), lq.Ball()).result == lq.RESULTS.mesh_too_coarse
    assert solve(below(1 / 9, end=(0.2, 0.0)), even(50), lq.Pointwise()).result == (
        lq.RESULTS.infeasible
    )
    assert solve(below(np.nan), even(50), lq.Ball()).result == lq.RESULTS.invalid_input
    assert_allclose(solve(below(np.inf), even(50), lq.Ball()).cost, 2, rtol=1e-8)


def test_the_coefficients_generate_the_trajectory():
    problem = below(1 / 9)
    solution, kernel = solve(problem, even(60), lq.Ball()), dense_gram.VanLoan(MASS, PUSH, 0.5)
    found, t = jax.device_get(solution.expansion()), DENSE[::200]
    rebuilt = np.einsum("tmij,mj->ti", kernel(t[:, None], found.times), found.coefficients)
    assert_allclose(rebuilt + np.c_[t, t**0], solution.x(DENSE)[::200], atol=1e-5)
    assert_allclose(found.norm**2, solution.cost, rtol=1e-9)
    margins = dense_gram.margins(kernel, np.array([1.0, 0.0]), found.times[:60])
    assert_allclose(found.eta[0][:60, 0], margins, rtol=1e-8)
    # The total mass is the rate at which the cost falls as the limit rises.
    costs = [solve(below(1 / 9 + step), even(60), lq.Ball()).cost for step in (-1e-5, 1e-5)]
    assert_allclose(solution.multipliers[0].sum(), (costs[0] - costs[1]) / 2e-5, rtol=1e-3)


def test_the_published_pendulum():
    for count, speed in {200: 1.50, 400: 1.82, 800: 2.07}.items():
        solution = solve(pendulum(), even(count, 800), lq.Ball(J_ref=np.eye(3)))
        assert_allclose(solution.x(1.0)[1], speed, atol=0.01)


def test_the_default_tightening_reaches_the_pendulums_optimum():
    assert_allclose(lq.solve(pendulum()).x(1.0)[1], 2.985, atol=1e-3)


def test_margins_are_suprema_in_every_kind_of_covering():
    """One state, with Q, a drift and an anchor in mid-horizon, has a kernel in closed form."""
    own, t_ref, J_ref, drift = np.linspace(0.42, 0.9, 9), 0.5, 0.3, 0.4

    def row(t, xp=jnp):
        return 1 + 0.5 * xp.sin(40 * t)

    def ceiling(t, xp=jnp):
        return 3 + xp.cos(55 * t)

    constraints = [
        lq.Bound(row, upper=ceiling),
        lq.Bound(1.0, lower=0.2, during=(0.4, 0.9)),
        lq.Bound(1.0, upper=0.3, during=(1.0, 1.0)),
    ]
    system = lq.System(0.0, 1.0, Q=1.0)
    problem = lq.Problem(system, x0=0.2, drift=drift, reference=1.0, constraints=constraints)
    ball = lq.Ball(t_ref, J_ref, centres=[None, own, None])
    solution = lq.solve(problem, knots=np.linspace(0, 1, 41) ** 1.2, tightening=ball)
    found = jax.device_get(solution.expansion())

    def green(s, t):
        return np.cosh(np.minimum(s, t)) * np.cosh(1 - np.maximum(s, t)) / np.sinh(1)

    def kernel(s, t):
        return green(s, t) - green(s, t_ref) * green(t, t_ref) / (green(t_ref, t_ref) + 1 / J_ref)

    def sampled(centres, first, last, c, d):
        borders, at = np.r_[first, (centres[1:] + centres[:-1]) / 2, last], centres[:, None]
        t = np.linspace(borders[:-1], borders[1:], 20001, axis=1)
        spread = c(t) ** 2 * kernel(t, t) + c(at) ** 2 * kernel(at, at)
        spread -= 2 * c(t) * c(at) * kernel(t, at)
        return np.sqrt(spread.max(1)), (d(t) - c(t) * drift * t).min(1)

    eta, d = sampled(found.times, 0, 1, lambda t: row(t, np), lambda t: ceiling(t, np))
    assert_allclose([found.eta[0][:, 0], found.upper[0][:, 0]], [eta, d], rtol=1e-6)
    assert (found.eta[0][:, 0] > eta - 1e-10).all() and (found.upper[0][:, 0] < d + 1e-10).all()
    eta, d = sampled(own, 0.4, 0.9, lambda t: -(t**0), lambda t: -0.2)
    used = np.isfinite(found.lower[1][:, 0])
    assert_allclose(found.times[used], own)
    assert_allclose([found.eta[1][used, 0], -found.lower[1][used, 0]], [eta, d], rtol=1e-8)
    assert not found.eta[2].any() and np.isfinite(found.upper[2]).sum() == 1

    nodes, weights = np.polynomial.legendre.leggauss(6)
    halves = np.diff(found.times)[:, None] / 2
    t, weights = (found.times[:-1, None] + halves * (nodes + 1)).ravel(), (halves * weights).ravel()
    x, u = np.asarray(solution.x(np.r_[t, t_ref, 1]))[:, 0], np.asarray(solution.u(t))[:, 0]
    x, (anchored, final) = x[:-2], x[-2:]
    square = weights @ ((x - drift * t) ** 2 + u**2) + J_ref * (anchored - drift * t_ref) ** 2
    assert_allclose([found.norm**2, solution.cost], [square, weights @ ((x - 1) ** 2 + u**2)])
    assert_allclose(final, 0.3, rtol=1e-6)
    assert x[(t > 0.4) & (t < 0.9)].min() > 0.2


def test_ball_has_gradients_in_a_float32_batch():
    def cost(parameters):
        rate, floor = parameters
        problem = lq.Problem(lq.System(rate, 1.0), x0=1.0, constraints=[lq.Bound(1.0, lower=floor)])
        return solve(problem, np.linspace(0, 1, 40), lq.Ball()).cost

    steps = 1e-2 * np.array([[0, 0], [1, 0], [0, 0.3], [-1, 0], [0, -0.3], [0, 200], [np.nan, 0]])
    with jax.enable_x64(False):
        costs, slopes = jax.jit(jax.vmap(jax.value_and_grad(cost)))(jnp.array([-2, 0.4] + steps))
        assert costs.dtype == jnp.float32
    costs, slopes = np.asarray(costs), np.asarray(slopes)
    assert_allclose(slopes[0], (costs[1:3] - costs[3:5]) / [2e-2, 6e-3], rtol=2e-3)
    assert np.isinf(costs[5:]).all() and not slopes[5:].any()


def test_pointwise_averages_inputs_and_soft_rows():
    """A target pulls x' = u up to a limit of 1 on u, and x pays 0.5 for each unit above 0.25."""
    constraints = [lq.Bound(upper=1.0), lq.Bound(1.0, upper=0.25, penalty=0.5)]
    costs = [lq.Target(1.0, 2.0, 10.0)]
    problem = lq.Problem(lq.System(0.0, 1.0), x0=0.0, constraints=constraints, costs=costs)
    optimum = 1 + 10 + 0.5 * 0.75**2 / 2
    solution = lq.solve(problem, knots=np.linspace(0, 1, 8), tightening=lq.Pointwise())
    # x = t. Only the interval that crosses 0.25 pays less on average than it does in truth.
    assert_allclose(solution.cost, optimum - 0.5 * (2 / 7 - 0.25) ** 2 / 2, rtol=1e-5)
    assert solution.cost < optimum


@pytest.mark.parametrize(
    "make, changes, complaint",
    [
        (lq.Ball, {"constraints": [lq.Bound(upper=1.0)]}, r"constraints\[0\]` limits the input"),
        (lq.Ball, {"x0": None}, "free start"),
        (lambda: lq.Ball(t_ref=0.5), {}, "needs a positive definite `J_ref`"),
        (lambda: lq.Ball(J_ref=np.eye(3)), {}, "`J_ref` has shape"),
        (lambda: lq.Ball(centres=[[0.0, 1.0], None]), {}, "one for each of the 1 bounds"),
        (lambda: lq.Ball(centres=np.ones((2, 2))), {}, "vector of one or more times"),
    ],
)
def test_misuse_names_its_cause(make, changes, complaint):
    arguments = {"x0": 0.0, "constraints": [lq.Bound(1.0, upper=1.0)]} | changes
    with pytest.raises(ValueError, match=complaint):
        lq.solve(lq.Problem(lq.System(0.0, 1.0), **arguments), tightening=make())


def test_inward_pointing_says_where_it_fails():
    def check(C, upper, B=PUSH, **options):
        bound = lq.Bound(np.array(C, float), upper=np.array(upper, float))
        problem = lq.Problem(lq.System(MASS, B), x0=np.zeros(2), constraints=[bound])
        return lq.inward_pointing(problem, **options)

    assert check([[0, 1], [0, -1]], [1, 1])
    assert "start is not strictly inside" in check([[0, 1], [0, -1]], [1, 0]).message
    wall = check([[0, -1], [1, 0]], [1, 2])
    assert wall.rows == ((0, 1, "upper"),) and wall.x[0] == 2 and wall.x[1] >= 0
    assert check([[0, -1], [1, 0]], [1, 2], radius=1.5)
    # Each face can be left on its own, but where they meet the input trades one for the other.
    corner = check([[1, 1], [1, -1]], [1, 1])
    assert len(corner.rows) == 2
    assert_allclose(corner.x, [1, 0], atol=1e-9)
    fading = check([[0, 1], [0, -1]], [1, 1], B=lambda t: PUSH * (t - 0.3))
    assert_allclose(fading.time, 0.3)
