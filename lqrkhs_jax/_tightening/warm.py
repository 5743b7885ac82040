"""What one solve hands to the next."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._conic import start
from .._conic.lanes import PerRow, pack, unpack
from .._conic.loop import Run
from .._conic.newton import Scaled
from .._conic.program import Iterate
from .._mesh import Knots, count, search


class State(eqx.Module):
    """The duals at a well-centred iterate, with their times. A `level` of zero starts cold."""

    knots: Knots
    duals: tuple[PerRow, ...]
    level: Float[Array, ""]


def remember(knots: Knots, scaled: Scaled, run: Run) -> State:
    duals = tuple(map(unpack, run.iterate.duals, (rows.active for rows in scaled.program.rows)))
    return State(knots, duals, run.totals.gap / scaled.order)


def resume(state: State | None, knots: Knots, scaled: Scaled, found: start.Survey) -> Iterate:
    """Each interval takes the duals of the old one that holds its middle, or else the nearest."""
    if state is None:
        return start.cold(scaled, found)
    if [d.shape[1:] for d in state.duals] != [rows.limit.shape[1:] for rows in scaled.program.rows]:
        raise ValueError(
            "`warm_start` comes from a problem with other bounds or another tightening. Pass the "
            "`state` of a like solve, or `initial_state(problem, knots)`."
        )
    widths = jnp.diff(knots)
    source = jnp.clip(search(state.knots, knots[:-1] + widths / 2) - 1, 0, count(state.knots) - 1)
    ratio = (widths / jnp.diff(state.knots)[source])[:, None, None, None]
    duals = tuple(pack(ratio * dual[source]) for dual in state.duals)
    usable = jnp.isfinite(state.level + sum(dual.sum() for dual in duals))
    return start.warm(scaled, found, duals, jnp.where(usable, state.level, 0))
