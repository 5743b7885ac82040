"""The primal–dual interior-point method, with Mehrotra's predictor and corrector."""

import dataclasses
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int

from .._contraction import stored
from .._linalg import matvec
from .._loops import select
from . import newton
from .cones import Pieces, Stacked, product
from .lanes import Lanes
from .newton import Factor, Residual, Scaled, Totals
from .program import Iterate, Unknowns

PAUSE = 1e-3
"""The relative gap at which a trajectory has taken shape, and the iterate is still central."""
_TO_BOUNDARY = 0.8, 0.99
"""How much of the way to the boundary a blocked step goes, and a full one."""
_ALONG_A_RAY = 4


class Status(IntEnum):
    RUNNING = 0
    CONVERGED = 1
    DIVERGED = 2  # the duals grow without limit, as they do when nothing is feasible
    STALLED = 3
    EXHAUSTED = 4


class Stop(NamedTuple):
    """The relative gap and infeasibility to reach, and when to give up.

    The run has diverged once the Lagrangian is `ceiling` times the cost. The higher that is, the
    more exactly the multipliers must balance, as a proof of infeasibility needs.
    """

    gap: ArrayLike
    infeasibility: ArrayLike
    ceiling: ArrayLike
    steps: ArrayLike


class Run(NamedTuple):
    iterate: Iterate
    totals: Totals
    status: Int[Array, ""]
    steps: Int[Array, ""]
    stride: Float[Array, ""]  # the size of the last full step, relative to the iterate
    idle: Int[Array, ""]  # how many steps in a row have gained nothing


def minimise(scaled: Scaled, iterate: Iterate, stop: Stop) -> Run:
    def iteration(run: Run) -> Run:
        residual, totals = newton.residual(scaled, run.iterate)
        gained = _gains(run.totals, totals, stop.gap * yardstick(scaled, totals))
        run = run._replace(totals=totals, idle=jnp.where(gained, 0, run.idle + 1))
        run = run._replace(status=_status(scaled, run, stop))
        return lax.cond(
            run.status == Status.RUNNING, lambda: _advance(scaled, run, residual), lambda: run
        )

    unknown, zero = jnp.array(jnp.inf), jnp.zeros((), int)
    first = Run(iterate, Totals(*[unknown] * len(Totals._fields)), zero, zero, unknown, zero)
    return lax.while_loop(lambda run: run.status == Status.RUNNING, iteration, first)


def yardstick(scaled: Scaled, totals: Totals) -> Float[Array, ""]:
    """What the gap is relative to. It stays positive when the optimum is zero."""
    cancelled = 1e-2 * totals.magnitude + 1e-9 * scaled.cost + 1e7 * scaled.program.rounding
    return jnp.maximum(abs(totals.cost), cancelled)


def _status(scaled: Scaled, run: Run, stop: Stop) -> Int[Array, ""]:
    totals, program = run.totals, scaled.program
    tolerance = stop.gap * yardstick(scaled, totals)
    centred = (
        totals.gap <= tolerance if program.barrier is None else run.stride <= jnp.sqrt(stop.gap)
    )
    if program.losses:
        centred &= run.stride <= jnp.sqrt(stop.gap)
    balanced = totals.imbalance <= 100 * tolerance
    height = totals.lagrangian / (scaled.cost + totals.magnitude)
    cancels = stop.ceiling * totals.imbalance <= 100 * totals.lagrangian
    is_ray = cancels | (height > stop.ceiling**2)
    outcomes = {
        Status.CONVERGED: centred & balanced & (totals.infeasibility <= stop.infeasibility),
        Status.DIVERGED: (run.steps >= 4) & (height > stop.ceiling) & is_ray,
        Status.STALLED: (run.idle >= 8) | ~jnp.isfinite(totals.gap + totals.imbalance),
        Status.EXHAUSTED: run.steps >= stop.steps,
    }
    status = jnp.array(int(Status.RUNNING))
    for outcome, holds in reversed(outcomes.items()):
        status = jnp.where(holds, int(outcome), status)
    return status


def _gains(before: Totals, after: Totals, tolerance: ArrayLike) -> Array:
    """Progress in a measure that is already far below its tolerance does not count."""
    return (
        (after.gap < 0.97 * before.gap) & (after.gap > 1e-2 * tolerance)
        | (after.imbalance < 0.5 * before.imbalance) & (before.imbalance > tolerance)
        | (after.infeasibility < 0.97 * before.infeasibility) & (after.infeasibility > 1e-10)
        | (after.lagrangian - before.lagrangian > 0.03 * abs(before.lagrangian))
    )


def _advance(scaled: Scaled, run: Run, residual: Residual) -> Run:
    """One factorisation, then the predictor, which aims at the goal, and the corrector."""
    iterate, factor = run.iterate, newton.factorise(scaled, run.iterate)
    groups = [(lanes, lanes.cone(scaled.program.coupled).count) for lanes in scaled.lanes]
    goal = 2 * sum(
        count * lanes.barrier.sum() for lanes, count in groups if lanes.barrier is not None
    )
    excess = jnp.maximum(run.totals.gap - goal, 0)
    # Close to a barrier's goal only centring is left, which long or corrected steps would jam.
    centring = False if scaled.program.barrier is None else excess < goal

    def refine(_: int, last: tuple[Iterate, Array, Array]) -> tuple[Iterate, Array, Array]:
        bend = last[0] if centring is False else select(centring, none[0], last[0])
        step, approach, curvature = _direction(scaled, iterate, factor, residual, bend, last[2])
        length = 1 / jnp.maximum(approach, 1)
        remaining = jnp.clip(1 - length + length**2 * curvature / (excess + 1e-300), 0, 1)
        return step, approach, remaining**3 * excess / scaled.order

    none = jax.tree.map(jnp.zeros_like, iterate), jnp.zeros(()), jnp.zeros(())
    step, stride, _ = lax.fori_loop(0, 2 if groups else 1, refine, none)
    cautious, bold = _TO_BOUNDARY
    share = cautious + jnp.where(centring, 0, bold - cautious) / jnp.maximum(stride, 1)
    length = 1 / jnp.maximum(stride / share, 1)
    if scaled.program.losses:
        length, decrement = _damped(scaled, iterate.w, step.w, residual, length)
        decrement = jnp.sqrt(decrement / yardstick(scaled, run.totals))
        stride = decrement if scaled.program.barrier is None else jnp.maximum(stride, decrement)
    sound, moved = jnp.isfinite(length + jnp.sum(step.w)), newton.moved(iterate, step, length)
    return run._replace(
        iterate=select(sound, _stretched(scaled, run.totals, moved, length), iterate),
        status=jnp.where(sound, run.status, int(Status.STALLED)),
        steps=run.steps + 1,
        stride=stride,
    )


def _stretched(scaled: Scaled, totals: Totals, iterate: Iterate, length: Array) -> Iterate:
    """Lengthens multipliers that have become a ray, along which they would only creep."""
    if not scaled.lanes:  # such a run has no ceiling, so its prices would grow without end
        return iterate
    lagrangian = totals.lagrangian
    is_ray = (lagrangian > 100 * totals.magnitude + scaled.cost) & (totals.gap < 0.1 * lagrangian)
    factor = jnp.where(is_ray & (length > 0.5), _ALONG_A_RAY, 1)
    groups = zip(scaled.lanes, iterate.duals, strict=True)
    duals = tuple(factor * dual if lanes.penalty is None else dual for lanes, dual in groups)
    return Iterate(
        iterate.w, factor * iterate.costate, factor * iterate.prices, duals, iterate.cones
    )


def _direction(
    scaled: Scaled,
    iterate: Iterate,
    factor: Factor,
    residual: Residual,
    last: Iterate,
    level: Array,
) -> tuple[Iterate, Array, Array]:
    """The step towards σ z = goal + `level`, corrected for the curvature along the `last` one.

    With it come the reciprocal of its longest feasible multiple, and its dσ · dz.
    """
    coupled = scaled.program.coupled

    def aim(lanes: Lanes, block: newton.Block, lack: Array, dual: Array, cones: Stacked) -> tuple:
        cone = lanes.cone(coupled)
        target = level if lanes.barrier is None else level + lanes.barrier
        inverse = Pieces(*block.inverse)
        pieces = inverse.times(target).minus(product(Pieces(*cones), cone.lift(dual), inverse))
        stacked = pieces.stacked()
        return stacked, lack + cone.combine(Pieces(*stacked))

    def follow(
        lanes: Lanes, block: newton.Block, aim: Stacked, dual: Array, cones: Stacked
    ) -> tuple:
        lifted = lanes.cone(coupled).lift(dual)
        inverse = Pieces(*block.inverse)
        here = Pieces(*cones)
        change = Pieces(*(aim - cones)).minus(product(here, lifted, inverse))
        step = change.times(lanes.active).stacked()
        approach = stored(
            jnp.maximum(here.inverse().approach(Pieces(*step)), inverse.approach(lifted))
        )
        return step, (approach.max(), Pieces(*step).dot(lifted).sum())

    aims, lacks = scaled.map_groups(aim, factor.blocks, residual.duals, last.duals, last.cones)
    step = newton.solve(scaled, factor, residual._replace(duals=lacks))
    cones, sums = scaled.map_groups(follow, factor.blocks, aims, step.duals, iterate.cones)
    approach = jnp.max(jnp.array([0.0, *(group[0].max() for group in sums)]))
    curvature = sum((group[1].sum() for group in sums), jnp.zeros(()))
    return dataclasses.replace(step, cones=cones), approach, curvature


def _damped(
    scaled: Scaled, w: Unknowns, step: Unknowns, residual: Residual, length: Array
) -> tuple[Array, Array]:
    """Halves the step until the losses stay near their quadratic model along it.

    Slopes are compared rather than values, which a float32 loss would not resolve.
    """
    program, zero = scaled.program, jnp.zeros_like(w)

    def slope(length: Array) -> Array:
        return jnp.sum(step * program.add_loss_gradient(zero, w + length * step))

    first, bend = jax.jvp(slope, (jnp.zeros(()),), (jnp.ones(()),))
    energy = abs(bend) + 2 * jnp.sum(step * matvec(program.cost[:, :-1, :-1], step))
    allowed = jnp.maximum(energy, abs(jnp.sum(step * residual.w))) / 2

    def strays(length: Array) -> Array:
        in_domain = jnp.isfinite(program.loss(w + length * step))
        return ~(in_domain & (slope(length) - first - length * bend <= allowed)) & (length > 1e-30)

    return lax.while_loop(strays, lambda length: length / 2, length), energy
