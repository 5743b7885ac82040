"""How a solve can end."""

from typing import Any

import equinox as eqx
import jax
import numpy as np


class RESULTS(eqx.Enumeration):
    successful = ""
    infeasible = (
        "The constraints conflict: no trajectory meets them all. Loosen a limit, lengthen the "
        "horizon, or give a bound a `penalty`."
    )
    mesh_too_coarse = (
        "No trajectory on this mesh was shown to meet the constraints, and they were not proved "
        "to conflict. Give more `knots` or raise `intervals`, list in `breaks` every time at which "
        "a function jumps, and leave some room between limits."
    )
    inaccurate = (
        "The trajectory is feasible, but its cost may be further than `rtol` from the optimum. "
        "Raise `intervals` or `rtol`."
    )
    max_steps_reached = "The interior-point method ran out of steps. Raise `max_steps`."
    stalled = (
        "The interior-point method stopped making progress. The constraints probably leave almost "
        "no room, or the cost has no minimum: loosen a limit, or give a bound a `penalty`."
    )
    not_unique = (
        "The costs and constraints do not determine the free start. Give `x0`, or add a `Target` "
        "at `t0` as a prior."
    )
    invalid_input = (
        "The problem has a NaN, t1 <= t0, a time outside the horizon, an R that is not positive "
        "definite, an indefinite Q or weight, or a loss that is not convex. Solve it outside any "
        "JAX transformation to have the argument named."
    )


class SolveError(RuntimeError):
    """Raised when a solve with `throw=True` fails outside any JAX transformation."""


def first_of(*outcomes: tuple[Any, Any], otherwise: Any) -> RESULTS:
    """The result in the first (condition, result) pair whose condition holds."""
    for condition, result in reversed(outcomes):
        otherwise = RESULTS.where(condition, result, otherwise)
    return otherwise


def names_of(result: RESULTS) -> Any:
    """A name, or an array of them. Read on the host, where comparing would launch device work."""
    return _NAMES[np.asarray(jax.tree.leaves(result)[0])]


_NAMES = np.array(list(RESULTS._name_to_item))  # pyright: ignore[reportAttributeAccessIssue]
