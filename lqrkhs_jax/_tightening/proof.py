"""Checks that multipliers prove a problem infeasible.

Large multipliers alone prove nothing: a plant that runs away has them, through the cost of its
states. So a proof is sought with every cost dropped but the input's. By Cauchy and Schwarz, the
multipliers' work then bounds from below the effort ∫ uᵀ R u of any feasible trajectory.
"""

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float

from .._conic.newton import Totals
from .._conic.scaling import Sizes
from .._model.signals import Signal, mapped
from .._model.standard import Limits, Model

CEILING = 1e10
"""How many times the cost the Lagrangian should be, for a proof to be found in it."""
_OUT_OF_REACH = 1e8
"""Inputs this many times the typical ones would keep no row to its tolerance in float64."""
_OUT_OF_SIGHT = 1e5
"""The same for the inputs that a mesh cannot express, on which the multipliers balance less."""
_SAFETY = 1e2


class Evidence(NamedTuple):
    """A ray of multipliers. Its gradient in the inputs is given by the effort that it calls for."""

    work: Float[Array, ""]  # on the constraints, at the zero input
    effort: Float[Array, ""]
    imbalance: Float[Array, ""]  # what is left of the gradient, in units of cost
    unseen: ArrayLike = 0.0  # the effort that it calls for outside the program's inputs


def of_iterate(totals: Totals, unseen: ArrayLike = 0.0) -> Evidence:
    work = totals.lagrangian - totals.cost - 2 * totals.magnitude
    return Evidence(work, totals.magnitude, totals.imbalance, unseen)


def is_proof(ray: Evidence, typical: Array, sizes: Sizes) -> Bool[Array, ""]:
    """`typical` is an effort. Waypoints that are close together may rightly need far more."""
    hurried = _SAFETY * jnp.sqrt(jnp.max(sizes.equalities**2 / sizes.reach.near, initial=0))
    seen, unseen = (
        jnp.sqrt(effort) * jnp.maximum(times * jnp.sqrt(typical), hurried)
        for effort, times in ((ray.effort, _OUT_OF_REACH), (ray.unseen, _OUT_OF_SIGHT))
    )
    return ray.work > 2 * (seen + unseen) + _SAFETY**2 * ray.imbalance


def effort_only(model: Model, chosen: Bool[Array, ""]) -> Model:
    """Where `chosen`, the same constraints with no cost but the input's."""

    def off(signal: Signal | None, fill: float) -> Any:
        return signal and mapped(signal, lambda value: jnp.where(chosen, fill, value), model.t0)

    def hard(bound: Limits) -> Limits:
        if bound.penalty is None:
            return bound
        lower, upper = off(bound.lower, -jnp.inf), off(bound.upper, jnp.inf)
        return dataclasses.replace(bound, lower=lower, upper=upper)

    return dataclasses.replace(
        model,
        plant=dataclasses.replace(model.plant, Q=off(model.plant.Q, 0)),
        bounds=tuple(map(hard, model.bounds)),
        observations=tuple(
            eqx.tree_at(lambda o: o.weight.source, o, replace_fn=lambda weight: weight * ~chosen)
            for o in model.observations
        ),
        losses=tuple(dataclasses.replace(f, fn=_Switched(f.fn, chosen)) for f in model.losses),
    )


class _Switched(eqx.Module):
    """A loss that is zero while it is `off`, even outside its domain."""

    fn: Any
    off: Bool[Array, ""]

    def __call__(self, x: Array, *data: Any) -> Float[Array, ""]:
        return jnp.where(self.off, 0, self.fn(jnp.where(self.off, lax.stop_gradient(x), x), *data))
