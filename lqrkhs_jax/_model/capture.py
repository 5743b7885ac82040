"""Turns a user's function into a pytree: its numbers as leaves, and its operations as structure.

Derivatives then reach whatever the function closes over, and a function that differs from an
earlier one only in its numbers reuses the compiled solver.
"""

from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree


class _Operations:
    """A jaxpr that compares by structure, where JAX compares by identity."""

    def __init__(self, jaxpr: Any) -> None:
        self.jaxpr, self.key = jaxpr, _structure(jaxpr)
        self.digest = hash(self.key)

    def __hash__(self) -> int:
        return self.digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Operations) and self.key == other.key


class Captured(eqx.Module):
    """A function that runs in the precision it was written for, and returns float64."""

    numbers: tuple[ArrayLike, ...]
    operations: _Operations = eqx.field(static=True)

    @property
    def output(self) -> jax.ShapeDtypeStruct:
        return self.operations.jaxpr.outvars[0].aval

    def __call__(self, *args: PyTree) -> Array:
        jaxpr = self.operations.jaxpr
        values = [*self.numbers, *jax.tree.leaves(args)]
        cast = [jnp.asarray(x, var.aval.dtype) for x, var in zip(values, jaxpr.invars, strict=True)]
        return jnp.asarray(jax.core.eval_jaxpr(jaxpr, (), *cast)[0], float)  # pyright: ignore[reportAttributeAccessIssue]


def capture(name: str, fn: Callable[..., Any], *examples: PyTree) -> Captured:
    """Traces `fn` on arguments shaped like `examples`. Errors call it `name`."""
    try:
        closed = jax.make_jaxpr(lambda *args: jnp.asarray(fn(*args)))(*examples)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"`{name}` cannot be traced by JAX. Write it with `jax.numpy` rather than NumPy or "
            "`math`, and with `jnp.where` rather than `if`."
        ) from error
    if jnp.issubdtype(closed.out_avals[0].dtype, jnp.complexfloating):
        raise TypeError(f"`{name}` returns complex numbers. Give a real realisation.")
    numbers, variables = list(closed.consts), list(closed.jaxpr.constvars)

    def hoist(atom: Any) -> Any:
        dtype = atom.aval.dtype
        if not isinstance(atom, jex.Literal) or not jnp.issubdtype(dtype, jnp.floating):
            return atom
        numbers.append(np.asarray(atom.val, dtype))
        variables.append(jex.Var(atom.aval))
        return variables[-1]

    equations = [eqn.replace(invars=list(map(hoist, eqn.invars))) for eqn in closed.jaxpr.eqns]
    variables, info = variables + closed.jaxpr.invars, closed.jaxpr.debug_info.with_unknown_names()
    jaxpr = jex.Jaxpr([], variables, closed.jaxpr.outvars, equations, closed.jaxpr.effects, info)
    numbers = [x if isinstance(x, jax.Array) else np.array(x) for x in numbers]
    return Captured(tuple(numbers), _Operations(jaxpr))


def _structure(item: Any) -> Hashable:
    """A key that two jaxprs, or two of their parameters, share if they compute the same thing."""
    if isinstance(item, tuple | list):
        return tuple(map(_structure, item))
    if isinstance(item, np.ndarray | jax.Array):
        return item.shape, np.asarray(item).tobytes()
    if not isinstance(item, jex.Jaxpr | jex.ClosedJaxpr):
        return item if isinstance(item, Hashable) else id(item)
    jaxpr, order = getattr(item, "jaxpr", item), {}

    def atoms(variables: Any) -> Hashable:
        return tuple(
            (np.asarray(v.val).tobytes() if isinstance(v, jex.Literal) else index(v), v.aval)
            for v in variables
        )

    def index(variable: Any) -> int:
        return order.setdefault(variable, len(order))

    def parameters(eqn: Any) -> Hashable:
        # A custom rule is wrapped afresh on each trace, so its source location stands for it.
        return tuple(
            (key, value.debug_info.func_src_info if key == "jvp_jaxpr_fun" else _structure(value))
            for key, value in eqn.params.items()
        )

    return (
        _structure(getattr(item, "consts", ())),
        atoms([*jaxpr.constvars, *jaxpr.invars]),
        tuple((e.primitive, atoms(e.invars), atoms(e.outvars), parameters(e)) for e in jaxpr.eqns),
        atoms(jaxpr.outvars),
    )
