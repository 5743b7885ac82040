"""The default tightening."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import _mesh
from .._conic.program import Program, Unknowns
from .._linalg import matmul
from .._mesh import Knots
from .._model.standard import Model
from . import flows, polynomials
from .assembly import assemble, barrier
from .base import AbstractTightening, Outcome, Request
from .search import search
from .transcription import differentiable_stages


class Cones(AbstractTightening):
    """On each interval the input is a quadratic, and the slack of each bound is enclosed by a
    polynomial that second-order cones keep nonnegative. A contact can lie anywhere in an interval,
    which is what makes derivatives converge.
    """

    def find(self, model: Model, request: Request) -> Outcome:
        return search(model, request)

    def program(self, model: Model, knots: Knots, smoothing: Array | None) -> Program:
        stages = differentiable_stages(model, flows.between(model, knots, None))
        return dataclasses.replace(
            assemble(model, knots, stages), barrier=barrier(knots, smoothing)
        )

    def path(
        self, model: Model, knots: Knots, w: Unknowns, t: Float[Array, " times"], *, control: bool
    ) -> Array:
        plant, index = model.plant, _mesh.interval_at(knots, t)
        start, width = knots[:-1], jnp.diff(knots)
        s = ((t - start[index]) / width[index])[:, None]
        if control:
            return flows.inputs(plant, s, w[index])[:, 0]
        if len(t) < len(w):
            start, width, w, index = start[index], width[index], w[index], jnp.arange(len(t))

        def visit(carry: tuple[Array, Array], panel: flows.Panel, _: int) -> tuple[Array, Array]:
            x = flows.trajectory(plant, panel, carry[0], w)[0]
            series, (inside, local) = (
                matmul(polynomials.to_chebyshev(), x)[index],
                panel.locate(s, index),
            )
            return x[:, -1], jnp.where(
                inside, polynomials.series(lambda j: series[:, j], local), carry[1]
            )

        init = flows.first_states(plant, w), jnp.zeros((len(t), plant.n))
        return flows.differentiable_fold(visit, init, flows.spanning(model, start, width))[1]
