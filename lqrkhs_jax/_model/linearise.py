"""The linear model of a nonlinear plant."""

import functools
from collections.abc import Callable
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .capture import full_precision
from .signals import Piecewise, Samples, Timed, as_numbers, domain_of, path_of
from .system import System

_SAMPLES = 64


class AbstractSolution(eqx.Module):
    """What `linearise` needs to know of the owner of an `x` or `u` that it should sample."""

    knots: eqx.AbstractVar[Float[Array, " knots"]]


def linearise(
    f: Callable[[Array, Array, Array], ArrayLike],
    x: Timed,
    u: Timed,
    Q: Timed = None,
    R: Timed = None,
    **labels: Any,
) -> tuple[System, Timed]:
    """The `System` and `drift` with A x + B u + drift ≈ f(t, x, u) near the given `x` and `u`.

    Each of those is a vector, a cheap function of time, or a solution's `x` or `u`, which is
    sampled at 64 times along its mesh. The model is in the plant's own coordinates, not in
    deviations. It is constant if they are and `f` ignores time. `Q`, `R` and the labels go to
    `System`.
    """
    x_times, u_times = _along_mesh(x), _along_mesh(u)
    state, control = _of_time("x", x, x_times), _of_time("u", u, u_times)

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
        sampled = [times for times in (x_times, u_times) if times is not None]
        x_domain, u_domain = (p and domain_of(p) for p in (path_of(x), path_of(u)))
        if sampled or x_domain is not None:
            A = Piecewise(A, jnp.concatenate(sampled) if sampled else None, x_domain)
        if u_domain is not None:
            B = Piecewise(B, None, u_domain)
    else:
        with full_precision():
            A, B, drift = expansion(jnp.zeros(()))
    return System(A, B, Q, R, **labels), drift


def _along_mesh(value: Timed) -> Float[Array, " samples"] | None:
    """Where to sample the method of a solution, or None for any other `value`.

    Evaluating it exactly would put each earlier model inside the next, and compile all of them at
    every use of A. A fixed number of samples also lets each iteration reuse the compiled solver.
    """
    owner = getattr(value, "__self__", None)
    if not isinstance(owner, AbstractSolution) or owner.knots.ndim != 1:
        return None
    knots = owner.knots
    places = jnp.linspace(0, 1, _SAMPLES) * jnp.sum(knots < knots[-1])
    return jnp.interp(places, jnp.arange(len(knots)), knots)


def _of_time(
    name: str, value: Timed, times: Array | None
) -> Callable[[Array], Float[Array, " size"]]:
    if callable(value) and times is not None:
        value = functools.partial(_look_up, Samples(times, value(times)))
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


@jax.jit
def _look_up(samples: Samples, t: Array) -> Array:
    """Compiled, and so not read for breaks, which are declared once for A, B and the drift."""
    return samples(t)


def _uses_time(fn: Callable[[Array], Any]) -> bool:
    """Constant matrices get exponentials, which are far cheaper than an ODE solve."""
    jaxpr = jax.make_jaxpr(fn)(jnp.zeros(())).jaxpr
    operands = [*jaxpr.outvars, *(atom for equation in jaxpr.eqns for atom in equation.invars)]
    return any(atom is jaxpr.invars[0] for atom in operands)
