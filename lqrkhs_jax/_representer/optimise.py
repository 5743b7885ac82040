"""Runs the interior-point method on a program with exact stages, and judges how it ended."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._conic import loop, start
from .._conic.implicit import Optimum
from .._conic.lanes import PerRow
from .._conic.loop import Status
from .._conic.program import Iterate, Program
from .._conic.scaling import Sizes, equality_reach, equality_size, row_size, scale
from .._linalg import spectral_radius
from .._loops import select
from .._model.standard import Model
from .._results import RESULTS, first_of
from .._tightening import conflict, warm
from .._tightening.assembly import is_convex
from .._tightening.base import Outcome, Request

_PHASES = 3
_RESTARTS = 6
_LOOK = 20
"""Without rows, the steps between looks at whether the waypoints are coming nearer."""
_MOST_GROWTH = 1e4
"""Of any mode within one interval. W loses its square in relative accuracy."""


class _Phase(NamedTuple):
    number: Int[Array, ""]
    iterate: Iterate
    used: Sizes
    sizes: Sizes  # along the iterate
    state: warm.State
    steps: Int[Array, ""]
    status: Int[Array, ""]
    cost: Float[Array, ""]
    gap: Float[Array, ""]  # relative
    impossible: Bool[Array, ""]
    done: Bool[Array, ""]


def optimise(
    model: Model, request: Request, program: Program, found: start.Survey, doomed: Array | bool
) -> Outcome:
    """`infeasible` means that `program` is. No step is taken if it is known to be `doomed`.

    The method pauses once the trajectory has taken shape, to measure the sizes on which its
    tolerances rest. Without rows it goes straight on, and resumes only to tell an unreachable
    waypoint from a hard one.
    """
    knots, tolerance, has_rows = request.knots, model.tolerance, bool(program.rows)
    n, finite = model.plant.n, program.is_finite
    closed_loop = program.dynamics[:, :n, -program.n - 1 :][..., :n]
    steady = spectral_radius(closed_loop).max() <= _MOST_GROWTH
    goal = jnp.minimum(1e-8, request.rtol / 100) if has_rows else tolerance / 100

    def leeway(sizes: Sizes) -> tuple[PerRow, ...]:
        """Part of the tolerance is spent so that a linear row with no room has an interior."""
        return tuple(
            jnp.full(rows.limit.shape, -0.1 * tolerance * (rows.limit.shape[-1] == 1))
            * size[..., None]
            for rows, size in zip(program.rows, sizes.rows, strict=True)
        )

    def misses(iterate: Iterate) -> Float[Array, " equalities"]:
        if program.equalities is None:
            return jnp.zeros(0)
        return program.equalities(iterate.w)[:, 0] / found.sizes.equalities

    def phase(last: _Phase) -> _Phase:
        first, scaled = last.number == 0, scale(program, last.sizes, leeway(last.sizes))
        pausing = first & has_rows
        left = jnp.where(doomed | ~finite | ~request.valid, 0, request.max_steps - last.steps)
        stop = loop.Stop(
            gap=jnp.where(pausing, loop.PAUSE, goal),
            infeasibility=jnp.where(pausing, loop.PAUSE, tolerance / (10 if has_rows else 1e3)),
            ceiling=1e7 if has_rows else jnp.inf,
            steps=left if has_rows else jnp.minimum(left, _LOOK),
        )
        run = loop.minimise(scaled, last.iterate, stop)
        iterate, totals = run.iterate, run.totals
        gap = totals.gap * (program.barrier is None) + totals.imbalance / 100
        gap /= loop.yardstick(scaled, totals)
        # A run that stalls close to its goal has still found a good answer.
        nearly = (run.status == Status.STALLED) & (totals.infeasibility <= tolerance / 2)
        nearly &= (gap <= request.rtol / 10) & ((program.barrier is None) | (run.stride < 0.1))
        status = jnp.where(nearly, int(Status.CONVERGED), run.status)
        converged = status == Status.CONVERGED

        sizes = _measured(program, iterate, totals.magnitude, found.sizes)
        if has_rows:
            # By Cauchy and Schwarz, a feasible cost would be over 1e10 times the typical one.
            work = totals.lagrangian - totals.cost - 2 * totals.magnitude
            impossible = work > 2e5 * (scaled.cost + totals.magnitude) + 1e4 * totals.imbalance
            pairs = zip(sizes.rows, last.sizes.rows, strict=True)
            shrunk = jnp.array([(2 * new < old).any() for new, old in pairs]).any()
            done = ~converged | ~first & ~shrunk | (last.number + 1 >= _PHASES)
        else:
            # The prices went on rising, and the trajectory did not respond.
            miss, change = abs(misses(iterate)), abs(misses(iterate) - misses(last.iterate))
            impossible = jnp.max(change, initial=0) < 1e-3 * jnp.max(miss, initial=0)
            impossible &= ~first & (run.steps > 1) & (totals.infeasibility > tolerance)
            done = converged | impossible | (run.steps >= left)
            done |= (status != Status.EXHAUSTED) & (last.number + 1 >= _PHASES)
        if program.barrier is not None:
            # Centring jams a piece against its cone in about one of a hundred solves with `Ball`.
            # A start from the same duals frees it.
            jammed = (status == Status.STALLED) & (last.number + 1 < _RESTARTS)
            level = totals.gap / scaled.order
            here = found._replace(w=iterate.w, repair=found.repair + level)
            fresh = start.warm(scaled, here, iterate.duals, level)
            iterate, done = select(jammed, fresh, iterate), done & ~jammed
        return _Phase(
            number=last.number + 1,
            iterate=iterate,
            used=last.sizes,
            sizes=sizes,
            state=select(first, warm.remember(knots, scaled, run), last.state),
            steps=last.steps + run.steps,
            status=status,
            cost=totals.cost,
            gap=gap,
            impossible=impossible & ~converged,
            done=done,
        )

    sizes = _measured(program, None, found.sizes.cost, found.sizes)
    scaled = scale(program, sizes, leeway(sizes))
    iterate = warm.resume(request.warm_start, knots, scaled, found)
    count, zero, no = jnp.array(0), jnp.zeros(()), jnp.array(False)
    state = warm.State(knots, tuple(jnp.zeros_like(rows.limit) for rows in program.rows), zero)
    last = _Phase(count, iterate, sizes, sizes, state, count, count, zero, zero, no, no)
    last = lax.while_loop(lambda phase: ~phase.done, phase, last)

    converged = last.status == Status.CONVERGED
    unique = jnp.array(True)
    if model.x0 is None:
        unique = start.is_unique(scaled, found, last.iterate)
    result = first_of(
        (~jnp.asarray(request.valid), RESULTS.invalid_input),
        (jnp.asarray(doomed), RESULTS.infeasible),
        (~steady & _overflows(model, program, finite), RESULTS.mesh_too_coarse),
        (~finite | ~is_convex(model, program, last.iterate.w), RESULTS.invalid_input),
        (last.impossible, RESULTS.infeasible),
        (converged & ~unique, RESULTS.not_unique),
        (converged, RESULTS.successful),
        (last.status == Status.EXHAUSTED, RESULTS.max_steps_reached),
        otherwise=RESULTS.stalled,
    )
    optimum = Optimum(last.iterate, last.cost, last.used, leeway(last.used))
    return Outcome(knots, optimum, result, last.steps, last.gap, last.state, conflict.none(model))


def _measured(program: Program, iterate: Iterate | None, cost: Array, first: Sizes) -> Sizes:
    """The sizes along `iterate`, kept from vanishing by the `first` ones."""
    rows, equalities = first.rows, first.equalities
    if iterate is not None:
        # A cone's first coefficient is its radius.
        rows = tuple(
            jnp.maximum(row_size(group, group.values(iterate.w)[..., :1]), 1e-6 * size)
            for group, size in zip(program.rows, rows, strict=True)
        )
        equalities = jnp.maximum(equality_size(program, iterate.w), 1e-6 * equalities)
    cost = jnp.maximum(cost, 1e-6 * first.cost)
    if not program.rows:
        # A waypoint that is nearly met for free must still be stiff against the input.
        effort = jnp.max(equalities**2 / equality_reach(program), initial=0)
        cost = jnp.clip(effort, cost, 1e8 * cost)
    return Sizes(cost, rows, equalities)


def _overflows(model: Model, program: Program, finite: Array) -> Bool[Array, ""]:
    """Tells growth from a function that gives NaN, which spoils an interval without any."""
    return finite | (abs(program.dynamics[:, : model.plant.n]) > 1e100).any()
