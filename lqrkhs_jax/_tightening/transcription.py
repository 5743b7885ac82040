"""The stages of the `Cones` tightening: polynomial inputs, and a polynomial for each slack.

The same shapes also hold a relaxation, whose coefficients are nonnegative averages of the true
slack. Every feasible trajectory meets those, so its duals bound the optimum from below.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._conic.program import Rows
from .._linalg import einsum, matmul, symmetric, transpose
from .._loops import map_stages
from .._model.standard import Model
from . import flows, polynomials
from .assembly import Stages
from .flows import Grid, Intervals
from .polynomials import COEFFICIENTS, MODES
from .rows import Group, groups

_LAYERED = 30.0


def has_layer(intervals: Intervals) -> Bool[Array, " intervals"]:
    """Whether a jump in the input dies out too fast for a polynomial to follow it."""
    return intervals.stiffness > _LAYERED


class Slacks(NamedTuple):
    """A group's rows at the nodes of a grid, whose pieces are laid end to end."""

    values: Float[Array, "intervals nodes rows columns"]
    limits: Float[Array, "intervals nodes sides rows"]
    active: Bool[Array, "intervals sides rows"]


def transcribe(
    model: Model, intervals: Intervals, live: Array | None, relaxed: Array | bool, *, ends: bool
) -> Stages:
    plant = model.plant
    decisions = MODES * plant.m

    def stages(grid: Grid) -> Stages:
        x, u = flows.features(plant, grid)
        width = grid.intervals.width[:, None, None]
        weights = (width * grid.weights)[..., None, None]
        cost = _gram(u[..., :decisions], grid.sample(plant.R), weights) + (width == 0) * np.eye(
            decisions
        )
        cost = jnp.pad(cost, ((0, 0), (0, plant.n + 1), (0, plant.n + 1)))
        if plant.Q is not None:
            aim = 0.0 if plant.reference is None else grid.sample(plant.reference)[..., None]
            cost += _gram(
                x - aim * np.eye(1, x.shape[-1], x.shape[-1] - 1), grid.sample(plant.Q), weights
            )
        rows = tuple(
            _rows(group, grid, slacks(group, grid, x, u), relaxed) for group in groups(model)
        )
        return Stages(
            x[:, -1, -1], cost, rows, jnp.stack([u[:, 0, 0], u[:, -1, -1]], 1) if ends else None
        )

    return map_stages(lambda chunk: flows.on_grid(chunk, stages), live, intervals)


def slacks(group: Group, grid: Grid, x: Array, u: Array) -> Slacks:
    count, windows = len(x), group.windows(grid.intervals.start, grid.intervals.width)
    values = group.values(grid.times, x, u)
    values = values.reshape(count, -1, *values.shape[-2:])
    limits = group.limits(grid.times.reshape(count, -1))
    if any(bound.during for bound in group.bounds):
        for mark, node in ((windows.at_start, slice(1)), (windows.at_end, slice(-1, None))):
            values = jnp.where(mark[:, None, :, None], values[:, node], values)
            limits = jnp.where(mark[:, None, None], limits[:, node], limits)
    # A limit that is infinite on a part of an interval takes its strictest value there.
    finite = group.signs * limits != -jnp.inf
    strictest = group.signs * jnp.max(jnp.where(finite, group.signs * limits, -jnp.inf), axis=1)
    active = windows.applies[:, None] & (group.signs * strictest != -jnp.inf)
    limits = jnp.where(active[:, None], jnp.where(finite, limits, strictest[:, None]), 0)
    return Slacks(values, limits, active)


def coefficients(
    group: Group,
    grid: Grid,
    nodal: Float[Array, "intervals nodes rows columns"],
    relaxed: Array | bool,
) -> Float[Array, "intervals rows coefficients columns"]:
    table = interpolant(grid)
    if relaxed is False:
        return jnp.swapaxes(flows.along_nodes(table, nodal), 1, 2)
    with_atoms, smooth = _averages(grid)
    if grid.pieces > 1:
        # An atom on a fast state calls for an impulse of input, which would spoil the bound.
        layered = has_layer(grid.intervals)[:, None, None]
        with_atoms = jnp.where(layered, with_atoms[:, [1, 1, 2, 3, 4, 4]], with_atoms)
    D = group.matrix("D", grid.times)
    if group.soft or D is None:
        table = jnp.where(relaxed, smooth.repeat(2, axis=-2) if group.soft else with_atoms, table)
        return jnp.swapaxes(flows.along_nodes(table, nodal), 1, 2)
    table = jnp.concatenate([jnp.where(relaxed, with_atoms, table), smooth], axis=-2)
    first, second = jnp.split(flows.along_nodes(table, nodal), [COEFFICIENTS], axis=1)
    on_input = jnp.any(D != 0, (*range(D.ndim - 2), -1))[:, None]
    return jnp.swapaxes(jnp.where(relaxed & on_input, second.repeat(2, axis=1), first), 1, 2)


def interpolant(grid: Grid) -> Float[Array, "... coefficients nodes"]:
    """From nodal values to the Bernstein coefficients of the polynomial through the contacts."""
    if grid.pieces == 1:
        return polynomials.nodes_to_bernstein()
    kind = 1 * has_layer(grid.intervals)
    s, edges = polynomials.contacts()[kind][..., None], grid.edges[:, None]
    inside = (edges[..., :-1] <= s) & ((s < edges[..., 1:]) | (edges[..., 1:] == 1))
    local = jnp.where(inside, (s - edges[..., :-1]) / jnp.diff(edges), 0)
    values = inside[..., None] * polynomials.interpolation(local)
    return matmul(polynomials.to_bernstein()[kind], values.reshape(len(s), COEFFICIENTS, -1))


def _averages(grid: Grid) -> tuple[Array, Array]:
    """Linear densities between atoms at the two ends, and quadratic densities without atoms."""
    s, weights = (x.reshape(*x.shape[:-2], -1) for x in (grid.s, grid.weights))
    linear, quadratic = (
        (degree + 1) * transpose(polynomials.bernstein(s, degree)) * weights[..., None, :]
        for degree in (1, 2)
    )
    atoms = np.zeros((COEFFICIENTS, s.shape[-1]))
    atoms[0, 0] = atoms[-1, -1] = 1
    return atoms + jnp.pad(linear.repeat(2, axis=1), ((0, 0), (1, 1), (0, 0))), quadratic


def _rows(group: Group, grid: Grid, nodal: Slacks, relaxed: Array | bool) -> Rows:
    both = jnp.concatenate([nodal.values, transpose(nodal.limits)], axis=-1)
    both = coefficients(group, grid, both, relaxed)
    matrix, limit = both[..., : -group.sides], jnp.moveaxis(both[..., -group.sides :], -1, 1)
    penalty = grid.intervals.width[:, None] * group.penalty / COEFFICIENTS if group.soft else None
    return Rows(matrix, limit, nodal.active, penalty)


def _gram(
    values: Float[Array, "intervals pieces nodes rows columns"], metric: Array, weights: Array
) -> Array:
    flat = len(values), -1, values.shape[-1]
    weighted = weights * matmul(metric, values)
    return symmetric(einsum("skv,skw->svw", values.reshape(flat), weighted.reshape(flat)))
