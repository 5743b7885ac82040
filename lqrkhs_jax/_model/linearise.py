"""The linear model of a nonlinear plant."""

from collections.abc import Callable
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .signals import Timed, as_numbers
from .system import System


def linearise(
    f: Callable[[Array, Array, Array], ArrayLike],
    x: Timed,
    u: Timed,
    Q: Timed = None,
    R: Timed = None,
    **labels: Any,
) -> tuple[System, Timed]:
    """The `System` and `drift` with A x + B u + drift ≈ f(t, x, u) near the given `x` and `u`.

    Each of those is a vector, or a cheap function of time, such as `Samples` of a solution. The
    model is in the plant's own coordinates, not in deviations. It is constant if they are and `f`
    ignores time. Otherwise list their jumps and kinks in the problem's `breaks`. `Q`, `R` and the
    labels go to `System`.
    """
    state, control = _of_time("x", x), _of_time("u", u)

    def rate(t: Array, x: Array, u: Array) -> Array:
        value = jnp.atleast_1d(jnp.asarray(f(t, x, u)))
        if value.shape != x.shape:
            raise ValueError(f"`f` returns shape {value.shape}, but `x` has shape {x.shape}.")
        return value

    def expansion(t: Array) -> tuple[Array, Array, Array]:
        x, u = state(t), control(t)
        A, B = jax.jacfwd(rate, (1, 2))(t, x, u)
        return A, B, rate(t, x, u) - A @ x - B @ u

    if _uses_time(expansion):
        A, B, drift = (lambda t, i=i: expansion(t)[i] for i in range(3))
    else:
        A, B, drift = expansion(jnp.zeros(()))
    return System(A, B, Q, R, **labels), drift


def _of_time(name: str, value: Timed) -> Callable[[Array], Float[Array, " size"]]:
    value = value.evaluate if isinstance(value, diffrax.AbstractPath) else as_numbers(name, value)

    def vector(t: Array) -> Array:
        result = jnp.atleast_1d(jnp.asarray(value(t) if callable(value) else value, float))
        if result.ndim != 1:
            raise ValueError(
                f"`{name}` has shape {result.shape}, but must be a vector or a function of time. "
                "For a sampled trajectory, pass `Samples(ts, values)`."
            )
        return result

    return vector


def _uses_time(fn: Callable[[Array], Any]) -> bool:
    """Constant matrices get exponentials, which are far cheaper than an ODE solve."""
    jaxpr = jax.make_jaxpr(fn)(jnp.zeros(())).jaxpr
    operands = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    return any(atom is jaxpr.invars[0] for atom in operands)
