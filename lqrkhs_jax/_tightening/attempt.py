"""One solve of the `Cones` tightening, or of its relaxation, on one mesh.

The slack differs from its polynomial by a remainder, which margins must cover. The interior-point
method pauses once the trajectory has taken shape, the margins are set from it, and the method goes
on. Its answer is then inspected, and if a bound could be broken it resumes with larger margins.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .. import _mesh
from .._conic import loop, start
from .._conic.implicit import Optimum
from .._conic.lanes import PerRow, unpack
from .._conic.loop import PAUSE, Run, Status
from .._conic.newton import Scaled
from .._conic.program import Iterate, Program, Rows
from .._conic.scaling import Sizes, equality_size, rescaled, row_size, scale
from .._device import on_cpu
from .._loops import map_stages, select
from .._mesh import Knots
from .._model.standard import Model
from . import conflict, flows, warm
from .assembly import assemble, barrier, event_cost, event_forces, is_convex, knot_states
from .base import Request
from .inspection import Report, RowReport, inspect
from .margins import NEGLIGIBLE, Margin, in_coefficients, leeways, raised
from .probes import probe
from .stationarity import Point, Slack
from .transcription import coverage, transcribe
from .verdict import Verdict, judge

_MOST_PHASES = 5


class Attempt(NamedTuple):
    optimum: Optimum
    verdict: Verdict
    status: Int[Array, ""]
    steps: Int[Array, ""]
    gap: Float[Array, ""]  # of the interior-point method, in units of cost
    feasible: Bool[Array, ""]
    unique: Bool[Array, ""]
    valid: Bool[Array, ""]  # whether the data are finite, and the losses convex
    state: warm.State
    evident: conflict.Conflict
    stiffness: Float[Array, " intervals"]  # zero where the plant is slow


class _Phase(NamedTuple):
    """What the next phase starts from, and then what the last one found."""

    number: Int[Array, ""]
    paused: Iterate
    sizes: Sizes
    margins: tuple[Margin, ...]
    lowerings: tuple[PerRow, ...]  # the margins in coefficients
    state: warm.State
    optimum: Optimum
    verdict: Verdict
    status: Int[Array, ""]
    steps: Int[Array, ""]
    gap: Float[Array, ""]
    feasible: Bool[Array, ""]
    done: Bool[Array, ""]


def attempt(model: Model, request: Request, relaxed: Array | bool, goal: Array | None) -> Attempt:
    """It gives up early on a mesh whose error is clearly above `goal`, relative to the cost."""
    knots, tolerance = request.knots, model.tolerance
    live = _mesh.live(knots) if on_cpu() else None
    intervals = flows.between(model, knots, live)
    misfits = probe(model, intervals, live)
    covers = map_stages(functools.partial(coverage, model), live, intervals)
    stages = transcribe(model, intervals, covers, live, relaxed)
    weights = barrier(knots, request.smoothing)
    program = dataclasses.replace(
        assemble(model, knots, stages), coupled=~jnp.asarray(relaxed), barrier=weights, live=live
    )
    found = start.survey(program)
    evident = conflict.evident(model, found.sizes)
    finite = program.is_finite
    natural = _natural_sizes(program, found)
    bare = tuple(Margin(*[jnp.zeros(rows.active.shape)] * 2) for rows in program.rows)
    refinable = False if goal is None else goal < jnp.inf
    eased = leeways(program, found.sizes, tolerance)

    def lowered(margins: tuple[Margin, ...], sizes: Sizes) -> tuple[PerRow, ...]:
        return tuple(map(functools.partial(in_coefficients, intervals), margins, eased, sizes.rows))

    unlowered = lowered(bare, found.sizes)
    cold = scale(program, found.sizes, unlowered)

    def phase(last: _Phase) -> _Phase:
        first, total = last.number == 0, last.lowerings
        scaled = rescaled(cold, last.sizes, total)
        final_gap = jnp.minimum(1e-7, request.rtol / 100)
        stop = loop.Stop(
            gap=jnp.where(relaxed, request.rtol / 10, jnp.where(first, PAUSE, final_gap)),
            infeasibility=jnp.where(relaxed, 1e-6, jnp.where(first, PAUSE, tolerance / 10)),
            ceiling=jnp.where(relaxed, 1e7, jnp.where(refinable, 1e2, 1e4)),
            steps=jnp.where(evident.found | ~finite, 0, request.max_steps - last.steps),
        )
        run = loop.minimise(scaled, last.paused, stop)
        iterate, duals = run.iterate, tuple(map(unpack, run.iterate.duals, total))
        x = knot_states(model, stages, iterate.w)
        later = jnp.pad(iterate.costate[1:, : model.plant.n], ((0, 1), (0, 0)))
        kicks = event_forces(model, knots, x, iterate.prices)[1:]
        slacks = tuple(
            _slack(*group, run, tolerance)
            for group in zip(program.rows, total, last.sizes.rows, duals, strict=True)
        )
        point = Point(iterate.w, later + kicks, slacks)
        judged = jnp.asarray(relaxed) | (request.most is not None)
        report = inspect(model, intervals, covers, misfits, point, live, relaxed, judged)

        sizes = _sizes(scaled, run, report, natural)
        dips = [
            _dips(*row) / tolerance
            for row in zip(program.rows, report.rows, sizes.rows, strict=True)
        ]
        # A row that has dwindled has no room for the margins of the trajectory that it was.
        afresh = [
            first | (4 * new < old) for new, old in zip(sizes.rows, last.sizes.rows, strict=True)
        ]
        rows = zip(program.rows, last.margins, report.rows, dips, sizes.rows, afresh, strict=True)
        margins = tuple(raised(*row, tolerance=tolerance) for row in rows)
        gap = run.totals.gap + run.totals.imbalance / 100
        nearly = (run.status == Status.STALLED) & (run.totals.infeasibility <= tolerance / 2)
        close = gap <= request.rtol / 10 * loop.yardstick(scaled, run.totals)
        # A run that stalls close to its goal has still found a good answer.
        nearly &= close | (weights is not None) & (run.stride < 0.1)
        converged = (run.status == Status.CONVERGED) | nearly
        # The rough trajectory at the pause may ask for margins where the optimum has no room.
        jammed = (last.number == 1) & (run.status == Status.STALLED) & ~converged
        sizes, margins = select(jammed, (last.sizes, bare), (sizes, margins))
        lowerings = lowered(margins, sizes)

        # At the pause the margins are yet to be paid for.
        priced, held = select(first, (margins, lowerings), (last.margins, total))
        events = event_cost(model, knots, x)
        verdict = judge(
            model, knots, intervals, scaled, run, report, duals, priced, held, dips, events, kicks
        )
        safe, resolved = verdict.dips.max() <= 1, verdict.unresolved.max() <= 1
        exact = run.totals.infeasibility <= tolerance / 2
        coarse = verdict.unresolved.max() > jnp.where(first, 30, 1)
        if goal is not None:
            coarse |= verdict.errors.sum() > goal * verdict.yardstick + 3 * gap
        done = ~converged | relaxed | ~first & safe | coarse & (~first | refinable)
        return _Phase(
            last.number + 1,
            select(first, iterate, last.paused),
            sizes,
            margins,
            lowerings,
            select(first, warm.remember(knots, scaled, run), last.state),
            Optimum(iterate, verdict.cost, last.sizes, total),
            verdict,
            jnp.where(converged, int(Status.CONVERGED), run.status),
            last.steps + run.steps,
            gap,
            converged & safe & resolved & exact & ~first,
            done & ~jammed,
        )

    iterate = warm.resume(request.warm_start, knots, cold, found)
    first = _first_phase(knots, Optimum(iterate, jnp.zeros(()), found.sizes, unlowered), bare)
    last = lax.while_loop(lambda p: ~p.done & (p.number < _MOST_PHASES), phase, first)
    optimum = last.optimum
    return Attempt(
        optimum,
        last.verdict,
        last.status,
        last.steps,
        last.gap,
        last.feasible,
        start.is_unique(rescaled(cold, optimum.sizes, optimum.margins), found, optimum.iterate),
        finite & is_convex(model, program, optimum.iterate.w),
        last.state,
        evident,
        jnp.where(intervals.stiffness > flows.SLOW, intervals.stiffness, 0),
    )


def _first_phase(knots: Knots, guess: Optimum, margins: tuple[Margin, ...]) -> _Phase:
    zero, no, count, each = jnp.zeros(()), jnp.array(False), jnp.array(0), jnp.zeros(len(knots) - 1)
    start = guess.iterate, guess.sizes, margins, guess.margins
    state = warm.State(knots, tuple(map(jnp.zeros_like, guess.margins)), zero)
    verdict = Verdict(zero, zero, each, each, each, zero, no)
    return _Phase(count, *start, state, guess, verdict, count, count, zero, no, no)


def _slack(
    rows: Rows, margin: PerRow, size: Array, duals: PerRow, run: Run, tolerance: float
) -> Slack:
    floors = margin - run.totals.infeasibility * size[..., None]
    negligible = jnp.broadcast_to(NEGLIGIBLE * tolerance * size, rows.active.shape)
    return Slack(rows.values(run.iterate.w), rows.limit, floors, duals, negligible)


def _natural_sizes(program: Program, found: start.Survey) -> Sizes:
    """Those without the bounds. The survey's floors depend on the mesh, so only zeros keep them."""

    def of(rows: Rows, floored: Array) -> Array:
        size = row_size(rows, rows.values(found.w))
        return jnp.where(size > 1e-6 * floored, size, floored)

    return found.sizes._replace(rows=tuple(map(of, program.rows, found.sizes.rows)))


def _sizes(scaled: Scaled, run: Run, report: Report, first: Sizes) -> Sizes:
    def of(rows: Rows, report: RowReport, first: Array) -> Array:
        # A row that rests on a limit of zero has no size of its own.
        own = report.size.max(0)
        rests = (own < 1e-4 * first) & (row_size(rows, 0.0) == 0)
        return jnp.where(rests, 1e-3 * first, own)

    rows = tuple(map(of, scaled.program.rows, report.rows, first.rows))
    own = equality_size(scaled.program, run.iterate.w)
    equalities = jnp.where(own < 1e-4 * first.equalities, 1e-2 * first.equalities, own)
    return Sizes(jnp.maximum(run.totals.magnitude, 1e-3 * first.cost), rows, equalities)


def _dips(rows: Rows, report: RowReport, size: Array) -> PerRow:
    """How far each hard row may be broken, relative to its size."""
    return jnp.where(rows.active & (rows.penalty is None), report.dip / size, 0)
