"""Public calls that end in a ValueError on bad values, or in NaN where the values are traced."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from .._model.faults import Checks, Faults, checks, first_fault, is_in_horizon
from .._model.signals import Numbers, as_numbers
from .._model.standard import Model
from .._precision import is_traced, precise
from .adaptive import MAX_STEPS

_NOT_FINITE = (
    "The result is not finite. Either it overflows or is lost in rounding, so shorten the horizon "
    "or give `Q` a weight on the unstable modes; or a function of time gives NaN or needs over "
    f"{MAX_STEPS} steps between two times, so list more `breaks`."
)


def checked(fn: Callable[..., tuple[PyTree, Checks]]) -> Callable[..., Any]:
    """Like `precise`, for an `fn(model, ...)` that returns its result and its own checks."""

    @functools.wraps(fn)
    def guarded(model: Model, *args: PyTree, **static: Any) -> tuple[PyTree, Faults]:
        result, own = fn(model, *args, **static)
        finite = jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(result)])
        faults = first_fault(checks(model) | own | {_NOT_FINITE: finite})
        poison = jnp.where(faults.found, jnp.nan, 1)
        return jax.tree.map(lambda leaf: leaf * poison, result), faults

    compiled = precise(guarded)

    @functools.wraps(fn)
    def call(*args: PyTree, **static: Any) -> PyTree:
        result, faults = compiled(*args, **static)
        if not is_traced(faults) and int(faults.first) >= 0:
            raise ValueError(faults.message)
        return result

    return call


def as_array(name: str, value: Numbers) -> Numbers:
    if value is None or callable(value):
        raise TypeError(f"`{name}` must be a number or an array.")
    return as_numbers(name, value)


def in_horizon(model: Model, name: str, t: Float[Array, "..."]) -> tuple[Array, Checks]:
    """`t` with any rounding beyond the horizon removed, and the check that there was no more."""
    check = {f"`{name}` must lie in the horizon [t0, t1].": is_in_horizon(model, t)}
    return clamp(t, model.t0, model.t1), check


def clamp(t: Array, low: Array, high: Array) -> Array:
    """Unlike `jnp.clip`, it leaves a time on a limit its whole derivative."""
    return jnp.where(t < low, low, jnp.where(t > high, high, t))
