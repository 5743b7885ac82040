"""Between the interior-point method and the audit: what one shows, and what the other asks for."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._conic import loop
from .._conic.loop import Run
from .._conic.newton import Scaled
from .._conic.scaling import Sizes
from .._model.standard import Model
from .audit import Audit, Dual

_SHARE = 0.05
"""Of `rtol`, for each part of the audit's error. The rest is for the mesh."""
_MOST_AT_ONCE = 1e-4


class Demands(NamedTuple):
    """Factors on the method's tolerances, where the cost is too sensitive for the usual ones."""

    gap: Float[Array, ""]
    rows: Float[Array, "sides rows"]  # of the first group
    equalities: Float[Array, ""]

    def applied(self, sizes: Sizes) -> Sizes:
        rows = (*(self.rows * size for size in sizes.rows[:1]), *sizes.rows[1:])
        return sizes._replace(rows=rows, equalities=self.equalities * sizes.equalities)


def no_demands(sizes: Sizes) -> Demands:
    one = jnp.ones(())
    return Demands(one, jnp.ones_like(sizes.rows[0]) if sizes.rows else one, one)


def dual_of(model: Model, scaled: Scaled, run: Run, sizes: Sizes) -> Dual:
    program, iterate = scaled.program, run.iterate
    rounding, costate = program.rounding_at(iterate.w), iterate.costate[:, : model.plant.n]
    values = run.totals.cost, scaled.penalties(iterate), rounding, _gap(scaled, run)
    return Dual(*values, costate, iterate.prices, sizes.reach.near)


def within_audit(sizes: Sizes, audit: Audit) -> Sizes:
    """The method's sizes, none of which may allow more than the audit does."""

    def within(own: Array, audited: Array) -> Array:
        return jnp.where(audited > 0, jnp.minimum(own, audited), own)

    rows = sizes.rows
    if audit.row_sizes.size:
        rows = (within(rows[0], audit.row_sizes), *rows[1:])
    return sizes._replace(rows=rows, equalities=within(sizes.equalities, audit.waypoint_sizes))


def demanded(
    last: Demands, audit: Audit, scaled: Scaled, run: Run, rtol: Array, is_final: Array
) -> tuple[Demands, Bool[Array, ""]]:
    """The next demands, and whether they are higher. Only a run that `is_final` can raise them."""
    allowed, is_final = _SHARE * rtol * audit.scale, is_final & audit.feasible
    gains = audit.row_gains if audit.row_gains.size else jnp.zeros(())
    errors = Demands(
        _gap(scaled, run), gains * jnp.sum(gains > 0.1 * gains.max()), audit.waypoint_gain
    )

    def raised(factor: Array, error: Array) -> Array:
        cut = jnp.maximum(0.1 * allowed / error, _MOST_AT_ONCE)
        return factor * jnp.where(is_final & (error > allowed), cut, 1)

    demands = jax.tree.map(raised, last, errors)
    is_higher = jnp.array(
        [jnp.any(new < old) for new, old in zip(demands, last, strict=True)]
    ).any()
    in_view = jnp.minimum(100 * audit.scale / loop.yardstick(scaled, run.totals), 1)
    return demands._replace(gap=jnp.minimum(demands.gap, in_view)), is_higher & (
        audit.error > 2 * allowed
    )


def _gap(scaled: Scaled, run: Run) -> Float[Array, ""]:
    """A barrier's gap is meant. The gradient's bound on the error is taken to be far from tight."""
    return run.totals.gap * (scaled.program.barrier is None) + run.totals.imbalance / 100
