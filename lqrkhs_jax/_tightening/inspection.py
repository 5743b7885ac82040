"""An iterate in continuous time: does it keep the bounds, and how far is it from optimal?"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._conic.lanes import PerRow
from .._linalg import definite_inverse, matmul, matvec, symmetric, transpose
from .._loops import either, map_stages
from .._model.signals import Signal
from .._model.standard import Limits, Model, Plant
from . import flows, polynomials
from .flows import Grid, Intervals, along_nodes
from .polynomials import COEFFICIENTS, MODES, NODES
from .probes import Misfits
from .rows import Group, groups
from .transcription import coefficients, has_layer, interpolant, slacks


class Point(NamedTuple):
    """An iterate, interval by interval. No coefficient of a slack is below its `floors`."""

    w: Float[Array, "intervals width"]
    costate: Float[Array, "intervals n"]  # just before the end
    duals: tuple[PerRow, ...]
    floors: tuple[PerRow, ...]


class RowReport(NamedTuple):
    """The remainder is the true slack minus its polynomial."""

    size: PerRow
    need: PerRow  # the bulge that covers the remainder
    doubt: PerRow  # how far the true slack may be from the polynomial through all nodes
    dip: PerRow  # how far the true slack may fall below zero
    further: PerRow  # the further bulge that would stop that
    clearance: PerRow  # the mean of the slack's positive part
    violation: PerRow  # the mean of its negative part


class Stationarity(NamedTuple):
    """What inputs outside the polynomials could save, judged by the Lagrangian's gradient g."""

    saving: Float[Array, " intervals"]  # at most this: ¼ ∫ gᵀ R⁻¹ g
    likely: Float[Array, " intervals"]  # the same for the next few modes
    unopposed: Float[Array, " intervals"]  # the part of that which no row's dual could cancel
    boxed: Float[Array, " intervals"]  # ∫ |g| |u| at most, over the inputs that have limits
    unboxed: Float[Array, " intervals"]  # `saving` over the others


class Report(NamedTuple):
    cost: Float[Array, " intervals"]
    cost_error: Float[Array, " intervals"]
    state_size: Float[Array, "intervals n"]
    state_error: Float[Array, "intervals n"]
    last_mode: Float[Array, " intervals"]  # its cost
    rows: tuple[RowReport, ...]
    stationarity: Stationarity


def inspect(
    model: Model,
    intervals: Intervals,
    misfits: Misfits,
    point: Point,
    live: Array | None,
    relaxed: Array | bool,
    with_stationarity: Array,
) -> Report:
    plant = model.plant

    def report(grid: Grid, misfits: Misfits, point: Point) -> Report:
        u = flows.inputs(plant, grid.s, point.w)
        x, pull_back = jax.vjp(lambda u: flows.states(plant, grid, point.w, u), u)
        error = x if plant.reference is None else x - grid.sample(plant.reference)
        slopes = (
            jnp.zeros_like(x) if plant.Q is None else matvec(_symmetric(grid, plant.Q), error),
            matvec(_symmetric(grid, plant.R), u),
        )
        weights = (grid.intervals.width[:, None, None] * grid.weights)[..., None]
        cost = jnp.sum(weights * error * slopes[0], (1, 2, 3)) + jnp.sum(
            weights * u * slopes[1], (1, 2, 3)
        )
        x_size, u_size, e_size, pull = (abs(y).max((1, 2)) for y in (x, u, error, slopes[0]))
        width, n, m = grid.intervals.width, plant.n, plant.m
        cost_error = width * (
            jnp.sum(e_size * matvec(misfits.of(plant.Q, (n, n)), e_size), 1)
            + jnp.sum(u_size * matvec(misfits.of(plant.R, (m, m)), u_size), 1)
            + jnp.sum(2 * pull * misfits.of(plant.reference, (n,)), 1)
        )
        last = point.w[:, (MODES - 1) * m : MODES * m]
        R = plant.R(grid.intervals.start + width / 2)

        def stationarity() -> Stationarity:
            def work(x: Array, u: Array) -> Array:
                pairs = zip(groups(model), point.duals, strict=True)
                return sum(
                    (_work(g, grid, x, u, dual, relaxed) for g, dual in pairs), jnp.zeros(())
                )

            on_x, on_u = jax.grad(work, (0, 1))(x, u)
            own = 2 * weights * slopes[0] + jnp.pad(
                point.costate[:, None, None], [(0, 0), (grid.pieces - 1, 0), (NODES - 1, 0), (0, 0)]
            )
            through_x = jax.vmap(pull_back)(jnp.stack([own - on_x, on_x]))[0]
            nodal = through_x + jnp.stack([2 * weights * slopes[1] - on_u, on_u])
            gradient, opposing = matmul(polynomials.extension().T, nodal)
            return _stationarity(model, grid, gradient, opposing)

        return Report(
            cost,
            cost_error,
            x_size,
            _state_error(plant, grid, misfits, x, x_size, u_size),
            width * jnp.sum(last * matvec(R, last), 1),
            tuple(
                _row_report(g, grid, misfits, x, u, b)
                for g, b in zip(groups(model), point.floors, strict=True)
            ),
            either(with_stationarity, stationarity, lambda: Stationarity(*[0 * width] * 5)),
        )

    def chunk(intervals: Intervals, misfits: Misfits, point: Point) -> Report:
        return flows.on_grid(intervals, lambda grid: report(grid, misfits, point))

    return map_stages(chunk, live, intervals, misfits, point)


def bulge_shape(intervals: Intervals) -> Float[Array, "intervals coefficients"]:
    """It vanishes wherever the polynomial meets the slack at a knot."""
    index = np.arange(COEFFICIENTS)
    return 1.0 * (((index > 0) | has_layer(intervals)[:, None]) & (index < COEFFICIENTS - 1))


def _symmetric(grid: Grid, signal: Signal) -> Array:
    return symmetric(grid.sample(signal))


def _tail(values: Float[Array, "intervals pieces nodes i j"]) -> Float[Array, "intervals i j"]:
    """An estimate of the error of the polynomials through `values`."""
    last = abs(along_nodes(polynomials.to_chebyshev()[-2:], values))
    return (last[:, :, 0] / 8 + last[:, :, 1]).max(1)


def _state_error(
    plant: Plant, grid: Grid, misfits: Misfits, x: Array, x_size: Array, u_size: Array
) -> Array:
    intervals, n, m = grid.intervals, plant.n, plant.m
    width, middle = intervals.width[:, None], intervals.start + intervals.width / 2
    slope_error = misfits.of(plant.drift, (n,))
    slope_error += matvec(misfits.of(plant.A, (n, n)), x_size) + matvec(
        misfits.of(plant.B, (n, m)), u_size
    )
    error = _tail(x[..., None])[..., 0] + width * slope_error / 4
    if intervals.error is not None:
        error += matvec(intervals.error, x_size)
    # A state that is zero only because its terms cancel shows their rounding errors.
    terms = matvec(abs(plant.A(middle)), x_size) + matvec(abs(plant.B(middle)), u_size)
    if plant.drift is not None:
        terms += abs(plant.drift(middle))
    single = max(signal.epsilon for signal in (plant.A, plant.B, plant.drift) if signal is not None)
    return jnp.maximum(error - max(1e-13, 4 * single) * width * terms, 0)


def _row_report(
    group: Group, grid: Grid, misfits: Misfits, x: Array, u: Array, floors: PerRow
) -> RowReport:
    nodal, count = slacks(group, grid, x[..., None], u[..., None]), len(x)
    values = transpose(nodal.values)
    slack = group.signs * (values - nodal.limits)
    s = grid.s.reshape(len(grid.s), -1)
    basis = polynomials.bernstein(s, COEFFICIENTS - 1)
    remainder = slack - along_nodes(basis, along_nodes(interpolant(grid), slack))
    shape = matvec(basis, bulge_shape(grid.intervals))[..., None, None]
    size = jnp.where(nodal.active, jnp.maximum(abs(values), abs(nodal.limits)).max(1), 0)

    past_layer = s >= polynomials.contacts()[1, 0] * has_layer(grid.intervals)[:, None]
    ratios = (-remainder - 1e-10 * size[:, None]) / jnp.maximum(shape, 1e-3)
    need = jnp.max(jnp.where(past_layer[..., None, None], ratios, 0), axis=1, initial=0)

    def by_piece(y: Array) -> Array:
        return y.reshape(count, grid.pieces, NODES, *y.shape[2:])

    doubt = _tail(by_piece(slack)) + 2 * _row_misfit(
        group, misfits, abs(x).max((1, 2)), abs(u).max((1, 2))
    )
    covered = remainder + along_nodes(basis, jnp.moveaxis(floors, -1, 1))
    gaps = (_floor(by_piece(y)) - doubt[:, None, None] for y in (covered, slack))
    weights = grid.weights.reshape(*s.shape, 1, 1)
    means = (jnp.sum(weights * jnp.maximum(sign * slack, 0), 1) for sign in (1, -1))
    return RowReport(size, need, doubt, *_worst_gaps(*gaps, by_piece(shape)), *means)


def _worst_gaps(covered: Array, slack: Array, shape: Array) -> tuple[Array, Array]:
    """A gap is safe if the bulge covers the remainder, or the slack is clearly positive itself."""
    dip = jnp.maximum(-jnp.maximum(covered, slack), 0)
    lift = jnp.maximum(jnp.maximum(shape[:, :, 1:], shape[:, :, :-1]), 1e-3)
    return dip.max((1, 2)), (dip / lift).max((1, 2))


def _floor(values: Float[Array, "intervals pieces nodes sides rows"]) -> Array:
    """The least value between each node and the next, allowing for the curvature."""
    curvature = along_nodes(polynomials.second_derivative(), values)
    curvature = 1.5 * jnp.maximum(jnp.maximum(curvature[:, :, 1:], curvature[:, :, :-1]), 0)
    sag = curvature * jnp.diff(polynomials.nodes())[:, None, None] ** 2 / 2
    left, right = values[:, :, :-1], values[:, :, 1:]
    inside = jnp.maximum(sag - abs(right - left), 0)
    return jnp.minimum(left, right) - inside**2 / (4 * sag + 1e-300)


def _row_misfit(group: Group, misfits: Misfits, x_size: Array, u_size: Array) -> PerRow:
    def of(bound: Limits) -> Array:
        rows, n, m = bound.rows, x_size.shape[1], u_size.shape[1]
        shared = matvec(misfits.of(bound.C, (rows, n)), x_size) + matvec(
            misfits.of(bound.D, (rows, m)), u_size
        )
        lower, upper = (shared + misfits.of(limit, (rows,)) for limit in (bound.lower, bound.upper))
        return jnp.stack(
            [lower, upper] if group.sides == 2 else [jnp.maximum(lower, upper)], axis=1
        )

    return jnp.concatenate([of(bound) for bound in group.bounds], axis=-1)


def _work(
    group: Group, grid: Grid, x: Array, u: Array, dual: PerRow, relaxed: Array | bool
) -> Array:
    values = slacks(group, grid, x[..., None], u[..., None]).values
    net = jnp.sum(group.signs[..., None] * dual, axis=1)
    return jnp.sum(net * coefficients(group, grid, values, relaxed)[..., 0])


def _stationarity(model: Model, grid: Grid, gradient: Array, opposing: Array) -> Stationarity:
    """`gradient` is in the input's values at the Gauss nodes; `opposing` is the rows' share."""
    width, shares = grid.intervals.width, grid.weights[..., 1:-1, None]
    scale = 1 / jnp.where(width > 0, 4 * width, jnp.inf)
    R = model.plant.R
    ease = definite_inverse(
        _symmetric(grid, R)[..., 1:-1, :, :] if not R.is_constant else _symmetric(grid, R)
    )

    def saving(g: Array) -> Array:
        return scale * jnp.sum(g * matvec(ease, g) / shares, (1, 2, 3))

    def likely(g: Array) -> Array:
        """A boundary layer is out of reach of a few modes, so there the whole gradient counts."""
        modes = polynomials.modes(grid.s[..., 1:-1], 2 * MODES)[..., MODES:, None]
        amounts = jnp.sum(modes * g[..., None, :], (1, 2), keepdims=True)
        projected = shares * jnp.sum(modes * amounts, -2)
        return jnp.where(has_layer(grid.intervals)[:, None, None, None], g, projected)

    def strength(g: Array) -> Array:
        return jnp.sqrt(jnp.sum(g**2 / shares, (1, 2), keepdims=True))

    near = likely(gradient)
    unopposed = jnp.maximum(1 - strength(likely(opposing)) / (strength(near) + 1e-300), 0)
    ceiling = _input_ceiling(model, grid)[:, :, 1:-1]
    limited: Bool[Array, "..."] = jnp.isfinite(ceiling)
    return Stationarity(
        saving(gradient),
        saving(near),
        saving(unopposed * near),
        jnp.sum(abs(gradient) * jnp.where(limited, ceiling, 0), (1, 2, 3)),
        saving(jnp.where(limited, 0, gradient)),
    )


def _input_ceiling(model: Model, grid: Grid) -> Float[Array, "intervals pieces nodes m"]:
    """The largest magnitude of each input that the hard rows on it alone allow."""
    none = jnp.full((*grid.shape, model.plant.m), jnp.inf)
    hard = [group for group in groups(model) if not group.soft]
    if not hard or (D := hard[0].matrix("D", grid.times)) is None:
        return none
    group, C = hard[0], hard[0].matrix("C", grid.times)
    alone = ((D != 0).sum(-1) == 1) & (True if C is None else jnp.all(C == 0, axis=-1))
    alone = alone & group.windows(grid.intervals.start, grid.intervals.width).applies[:, None, None]
    slope = jnp.where(alone[..., None, :, None], group.signs[..., None] * D[..., None, :, :], 0)
    edge = -(group.signs * group.limits(grid.times))[..., None] / jnp.where(
        slope == 0, 1, abs(slope)
    )
    reach = [jnp.min(jnp.where(sign * slope > 0, edge, jnp.inf), (-3, -2)) for sign in (1, -1)]
    return jnp.maximum(abs(reach[0]), abs(reach[1]))
