"""Problems without bounds, which the representer theorem solves with no tightening at all."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float

from .. import _mesh
from .._conic import start
from .._conic.program import Program, Unknowns, augmented
from .._linalg import matvec
from .._loops import on_cpu
from .._mesh import Knots
from .._model.standard import Model
from .._tightening import conflict
from .._tightening.assembly import Stages, assemble, event_cost, knot_states
from .._tightening.base import AbstractTightening, Outcome, Request
from . import stages
from .optimise import optimise

_FEWEST = 16
_PER_TIME_CONSTANT = 0.5


class Exact(AbstractTightening):
    """Knots do not change the answer. They only keep an unstable mode from growing unchecked."""

    def find(self, model: Model, request: Request) -> Outcome:
        knots = request.knots
        if request.most is not None:
            wanted = _PER_TIME_CONSTANT * stages.pace(model) * (model.t1 - model.t0)
            cap = request.most + 1 - _mesh.count(knots)
            knots = stages.even(model, knots, jnp.fmin(jnp.fmax(wanted, _FEWEST), cap))
        parts = _stages(model, knots)._replace(ends=None)
        live = _mesh.live(knots) if on_cpu() else None
        program = dataclasses.replace(assemble(model, knots, parts), live=live)
        request = request._replace(knots=knots)
        outcome = optimise(model, request, program, start.survey(program), False)

        # Expanded into the stages' quadratics, a close fit to large values would cancel.
        optimum = outcome.optimum
        w = augmented(optimum.iterate.w[:, : parts.cost.shape[1] - 1])
        cost = jnp.sum(w * matvec(parts.cost, w))
        cost += event_cost(model, knots, knot_states(model, parts, optimum.iterate.w))
        culprits = conflict.of_ray(model, knots, (), optimum.iterate.prices, optimum.sizes)
        return outcome._replace(optimum=optimum._replace(cost=cost), conflict=culprits)

    def program(self, model: Model, knots: Knots, smoothing: Array | None) -> Program:
        return assemble(model, knots, _stages(model, knots))

    def path(
        self, model: Model, knots: Knots, w: Unknowns, t: Float[Array, " times"], *, control: bool
    ) -> Array:
        n = model.plant.n
        return stages.path(model.plant, knots, w[:, :n], w[:, n : 2 * n], t, control=control)


def _stages(model: Model, knots: Knots) -> Stages:
    return stages.exact_stages(model, model.plant, knots, *stages.between(model.plant, knots))
