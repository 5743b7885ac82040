"""The typical sizes of a program's cost and rows, on which every tolerance rests."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .lanes import Lanes, PerRow, lay_out, lowered
from .newton import Scaled
from .program import Program, Rows, Unknowns, augmented


class Sizes(NamedTuple):
    cost: Float[Array, ""]
    rows: tuple[Float[Array, "sides rows"], ...]
    equalities: Float[Array, " equalities"]


def row_size(rows: Rows, values: PerRow | float) -> Float[Array, "sides rows"]:
    largest = jnp.maximum(abs(values), abs(rows.limit))
    return jnp.where(rows.active[..., None], largest, 0).max((0, 3))


def equality_size(program: Program, w: Unknowns) -> Float[Array, " equalities"]:
    if program.equalities is None:
        return jnp.zeros(0)
    return (abs(program.equalities.matrix[:, 0]) * abs(augmented(w)).max(0)).max(1)


def ease(program: Program) -> Float[Array, "stages width+1"]:
    """Roughly, how far each decision moves, squared, for a unit of cost. Zero for the rest."""
    count = program.shape[1] - program.n
    diagonal = jnp.diagonal(program.cost, axis1=1, axis2=2)[:, :count]
    return jnp.pad(1 / jnp.where(diagonal > 0, diagonal, jnp.inf), ((0, 0), (0, program.n + 1)))


def equality_reach(program: Program) -> Float[Array, " equalities"]:
    """How far the stage's own decision moves each equality, squared, for a unit of cost."""
    if program.equalities is None:
        return jnp.zeros(0)
    squares = program.equalities.matrix[:, 0] ** 2
    easiness = ease(program)[program.equalities.stage]
    reach = jnp.sum(squares * easiness, axis=1)
    # A reach that is zero, or only rounding error, gives way to one that ignores the dynamics.
    crude = squares[:, :-1].sum(1) * easiness.max(1)
    return jnp.where(reach > 0, reach + 1e-20 * crude, jnp.where(crude > 0, 1e-6 * crude, 1))


def stiffened_hessian(program: Program, compliance: Float[Array, " equalities"]) -> Array:
    hessian = 2 * program.cost[:, :-1, :-1]
    if program.equalities is None:
        return hessian
    return program.equalities.add_hessian(hessian, 1 / compliance[:, None, None])


def scale(program: Program, sizes: Sizes, margins: tuple[PerRow | float, ...]) -> Scaled:
    """`program` ready for the Newton system, with its slacks lowered by `margins`."""
    lanes = tuple(lay_out(rows, program.barrier) for rows in program.rows)
    return _sized(program, lanes, sizes, margins)


def rescaled(scaled: Scaled, sizes: Sizes, margins: tuple[PerRow | float, ...]) -> Scaled:
    """Like `scale`, without laying the rows out again."""
    return _sized(scaled.program, scaled.lanes, sizes, margins)


def _sized(
    program: Program, lanes: tuple[Lanes, ...], sizes: Sizes, margins: tuple[PerRow | float, ...]
) -> Scaled:
    lanes = tuple(map(lowered, lanes, program.rows, margins, sizes.rows))
    compliance = 1e-10 * jnp.maximum(sizes.equalities**2 / sizes.cost, equality_reach(program))
    hessian = stiffened_hessian(program, compliance)
    return Scaled(program, lanes, sizes.cost, sizes.equalities, compliance, hessian)
