"""The Riccati equation, solved by composing triples."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._linalg import is_definite, matmul, pivoted_inverse, symmetric
from .._loops import scan
from .._model.faults import Checks, is_semidefinite
from .._model.problem import Problem
from .._model.signals import Numbers, Signal
from .._model.standard import Model, standardise
from .._model.system import System
from .anchor import state_weight
from .checked import as_array, checked, in_horizon
from .flows import flows, ordering
from .hamiltonian import input_map
from .triples import Triple, close_loop

# A mode that Q does not see may grow within a triple until it swamps the others, whatever J_final
# does to it. Stopping this often applies the feedback before that happens.
_STOPS = 32


class Riccati(eqx.Module):
    """What `riccati` returns. Each method takes a time or an array of times in the horizon."""

    model: Model
    J_final: Signal

    def __call__(self, t: Numbers) -> Float[Array, "*times n n"]:
        """J(t). The least cost from the state x at time t is xᵀ J(t) x."""
        return _evaluate(self.model, self.J_final, as_array("t", t), quantity="J")

    def gain(self, t: Numbers) -> Float[Array, "*times m n"]:
        """R⁻¹ Bᵀ J(t). The best control is u = −gain(t) x."""
        return _evaluate(self.model, self.J_final, as_array("t", t), quantity="gain")

    def dual(self, t: Numbers) -> Float[Array, "*times n n"]:
        """P = J(t)⁻¹, which solves P' = A P + P Aᵀ − B R⁻¹ Bᵀ + P Q P."""
        return _evaluate(self.model, self.J_final, as_array("t", t), quantity="dual")


def riccati(
    system: System,
    t0: Numbers = 0.0,
    t1: Numbers = 1.0,
    J_final: Numbers = 0.0,
    breaks: Numbers = (),
) -> Riccati:
    """The solution of −J' = Aᵀ J + J A − J B R⁻¹ Bᵀ J + Q with J(t1) = J_final ⪰ 0."""
    model = standardise(Problem(system, t0, t1, breaks=breaks))
    return Riccati(model, state_weight("J_final", J_final, model))


def sweep(triples: Triple, J_final: Float[Array, "n n"]) -> tuple[Array, Array, Array]:
    """F and W under the best feedback on each interval, and the cost-to-go J at its start."""

    def step(J: Array, triple: Triple) -> tuple[Array, tuple[Array, Array, Array]]:
        closed = close_loop(triple, J)
        return closed[-1], closed

    return scan(step, J_final, triples, reverse=True)[1]


@checked
def _evaluate(model: Model, J_final: Signal, t: Array, *, quantity: str) -> tuple[Array, Checks]:
    t, checks = in_horizon(model, "t", t)
    complaint = "`J_final` must be finite and positive semidefinite."
    checks[complaint] = is_semidefinite(J_final.value, model)
    stops = model.t0 + (model.t1 - model.t0) * (np.arange(1, _STOPS) / _STOPS)
    breaks, _ = in_horizon(model, "breaks", model.break_times())
    times = jnp.concatenate([t.ravel(), stops, breaks])
    order, rank = ordering(times)
    knots = jnp.append(times[order], model.t1)
    _, _, J = sweep(flows(model.plant, knots[:-1], knots[1:]), symmetric(J_final.value))
    J = J[rank[: t.size]].reshape(t.shape + J.shape[1:])
    if quantity == "dual":
        complaint = "J(t) is singular, so it has no dual. Give a positive definite `J_final`."
        checks[complaint] = is_definite(J)
        return symmetric(pivoted_inverse(J)), checks
    return (matmul(input_map(model.plant, t), J) if quantity == "gain" else J), checks
