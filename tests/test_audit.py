"""The audit and the check of a proof, on trajectories and multipliers that are written by hand."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lqrkhs_jax as lq
from lqrkhs_jax._conic.scaling import Reach, Sizes
from lqrkhs_jax._model.standard import standardise
from lqrkhs_jax._tightening import proof
from lqrkhs_jax._tightening.audit import Dual, HardRows, Trajectory, audit, conclusion

KNOTS = np.linspace(0, 1, 5)


@jax.jit
def concluded(unit, defect, miss, broken, cost, gap):
    """x' = u goes straight from 0 to one `unit`, for the price of its square, but for the flaws."""
    constraints = [lq.Waypoint(1.0, unit), lq.Bound(upper=2 * unit)]
    model = standardise(lq.Problem(lq.System(0.0, 1.0), x0=0.0, constraints=constraints))
    x, one = unit * KNOTS[:, None], jnp.ones((1, 1))
    ends = x[1:] + unit * jnp.array([0, defect, 0, miss])[:, None]
    dips = jnp.full((4, 1, 1), broken * unit)
    rows = HardRows(np.array([[0.0, 1.0]]), 2 * unit * one, 2 * unit * one, dips, dips, 0 * dips)
    seen = Trajectory(x[:-1], ends, jnp.full(2, unit), cost * unit**2, rows)
    price = jnp.array([-2 * unit])
    dual = Dual(unit**2, 0.0, 0.0, gap * unit**2, jnp.tile(price, (4, 1)), price, jnp.ones(1))
    found = audit(model, jnp.asarray(KNOTS), seen, dual, jnp.array(1e-4))
    return conclusion(found.feasible, found.error / found.scale, 1e-4, lq.RESULTS.stalled)


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize(
    ("flaw", "result"),
    [
        ({}, "successful"),
        ({"defect": 5e-9, "miss": 5e-9, "broken": 1e-8, "gap": 5e-5}, "successful"),
        ({"defect": 2e-8}, "stalled"),
        ({"miss": -2e-8}, "stalled"),
        ({"broken": 3e-8}, "stalled"),
        ({"cost": np.inf}, "stalled"),
        ({"cost": np.nan}, "stalled"),
        ({"cost": 1.0002}, "inaccurate"),
        ({"cost": 0.9998}, "inaccurate"),
        ({"gap": 2e-4}, "inaccurate"),
    ],
)
def test_each_flaw_is_seen_in_any_unit(flaw, result, unit):
    sound = {"defect": 0.0, "miss": 0.0, "broken": 0.0, "cost": 1.0, "gap": 0.0}
    assert concluded(unit, **sound | flaw) == getattr(lq.RESULTS, result)


@pytest.mark.parametrize(
    ("peak", "broken", "feasible"), [(1e-4, 1e-13, True), (1e-4, 1e-10, False), (1e-7, 1e-11, True)]
)
def test_a_row_rests_only_beside_its_terms_along_the_trajectory(peak, broken, feasible):
    """Its terms are near 1. A distant limit, which names 1000 for them, must not loosen it."""
    constraints = [lq.Bound(upper=1e3), lq.Bound(1.0, lower=0.0, D=1.0)]
    model = standardise(lq.Problem(lq.System(0.0, 1.0), x0=0.0, constraints=constraints))
    x, dips, none = KNOTS[:, None], jnp.full((4, 1, 1), broken), jnp.zeros(0)
    rows = HardRows(np.ones((1, 2)), jnp.full((1, 1), peak), np.zeros((1, 1)), dips, dips, 0 * dips)
    seen = Trajectory(x[:-1], x[1:], jnp.ones(2), 1.0, rows)
    dual = Dual(1.0, 0.0, 0.0, 0.0, jnp.zeros((4, 1)), none, none)
    assert jax.jit(audit)(model, KNOTS, seen, dual, 1e-4).feasible == feasible


@pytest.mark.parametrize(
    ("ray", "is_proof"),
    [
        ((1.0, 0.0, 0.0), True),
        ((1e20, 1e20, 0.0), True),
        ((1e6, 1e6, 0.0), False),  # an effort of a million times the typical one might do
        ((1.0, 0.0, 1e-2), False),  # the multipliers do not balance
        ((1.0, 0.0, 0.0, 1e-4), False),  # inputs that the mesh lacks might do
        ((0.0, 0.0, 0.0), False),
        ((np.nan, 0.0, 0.0), False),
    ],
)
def test_large_multipliers_alone_prove_nothing(ray, is_proof):
    none = jnp.zeros(0)
    sizes = Sizes(jnp.ones(()), (), none, Reach(none, none, jnp.ones(())))
    assert proof.is_proof(proof.Evidence(*ray), jnp.ones(()), sizes) == is_proof
