"""The default tightening."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import _mesh
from .._conic.program import Program, Unknowns
from .._linalg import matmul
from .._mesh import Knots
from .._model.standard import Model
from .._representer.exact import Exact
from . import flows, polynomials
from .assembly import assemble, barrier
from .base import AbstractTightening, Outcome, Request
from .search import search
from .transcription import transcribe


class Cones(AbstractTightening):
    """On each interval the input is a quadratic, and the slack of each bound is enclosed by a
    polynomial that second-order cones keep nonnegative. A contact can lie anywhere in an interval,
    which is what makes derivatives converge.
    """

    def checked(self, model: Model) -> AbstractTightening:
        return self if model.bounds else Exact()

    def find(self, model: Model, request: Request) -> Outcome:
        return search(model, request)

    def program(self, model: Model, knots: Knots, smoothing: Array | None) -> Program:
        stages = transcribe(model, flows.between(model, knots, None), None, False, ends=True)
        return dataclasses.replace(
            assemble(model, knots, stages), barrier=barrier(knots, smoothing)
        )

    def path(
        self, model: Model, knots: Knots, w: Unknowns, t: Float[Array, " times"], *, control: bool
    ) -> Array:
        index = _mesh.interval_at(knots, t)
        start, width = knots[:-1], jnp.diff(knots)
        s = (t - start[index]) / width[index]
        if control:
            return flows.inputs(model.plant, s, w[index])
        if len(t) < len(w):
            start, width, w, index = start[index], width[index], w[index], jnp.arange(len(t))

        def states(grid: flows.Grid) -> Array:
            x = flows.states(model.plant, grid, w, flows.inputs(model.plant, grid.s, w))
            series, piece, local = matmul(polynomials.to_chebyshev(), x), 0, s
            if grid.pieces > 1:
                piece = jnp.sum(grid.edges[index, 1:-1] <= s[:, None], axis=1)
                local = (s - grid.edges[index, piece]) / jnp.diff(grid.edges)[index, piece]
            series = series[index, piece]
            return polynomials.series(lambda j: series[:, j], local[:, None])

        return flows.on_grid(flows.spanning(model, start, width), states)
