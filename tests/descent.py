"""x' = u with Q = R = 1 descends from x0 onto the floor x ≥ d. Its optimum has a closed form."""

import jax.numpy as jnp
import pytest

import lqrkhs_jax as lq


def descent(d=0.5, x0=1.0, t1=2.0, A=0.0):
    return lq.Problem(lq.System(A, 1.0, Q=1.0), t1=t1, x0=x0, constraints=[lq.Bound(1.0, lower=d)])


def arrival(d, x0=1.0):
    return jnp.arccosh(x0 / d)


def least_cost(d=0.5, x0=1.0, t1=2.0):
    return x0 * jnp.sqrt(x0**2 - d**2) + d**2 * (t1 - arrival(d, x0))


def state(t, d=0.5, x0=1.0):
    return d * jnp.cosh(jnp.maximum(arrival(d, x0) - t, 0))


def near(expected, **tolerances):
    return pytest.approx(float(expected), **tolerances)
