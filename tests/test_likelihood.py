"""`log_likelihood` against the dense Gaussian formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, expm, solve_continuous_lyapunov
from scipy.stats import multivariate_normal, norm

import lqrkhs_jax as lq

A = np.array([[-0.3, 1.0], [-2.0, -0.5]])
B = np.array([[0.3], [1.0]])
X0 = np.array([1.0, -0.5])


def random_targets(seed):
    rng = np.random.default_rng(seed)
    ts = rng.uniform(0, 3, 8)
    ts[3], ts[5] = ts[0], 0.0
    values, roots = rng.normal(size=(8, 2)), rng.normal(size=(8, 2, 3))
    values[1, 0] = values[2, 1] = values[4] = np.nan
    return [
        lq.Target(ts, values, roots @ roots.swapaxes(1, 2), C=rng.normal(size=(2, 2))),
        lq.Target(ts[:2], rng.normal(size=(2, 1)), np.full((2, 1, 1), 4.0), C=[[1.0, 2.0]]),
    ]


def dense(targets, x0, slope):
    """With R = 2 and the drift `slope` × t."""
    events = [(t, target.C) for target in targets for t in target.t]
    steady = solve_continuous_lyapunov(A, -B @ B.T / 2)

    def kernel(s, t):
        if s < t:
            return kernel(t, s).T
        return expm(A * (s - t)) @ (steady - expm(A * t) @ steady @ expm(A * t).T)

    covariance = np.block([[C @ kernel(s, t) @ D.T for t, D in events] for s, C in events])
    covariance += block_diag(*(np.linalg.inv(w) for target in targets for w in target.weight))
    generator = block_diag(A, [[0, 1], [0, 0]])
    generator[:2, 2] = slope
    mean = np.vstack([C @ expm(generator * t)[:2] for t, C in events])
    values = np.concatenate([target.value.ravel() for target in targets]) - mean[:, 3]
    seen = ~np.isnan(values)
    values, design, covariance = values[seen], mean[seen, :2], covariance[np.ix_(seen, seen)]
    if x0 is not None:
        return multivariate_normal.logpdf(values, design @ x0, covariance)
    whitened = np.linalg.solve(covariance, design).T
    best = np.linalg.solve(whitened @ design, whitened @ values)
    volume = np.linalg.slogdet(whitened @ design / (2 * np.pi))[1] / 2
    return multivariate_normal.logpdf(values, design @ best, covariance) - volume


def likelihood(targets, x0, slope):
    drift = lq.Samples([0.0, 1.1, 3.0], jnp.outer(jnp.array([0.0, 1.1, 3.0]), slope))
    system = lq.System(A, B, R=2.0)
    return lq.log_likelihood(lq.Problem(system, 0.0, 3.0, x0, drift, costs=targets))


@pytest.mark.parametrize("x0", [X0, None])
def test_matches_the_dense_formula(x0):
    for seed in range(4):
        arguments = random_targets(seed), x0, np.array([0.5, -1.0])
        assert_allclose(likelihood(*arguments), dense(*arguments), rtol=1e-10)


def scalar_model(parameters, ts, values):
    rate, noise, weight, delay = parameters
    target = lq.Target(ts + delay, values, weight)
    return lq.log_likelihood(lq.Problem(lq.System(rate, noise), 0.0, 4.0, 0.5, costs=[target]))


def test_derivatives_to_second_order():
    data = np.array([0.5, 2.0, 0.5, 1.0, 3.0]), np.array([0.2, -1.0, 0.4, np.nan, 0.3])

    @jax.jit
    def derivatives(point, direction):
        return jax.jvp(lambda p: jax.value_and_grad(scalar_model)(p, *data), (point,), (direction,))

    point = np.array([-1.5, 0.75, 4.0, 0.125])
    for direction in np.eye(4):
        ahead, behind = (derivatives(point + h * direction, direction)[0] for h in (1e-5, -1e-5))
        (_, gradient), (_, curvature) = derivatives(point, direction)
        assert_allclose(gradient @ direction, (ahead[0] - behind[0]) / 2e-5, atol=1e-8)
        assert_allclose(curvature, (ahead[1] - behind[1]) / 2e-5, atol=1e-8)


def test_a_hundred_thousand_observations_of_a_stiff_plant():
    # The state forgets everything between observations, which are therefore independent.
    rng = np.random.default_rng(0)
    ts = np.cumsum(rng.uniform(0.5, 1.5, 100_000))
    inputs, values = rng.normal(size=(2, len(ts)))
    drift = lq.Samples(np.append(0, ts[:-1]), 1e6 * inputs, kind="hold")
    costs = [lq.Target(ts, values, 4.0)]
    problem = lq.Problem(lq.System(-1e6, 1e3), 0.0, ts[-1], 0.0, drift, costs=costs)
    exact = norm.logpdf(values, inputs, np.sqrt(0.5 + 0.25)).sum()
    assert_allclose(lq.log_likelihood(problem), exact, rtol=1e-10)


SEEN = lq.Target([0.5], [[1.0, 0.0]], np.eye(2))


@pytest.mark.parametrize(
    "Q, options, message",
    [
        (None, {"costs": [SEEN], "constraints": [lq.Bound(upper=1.0)]}, "no `constraints`"),
        (None, {"costs": [SEEN, lq.Loss(1.0, jnp.sum)]}, r"`costs\[1\]` is a loss"),
        (1.0, {"costs": [SEEN]}, "no `Q`"),
        (None, {}, "needs observations"),
        (None, {"costs": [lq.Target([0.5], [[1.0, 0.0]], np.ones((2, 2)))]}, "inverse covariance"),
        (None, {"costs": [lq.Target([0.5], [[1.0, np.nan]], np.eye(2))]}, "free start"),
    ],
)
def test_refuses_what_it_cannot_mean(Q, options, message):
    with pytest.raises(ValueError, match=message):
        lq.log_likelihood(lq.Problem(lq.System(A, B, Q), **options))


def test_an_unstable_plant_across_a_long_gap():
    def seen_twice(V, gap):
        target = lq.Target(np.full(2, gap), np.array([[1.0, 0], [0, 0]]) @ V.T, 1.0)
        system = lq.System(V @ np.diag([1.0, -1]) @ V.T, np.eye(2))
        return lq.log_likelihood(lq.Problem(system, t1=gap, x0=np.zeros(2), costs=[target]))

    def exact(gap):
        """The sum and the difference of the two values are independent."""
        spreads = np.sqrt([np.exp(2 * gap), 2 - np.exp(-2 * gap), 1, 1])
        return norm.logpdf(np.array([1, 0, 1, 0]) / np.sqrt(2), scale=spreads).sum()

    turn = np.array([[0.8, 0.6], [-0.6, 0.8]])
    assert_allclose(seen_twice(np.eye(2), 20.0), exact(20.0), rtol=1e-10)
    assert_allclose(seen_twice(turn, 10.0), exact(10.0), rtol=1e-7)
    with pytest.raises(ValueError, match="Rounding swamps"):
        seen_twice(turn, 20.0)


def test_a_float32_caller_far_from_zero():
    t0, ts, values = 1.7e9, np.array([0.5, 1.25]), np.array([0.3, -0.2])
    with jax.enable_x64(False):
        target, drift = lq.Target(t0 + ts, values, 1.0), lq.Samples(t0 + ts, [0.0, 2.0])
        problem = lq.Problem(lq.System(0.0, 1.0), t0, t0 + 2, 0.0, drift, costs=[target])
        found = lq.log_likelihood(problem)
    exact = multivariate_normal.logpdf(values, [0, 0.75], np.minimum.outer(ts, ts) + np.eye(2))
    assert_allclose(found, exact, rtol=1e-6)
