"""What inputs outside the polynomials could save, judged by the Lagrangian's gradient g in them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._conic.lanes import PerRow
from .._linalg import einsum, inverse, matmul, matvec, stored, symmetric
from .._model.standard import Model, signals_in
from . import flows, polynomials
from .flows import Intervals, Panel
from .polynomials import MODES, NODES
from .rows import groups
from .transcription import has_layer, shares


class Stationarity(NamedTuple):
    saving: Float[Array, " intervals"]  # at most this: ¼ ∫ gᵀ R⁻¹ g
    likely: Float[Array, " intervals"]  # the same for the next few modes
    unopposed: Float[Array, " intervals"]  # the part of that which no row's dual could cancel
    boxed: Float[Array, " intervals"]  # ∫ |g| |u| at most, over the inputs that have limits
    unboxed: Float[Array, " intervals"]  # `saving` over the others
    last_mode: Float[Array, " intervals"]  # the cost of the highest mode in use


def stationarity(
    model: Model,
    intervals: Intervals,
    relaxed: Array | bool,
    w: Array,
    costate: Float[Array, "intervals n"],
    duals: list[PerRow],
    pulls: Float[Array, "panels intervals nodes n"] | None,
) -> Float[Array, "intervals fields"]:
    """`pulls` is Q (x − reference). It carries back both the gradient and the rows' share."""
    plant, width = model.plant, intervals.width
    R = symmetric(plant.R.value if plant.R.is_constant else plant.R(intervals.start + width / 2))
    ease = inverse(R)
    whole, of_rows = np.array([1.0, 0.0]), np.array([-1.0, 1.0])

    def visit(carry: tuple, panel: Panel, index: Array) -> tuple:
        later, amounts, sums = carry
        weights = 2 * (width[:, None] * panel.weights)[..., None]
        on_x, on_u = _row_forces(model, panel, relaxed, duals)
        on_x = on_x[..., None] * of_rows + later[:, None] * np.eye(NODES)[-1, :, None, None]
        if pulls is not None:
            on_x += (weights * lax.dynamic_index_in_dim(pulls, index, keepdims=False))[
                ..., None
            ] * whole
        earlier, nodal = flows.pull_back(plant, panel, stored(on_x))
        metric = symmetric(panel.sample(plant.R))
        own = weights * matvec(metric, flows.inputs(plant, panel.s, w))
        nodal += own[..., None] * whole + on_u[..., None] * of_rows
        gradient = flows.along_nodes(polynomials.extension().T, stored(nodal))

        modes = polynomials.modes(panel.s[:, 1:-1], 2 * MODES)[..., MODES:]
        ceiling = _input_ceiling(model, panel)[:, 1:-1, :, None]
        limited = jnp.isfinite(ceiling)
        three = jnp.concatenate([gradient, jnp.where(limited, 0, gradient[..., :1])], axis=-1)
        local = ease if plant.R.is_constant else inverse(metric[:, 1:-1])
        squares = jnp.sum(three * matmul(local, three) / panel.weights[:, 1:-1, None, None], (1, 2))
        boxed = jnp.sum(abs(gradient[..., :1]) * jnp.where(limited, ceiling, 0), (1, 2))
        amounts += einsum("ikj,ikmc->jimc", modes, gradient)
        return earlier, amounts, sums + jnp.concatenate([squares, boxed], axis=1)

    count = len(w)
    init = costate[..., None] * whole, jnp.zeros((MODES, count, plant.m, 2)), jnp.zeros((count, 4))
    _, amounts, sums = flows.fold(visit, init, intervals, True, reverse=True)
    # A boundary layer is out of reach of a few modes, so there the whole gradient counts.
    near = jnp.sum(amounts * matmul(ease, amounts), (0, 2))
    likely, opposing = jnp.where(has_layer(intervals)[:, None], sums[:, :2], near).T
    scale = 1 / jnp.where(width > 0, 4 * width, jnp.inf)
    last = w[:, (MODES - 1) * plant.m : MODES * plant.m]
    result = Stationarity(
        scale * sums[:, 0],
        scale * likely,
        scale * jnp.maximum(jnp.sqrt(likely) - jnp.sqrt(opposing), 0) ** 2,
        sums[:, 3],
        scale * sums[:, 2],
        width * jnp.sum(last * matvec(R, last), 1),
    )
    return jnp.stack(result, axis=1)


def _row_forces(
    model: Model, panel: Panel, relaxed: Array | bool, duals: list[PerRow]
) -> list[Array]:
    """The gradients of the rows' work in the states and in the inputs at the nodes."""
    intervals, plant = panel.intervals, model.plant
    forces = [jnp.zeros((len(intervals.start), NODES, size)) for size in (plant.n, plant.m)]
    for group, dual in zip(groups(model), duals, strict=True):
        table = shares(group, panel, group.windows(intervals.start, intervals.width), relaxed)
        nodal = einsum("irj,irjk->irk", jnp.sum(group.signs[..., None] * dual, axis=1), table)
        for i, name in enumerate("CD"):
            if (matrix := group.matrix(name, panel.times)) is not None:
                forces[i] += einsum("...r,...rn->...n", jnp.swapaxes(nodal, 1, 2), matrix)
    return forces


def _input_ceiling(model: Model, panel: Panel) -> Float[Array, "intervals nodes m"]:
    """The largest magnitude of each input that the hard rows on it alone allow."""
    intervals, hard = panel.intervals, [group for group in groups(model) if not group.soft]
    if not hard or (D := hard[0].matrix("D", panel.times)) is None:
        return jnp.full((1, NODES, 1), jnp.inf)
    group, C = hard[0], hard[0].matrix("C", panel.times)
    alone = ((D != 0).sum(-1) == 1) & (True if C is None else jnp.all(C == 0, axis=-1))
    alone = alone & group.windows(intervals.start, intervals.width).applies[:, None]
    constant = all(s.is_constant for s in signals_in(group.bounds))
    limits = group.limits(panel.times[:, :1] if constant else panel.times)
    slope = jnp.where(alone[..., None, :, None], group.signs[..., None] * D[..., None, :, :], 0)
    edge = -(group.signs * limits)[..., None] / jnp.where(slope == 0, 1, abs(slope))
    reach = [jnp.min(jnp.where(sign * slope > 0, edge, jnp.inf), (-3, -2)) for sign in (1, -1)]
    return jnp.broadcast_to(
        jnp.maximum(abs(reach[0]), abs(reach[1])), (len(alone), NODES, model.plant.m)
    )
