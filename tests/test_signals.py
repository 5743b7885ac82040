"""Functions of time: jumps, spikes, varying matrices, and derivatives through closures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from descent import near
from replay import replay

import lqrkhs_jax as lq


def tracking(centre=0.37, width=1e-3, depth=0.0, step=0.0, sway=0.0, kick=0.0):
    """A ceiling with an undeclared spike and step, on [1, 2], and a drift with a declared jump."""

    def ceiling(t):
        s = t - 1 - centre
        return 1 - depth * jnp.exp(-((2 * s / width) ** 2)) - step * (s > 0)

    def gain(t):
        return 1 + sway * jnp.sin(5 * t)

    return lq.Problem(
        lq.System(lambda t: -sway * t, gain, Q=30.0, R=lambda t: gain(t) ** 2),
        t0=1.0,
        t1=2.0,
        x0=0.0,
        reference=2.0,
        drift=lq.Samples([1.0, 1.6], jnp.stack([0.0, kick]), kind="hold"),
        constraints=[lq.Bound(lambda t: 1 + sway * (t - 1), upper=ceiling)],
    )


def test_varying_matrices_and_a_drift_that_jumps():
    problem = tracking(sway=0.4, kick=-3.0)
    sol = lq.solve(problem)
    seen = replay(problem, sol)
    assert seen.violation <= 2e-8 and seen.defect <= 1e-8
    assert seen.cost == near(sol.cost, rel=1e-8)
    assert np.isclose(sol.knots, 1.6, rtol=1e-14).any()


@pytest.mark.parametrize("centre", [0.37, 0.6123, 0.9011])
@pytest.mark.parametrize("flaw", [{"depth": 0.3}, {"step": 0.3}, {"step": -0.3}])
def test_undeclared_features_never_break_the_bound(centre, flaw):
    problem = tracking(centre, **flaw)
    sol = lq.solve(problem, throw=False, intervals=128)
    assert sol.result != lq.RESULTS.infeasible
    assert sol.result == lq.RESULTS.successful or "step" in flaw
    if sol.result == lq.RESULTS.successful:
        t = 1 + centre + np.r_[np.linspace(-2e-3, 2e-3, 1000), -1e-12, 1e-12]
        assert (sol.x(t)[:, 0] <= problem.constraints[0].upper(t) + 1e-8).all()


def test_gradient_in_what_functions_close_over():
    def cost(numbers, rtol=1e-4):
        return lq.solve(
            tracking(numbers[0], 0.3, numbers[1], sway=numbers[2], kick=numbers[3]), rtol=rtol
        ).cost

    numbers, direction = jnp.array([0.5, 0.2, 0.3, -1.0]), np.array([0.5, 1.0, -0.4, 2.0])
    change = (
        cost(numbers + 1e-3 * direction, 1e-7) - cost(numbers - 1e-3 * direction, 1e-7)
    ) / 2e-3
    assert jax.grad(cost)(numbers) @ direction == near(change, rel=1e-3)
