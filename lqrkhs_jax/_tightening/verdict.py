"""Sums up an inspection: how far an iterate is from the optimum, and what its duals prove."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .. import _mesh
from .._conic import loop
from .._conic.lanes import PerRow, unpack
from .._conic.loop import Run, Status
from .._conic.newton import Scaled
from .._linalg import matvec
from .._mesh import Knots
from .._model.standard import Model
from . import flows
from .inspection import Report
from .rows import groups


class Verdict(NamedTuple):
    """What an inspection says of an iterate."""

    cost: Float[Array, ""]
    yardstick: Float[Array, ""]  # what errors in the cost are relative to
    errors: Float[Array, " intervals"]  # the cost that finer intervals might save
    unresolved: Float[Array, " intervals"]  # the error in the flow, over what is allowed
    dips: Float[Array, " intervals"]  # how far a bound may be broken, over what is allowed
    lower_bound: Float[Array, ""]  # on the true optimum, if relaxed
    impossible: Bool[Array, ""]  # proved, if relaxed


def _jumps(model: Model, knots: Knots, w: Array) -> Float[Array, " intervals"]:
    """What the input's jumps suggest. They give away an arc whose end is locked to a knot."""
    widths, ends = jnp.diff(knots), flows.inputs(model.plant, jnp.array([[0.0, 1.0]]), w)
    jump, inner = ends[1:, 0] - ends[:-1, 1], knots[1:-1]
    natural = _mesh.is_named(model, knots)[1:-1] | (inner == knots[-1])
    sizes = jnp.pad(jnp.where(natural, 0, jnp.sum(jump * matvec(model.plant.R(inner), jump), 1)), 1)
    return widths * (sizes[1:] + sizes[:-1]) / 10


def _end_atoms(dual: PerRow) -> PerRow:
    """The part of a row's mass that can only lie at the very ends of its interval."""
    y = jnp.stack([dual[..., :3], dual[..., :-4:-1]])
    return jnp.maximum(y[..., 0] - 0.4 * y[..., 1] ** 2 / (y[..., 2] + 1e-300), 0).sum(0)


def judge(
    model: Model,
    knots: Knots,
    intervals: flows.Intervals,
    scaled: Scaled,
    run: Run,
    report: Report,
    duals: tuple[PerRow, ...],
    margins: tuple[PerRow, ...],
    dips: list[PerRow],
    events: Float[Array, ""],
    kicks: Float[Array, "intervals n"],
) -> Verdict:
    program, totals, gradient = scaled.program, run.totals, report.stationarity
    yardstick, zero = loop.yardstick(scaled, totals), jnp.zeros_like(report.cost)
    looseness, waste, paid, worst, work = zero, zero, zero, zero, zero
    per_group = program.rows, report.rows, duals, margins, dips, scaled.shortfalls(run.iterate)
    for group, rows, row, dual, margin, dip, shortfall in zip(
        groups(model), *per_group, strict=True
    ):
        # A slow state may well touch its limit just at a knot, and then nothing is lost.
        on_state = ~group.involves("D", flows.whole(intervals).times) & (not group.soft)
        exact = (on_state & (intervals.stiffness <= 1)[:, None])[:, None]
        mass = dual.sum(-1)
        products = jnp.sum(dual * rows.slack(run.iterate.w), -1)
        work += products.sum((1, 2))
        looseness += jnp.sum((mass - exact * _end_atoms(dual)) * row.clearance, (1, 2))
        # A margin holds the slack away from zero, and so may the cones, which are not exact.
        unused = -mass * row.nearest - 2 * jnp.maximum(products, 0)
        waste += jnp.maximum(jnp.sum(dual * jnp.maximum(margin, 0), -1), unused).sum((1, 2))
        worst = jnp.maximum(worst, dip.max((1, 2)))
        if rows.penalty is not None and shortfall is not None:
            price = rows.active * rows.penalty[:, None]
            full, bill = price * dual.shape[-1], price * unpack(shortfall, dual).sum(-1)
            looseness += jnp.sum((full - mass) * row.violation, (1, 2))
            waste += jnp.sum(abs(bill - full * row.violation) + mass * row.need, (1, 2))
            paid += bill.sum((1, 2))
    # On a boundary arc the duals are not unique, and their gradient overstates what can be saved.
    likely = gradient.saving + gradient.price
    certain = jnp.maximum(jnp.sqrt(abs(likely)) - 3 * jnp.sqrt(gradient.doubtful), 0) ** 2
    # An event makes the costate jump. On a stiff plant the input may answer in a layer just before.
    certain = jnp.where((kicks != 0).any(1) & (intervals.stiffness > 1), likely, certain)
    roughness = gradient.last_mode + _jumps(model, knots, run.iterate.w)
    errors = jnp.clip(looseness + roughness, certain, likely)
    # An iterate that stopped early has a gap in each interval, which is no fault of the mesh.
    own_gap = jnp.where(run.status == Status.DIVERGED, 0, jnp.clip(work + paid, 0, totals.gap))
    errors = jnp.maximum(errors - 2 * own_gap, 0)

    size = report.state_size.max(0)
    allowed = 3 * model.tolerance * size + 1e-300
    unresolved = jnp.maximum(
        (report.state_error / allowed).max(1),
        report.cost_error / (10 * model.tolerance * yardstick),
    )

    # A tenth of the change allows for the quadrature of multipliers that have kinks.
    change = gradient.replaced - gradient.price
    lagrangian = totals.lagrangian + jnp.sum(change - 0.1 * abs(change))
    saving, typical = gradient.saving.sum(), scaled.cost + totals.magnitude
    # Any feasible cost c has 2 √c (√magnitude + √saving) ≥ the duals' work, by Cauchy and Schwarz.
    ray = lagrangian - totals.cost - 2 * totals.magnitude
    impossible = ray > 2 * (jnp.sqrt(typical) + jnp.sqrt(saving)) * jnp.sqrt(1e10 * typical)
    impossible &= (1e4 * totals.imbalance <= ray) & (unresolved.max() <= 1e2)
    return Verdict(
        report.cost.sum() + events + paid.sum(),
        yardstick,
        errors + waste,
        unresolved,
        worst,
        lagrangian - saving - totals.imbalance,
        impossible,
    )
