"""Thin layers beside named times, which a coarse mesh cannot show.

The duals stand in for one with an atom at the knot. That looks just like the roughness which they
have on any arc, so the error's estimate would miss it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._conic.lanes import PerRow
from .._kernel.hamiltonian import sample
from .._linalg import inverse, matmul, matvec, symmetric, transpose
from .._mesh import Knots, first_at_knots, is_named
from .._model.standard import Model, join, signals_in
from .flows import SLOW, Intervals
from .inspection import RowReport
from .rows import Group, groups

_FASTEST = 1e7
"""A layer that is this many times shorter than the horizon saves nothing."""


class Layers(NamedTuple):
    most: Float[Array, " intervals"]  # that a layer before an event might save
    unseen: Float[Array, " intervals"]  # what layers might save without showing in the gradient
    stiffness: Float[Array, " intervals"]  # the width over that of the layer, or zero if it is slow


def layers(
    model: Model,
    knots: Knots,
    intervals: Intervals,
    kicks: Float[Array, "intervals n"],
    duals: tuple[PerRow, ...],
    reports: tuple[RowReport, ...],
) -> Layers:
    """`kicks` are the jumps of the costate at the ends of the intervals."""
    plant, width, middle = model.plant, intervals.width, intervals.start + intervals.width / 2
    A, B = sample(plant.A, middle), sample(plant.B, middle)
    ease = inverse(symmetric(sample(plant.R, middle)))
    windows = [bound.during[1] for bound in model.bounds if bound.during]
    closes, is_kicked = _ends_at(model, knots, [model.t1, *windows]), (kicks != 0).any(1)
    bends = _ends_at(model, knots, [*map(model.breaks_of, signals_in(model.bounds))])
    named = is_named(model, knots) | (knots == knots[0]) | (knots == knots[-1])

    def energy(force: Array) -> Array:
        return jnp.sum(force * matmul(force, ease), -1)

    stiffness, thinnest, unseen = intervals.stiffness, 0 * width, 0 * width
    for group, dual, report in zip(groups(model), duals, reports, strict=True):
        first, second = _markov_parameters(group, middle, A, B)
        # An input leaves an arc at the rate of the row's zero, or of the plant if that is faster.
        rate = abs(jnp.sum(matmul(first, ease) * second, -1)) / energy(first)
        zeros = width[:, None] * jnp.where(rate * (knots[-1] - knots[0]) < _FASTEST, rate, 0)
        fastest = jnp.maximum(zeros, intervals.stiffness[:, None])
        atoms = _atoms(dual)
        for where, mass, ratio in ((closes, dual.sum(-1), fastest), (bends, atoms[1], zeros)):
            load = jnp.sum(mass * report.size, 1)
            unseen += jnp.where(where[:, None] & (ratio > SLOW), load / ratio, 0).sum(1)
        stiffness = jnp.maximum(stiffness, (closes | bends | is_kicked) * zeros.max(1))
        if group.soft:
            atoms *= jnp.stack([named[:-1], named[1:]])[..., None, None]
            gain = energy(first) * ~group.involves("D", middle[:, None])
            saving, thinnest = _spread(group, width, dual, atoms, gain, report)
            unseen += saving

    direct = width * energy(matvec(transpose(B), kicks)[:, None])[:, 0] / 4
    most = jnp.where((closes | is_kicked) & (stiffness > 1), jnp.inf, direct)
    stiffness = jnp.maximum(stiffness, thinnest)
    return Layers(most, unseen, jnp.where(stiffness > SLOW, stiffness, 0))


def _ends_at(model: Model, knots: Knots, times: list[Array]) -> Bool[Array, " intervals"]:
    return first_at_knots(model, knots, join(times))[0][1:]


def _markov_parameters(group: Group, t: Array, A: Array, B: Array) -> tuple[Array, Array]:
    """D and C B for a row with inputs, and otherwise C B and C A B."""
    C, D = group.matrix("C", t), group.matrix("D", t)
    if C is None:
        assert D is not None
        return D, 0 * D
    first, second = matmul(C, B), matmul(C, matmul(A, B))
    if D is None:
        return first, second
    is_mixed = jnp.any(D != 0, -1, keepdims=True)
    return jnp.where(is_mixed, D, first), jnp.where(is_mixed, first, second)


def _atoms(dual: PerRow) -> Float[Array, "2 intervals sides rows"]:
    """The mass at each end of an interval that a linear density leaves over."""
    y = jnp.stack([dual[..., :3], dual[..., :-4:-1]])
    return jnp.clip(y[..., 0] - 2 * y[..., 1] + y[..., 2], 0, jnp.maximum(y[..., 0], 0))


def _spread(
    group: Group, width: Array, dual: PerRow, atoms: Array, gain: Array, report: RowReport
) -> tuple[Array, Array]:
    """What a soft row saves by spreading its atoms, and the width over that which they take.

    Its true multiplier is a density no higher than the penalty. The input answers an atom of a
    state's row with a jump of `gain` times its mass, which spreading smooths into a ramp.
    """
    lengths = atoms / (group.penalty + 1e-300)
    ramps = gain[:, None] * atoms**2 * lengths / 12
    # Where the row only touches its limit, the mass meets the slack that lies around the touch.
    mass = dual.sum(-1)
    share = mass / (group.penalty * width[:, None, None] + 1e-300)
    touches = jnp.where(report.violation < share**2 * report.clearance, share, 0)
    saving = jnp.sum(ramps.sum(0) + touches * mass * report.clearance, (1, 2))
    longest = lengths.max((0, 2, 3))
    return saving, jnp.where(longest > 0, jnp.minimum(width / longest, _FASTEST), 0)
