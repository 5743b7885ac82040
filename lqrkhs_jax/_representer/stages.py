"""Stages without discretisation error, and the path between their knots.

Across an interval the state goes from x to F x + f + L v, where L Lᵀ = W. The cheapest way there
costs xᵀ H x − 2 gᵀ x + c + vᵀ v, and ends with a costate λ for which Lᵀ λ = v.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .. import _mesh
from .._kernel.flows import flows, path_between
from .._kernel.hamiltonian import coefficients, hamiltonian, input_map, inside
from .._kernel.triples import Triple
from .._linalg import SMALL, matmul, matvec, spectral_radius, transpose
from .._mesh import Knots
from .._model.standard import Model, Plant
from .._tightening.assembly import Stages

# A pivot this far below the entry it started from is what rounding leaves of a zero.
_ROUNDING = 3e-14
_PROBES = 32


class Root(NamedTuple):
    """L Lᵀ = W, W dual = L and Lᵀ dual = I, but for the columns of zeros that a low rank leaves."""

    L: Float[Array, "N n n"]
    dual: Float[Array, "N n n"]


def root(W: Float[Array, "N n n"]) -> Root:
    """Cholesky's factor. Pivots are chosen relative to the diagonal, so units do not matter."""
    n = W.shape[-1]
    identity = np.eye(n)
    diagonal = lax.stop_gradient((W * identity).sum(-1))
    # Favouring earlier states breaks the ties of a symmetric plant, which rounding must not settle.
    favour = 1.07 ** -np.arange(n) / jnp.where(diagonal > 1e-290, diagonal, jnp.inf)

    def step(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Root]:
        rest, basis = state
        scores = lax.stop_gradient((rest * identity).sum(-1)) * favour
        chosen = jnp.argmax(scores, axis=-1)[:, None] == np.arange(n)
        column, direction = ((part * chosen[:, None]).sum(-1) for part in state)
        kept = scores.max(-1, keepdims=True) > _ROUNDING
        scale = kept / jnp.sqrt(jnp.where(kept, (column * chosen).sum(-1, keepdims=True), 1))
        column, direction = scale * column, scale * direction
        rest -= column[:, :, None] * column[:, None]
        return (rest, basis - direction[:, :, None] * column[:, None]), Root(column, direction)

    first = W, jnp.broadcast_to(identity, W.shape)
    columns = lax.scan(step, first, length=n, unroll=n <= SMALL // 2)[1]
    return Root(*(jnp.moveaxis(part, 0, -1) for part in columns))


def between(plant: Plant, knots: Knots) -> tuple[Triple, Root]:
    triples = flows(plant, knots[:-1], knots[1:])
    return triples, root(triples.W)


def exact_stages(model: Model, plant: Plant, knots: Knots, triples: Triple, roots: Root) -> Stages:
    """In the unknowns (v, x). Any further states of `plant` start each interval at zero.

    `dynamics` has a row for those too, which the caller must take off.
    """
    n, size, count = model.plant.n, plant.n, len(knots) - 1
    F, column = triples.F[..., :n], jnp.zeros((count, size, 1))
    f, g = (column if part is None else part for part in (triples.f, triples.g))
    H = jnp.zeros_like(F) if triples.H is None else triples.H[..., :n]
    c = jnp.zeros((count, 1, 1)) if triples.c is None else triples.c

    pull = jnp.concatenate([H, -g], axis=-1)
    cost = jnp.concatenate([pull[:, :n], jnp.concatenate([-transpose(g[:, :n]), c], -1)], axis=1)
    cost = jnp.pad(cost, ((0, 0), (size, 0), (size, 0))) + np.diag(np.arange(size + n + 1) < size)

    last = jnp.pad(roots.dual, ((0, 0), (0, 0), (0, n + 1)))
    first = matmul(transpose(triples.F), last) - jnp.pad(pull, ((0, 0), (0, 0), (size, 0)))
    edges = jnp.stack([knots[:-1], knots[1:]], axis=1)
    t = inside(edges, edges[:, :1], edges[:, 1:], model.epsilon)
    ends = matmul(input_map(plant, t), jnp.stack([first, last], axis=1))
    return Stages(jnp.concatenate([roots.L, F, f], axis=-1), cost, (), ends)


def path(
    plant: Plant,
    knots: Knots,
    v: Float[Array, "stages size"],
    x: Float[Array, "stages n"],
    t: Float[Array, " times"],
    *,
    control: bool,
) -> Array:
    """The state, or the input, of the cheapest path through the ends of the stages."""
    index, n = _mesh.interval_at(knots, t), x.shape[1]
    costate = matvec(between(plant, knots)[1].dual[index], v[index])
    start = jnp.pad(x[index], ((0, 0), (0, plant.n - n)))
    state, u, _ = path_between(plant, knots[index], t, knots[index + 1], start, costate)
    return u if control else state[:, :n]


def pace(model: Model) -> Float[Array, ""]:
    """The fastest rate at which an optimal path, or an uncontrolled one, may change."""
    t = model.t0 + (model.t1 - model.t0) * (np.arange(_PROBES) + 0.5) / _PROBES
    A, S, Q = coefficients(model.plant, t)
    rate = spectral_radius(A).max()
    return rate if Q is None else jnp.maximum(rate, spectral_radius(hamiltonian(A, S, Q)).max())


def even(model: Model, skeleton: Knots, intervals: Float[Array, ""]) -> Knots:
    """Splits every interval that is longer than the horizon over `intervals`."""
    shares = jnp.diff(skeleton) / (model.t1 - model.t0)
    parts = jnp.where(shares > 0, jnp.maximum(jnp.ceil(shares * intervals - 1e-9), 1), 0)
    return _mesh.subdivide(model, skeleton, parts)
