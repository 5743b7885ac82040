"""A control problem as the user states it."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx

from .constraints import Bound, Waypoint
from .costs import JointLoss, Loss, Target
from .signals import Numbers, Timed, as_numbers
from .system import System


class Problem(eqx.Module):
    """Minimise ∫ (x − reference)ᵀ Q (x − reference) + uᵀ R u dt plus the `costs`, subject to
    x' = A x + B u + drift, x(t0) = x0 and the `constraints`.

    `x0=None` leaves the start free. `breaks` lists times that need a knot, besides the jumps and
    kinks that are read from functions. Shapes are checked by the solver, so a problem may hold a
    batch for `solve_batch`.
    """

    system: System
    t0: Numbers
    t1: Numbers
    x0: Numbers
    drift: Timed
    reference: Timed
    breaks: Numbers
    constraints: tuple[Bound | Waypoint, ...]
    costs: tuple[Target | Loss | JointLoss, ...]

    def __init__(
        self,
        system: System,
        t0: Numbers = 0.0,
        t1: Numbers = 1.0,
        x0: Numbers = None,
        drift: Timed = None,
        reference: Timed = None,
        breaks: Numbers = (),
        constraints: Sequence[Bound | Waypoint] = (),
        costs: Sequence[Target | Loss | JointLoss] = (),
    ):
        if not isinstance(system, System):
            raise TypeError(
                f"`system` must be a `System`, not {type(system).__name__}. For a state-space "
                "model, use `System.from_statespace`."
            )
        self.system, self.x0 = system, as_numbers("x0", x0)
        self.t0, self.t1 = as_numbers("t0", t0), as_numbers("t1", t1)
        self.drift, self.reference = as_numbers("drift", drift), as_numbers("reference", reference)
        self.breaks = as_times("breaks", breaks)
        self.constraints = _as_tuple("constraints", constraints, (Bound, Waypoint))
        self.costs = _as_tuple("costs", costs, (Target, Loss, JointLoss))


def as_times(name: str, times: Numbers) -> Numbers:
    """Python numbers in a sequence stay scalars, so that they need no batch axis in a sweep."""
    if isinstance(times, tuple | list | range):
        return tuple(as_numbers(name, time) for time in times)
    return as_numbers(name, times)


def _as_tuple(name: str, items: Any, kinds: tuple[type, ...]) -> tuple[Any, ...]:
    allowed = " or ".join(f"`{kind.__name__}`" for kind in kinds)
    if isinstance(items, eqx.Module):
        raise TypeError(f"`{name}` must be a list of {allowed}. Put the item in brackets.")
    items = tuple(items)
    for index, item in enumerate(items):
        if not isinstance(item, kinds):
            raise TypeError(f"`{name}[{index}]` must be a {allowed}, not {type(item).__name__}.")
    return items
