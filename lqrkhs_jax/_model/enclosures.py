"""Interval arithmetic on a jaxpr: the range of each result, given the range of each argument.

A primitive without a rule is evaluated at both ends of its arguments. That is exact for those that
are monotone or only move entries, as most do, and it samples the others. An index or the predicate
of a `cond` is taken to be one value, which holds wherever no switch of the function is in doubt.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.extend.core as jex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .capture import apply, body_of, name_of, scan_counts


class Range(NamedTuple):
    low: Array
    high: Array


Value = Range | Array
"""An array stands for itself alone, and is cheaper than a `Range`."""


def enclose(closed: Any, *args: Value) -> list[Value]:
    jaxpr = getattr(closed, "jaxpr", closed)
    given = [*getattr(closed, "consts", ()), *args]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> Value:
        return atom.val if isinstance(atom, jex.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        inputs: list[Any] = list(map(read, eqn.invars))
        if not any(isinstance(x, Range) for x in inputs):
            outputs = apply(eqn, *inputs)
        elif name_of(eqn) in _SAMPLED or not all(map(_is_ordered, eqn.invars)):
            outputs = _at_ends(eqn, *inputs)
        elif (body := body_of(eqn)) is not None:
            outputs = enclose(body, *inputs)
        else:
            outputs = _RULES.get(eqn.primitive.name, _at_ends)(eqn, *inputs)
        values.update(zip(eqn.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars))


def as_range(x: Value) -> Range:
    return x if isinstance(x, Range) else Range(x, x)


def _ends(x: Value) -> Sequence[Array]:
    return x if isinstance(x, Range) else [x]


def _hull(values: Sequence[Array]) -> Range:
    """It skips the NaN of 0 · ∞, or of an end outside a function's domain."""
    return Range(functools.reduce(jnp.fmin, values), functools.reduce(jnp.fmax, values))


def _increasing(eqn: Any, *args: Value) -> list[Range]:
    lows, highs = zip(*map(as_range, args), strict=True)
    return list(map(Range, apply(eqn, *lows), apply(eqn, *highs)))


def _at_ends(eqn: Any, *args: Value) -> list[Range]:
    results = zip(_increasing(eqn, *args), eqn.outvars, strict=True)
    return [_hull(x) if _is_ordered(var) else x for x, var in results]


def _is_ordered(var: Any) -> bool:
    return any(jnp.issubdtype(var.aval.dtype, k) for k in (jnp.floating, jnp.integer, jnp.bool))


def _difference(eqn: Any, x: Value, y: Value) -> list[Range]:
    """For what rises with `x` and falls with `y`."""
    return _increasing(eqn, x, Range(*as_range(y)[::-1]))


def _less(eqn: Any, x: Value, y: Value) -> list[Range]:
    return _increasing(eqn, Range(*as_range(x)[::-1]), y)


def _at_corners(eqn: Any, x: Value, y: Value) -> list[Range]:
    return [_hull([apply(eqn, a, b)[0] for a in _ends(x) for b in _ends(y)])]


def _product(eqn: Any, x: Value, y: Value) -> list[Range]:
    if x is y and isinstance(x, Range):
        return [Range(*(end * end for end in _magnitude(x)))]
    return _at_corners(eqn, x, y)


def _unbounded(where: Array, x: Range) -> Range:
    if not jnp.issubdtype(x.low.dtype, jnp.floating):
        return x
    return Range(jnp.where(where, -jnp.inf, x.low), jnp.where(where, jnp.inf, x.high))


def _quotient(eqn: Any, x: Value, y: Value) -> list[Range]:
    [result] = _at_corners(eqn, x, y)
    return [_unbounded((y.low < 0) & (y.high >= 0), result) if isinstance(y, Range) else result]


def _magnitude(x: Range) -> Range:
    nearest = jnp.maximum(jnp.maximum(x.low, -x.high), 0)
    return Range(nearest, jnp.maximum(-x.low, x.high))


def _even(eqn: Any, x: Range) -> list[Range]:
    return _at_ends(eqn, _magnitude(x) if jnp.issubdtype(x.low.dtype, jnp.floating) else x)


def _integer_power(eqn: Any, x: Range) -> list[Range]:
    if eqn.params["y"] % 2 == 0:
        return _even(eqn, x)
    [result] = _at_ends(eqn, x)
    return [_unbounded((x.low < 0) & (x.high >= 0), result) if eqn.params["y"] < 0 else result]


def _power(eqn: Any, x: Value, y: Value) -> list[Range]:
    """The base may be negative, under a whole exponent."""
    bases = [*x, jnp.clip(0, *x)] if isinstance(x, Range) else [x]
    return [_hull([apply(eqn, a, b)[0] for a in bases for b in _ends(y)])]


def _on_domain(low: float, high: float = math.inf) -> Callable[..., list[Range]]:
    return lambda eqn, x: _at_ends(eqn, Range(*(jnp.clip(end, low, high) for end in x)))


def _holds(x: Range, phase: float, period: float) -> Array:
    """Whether `x` holds `phase` plus a multiple of `period`."""
    return jnp.floor((x.high - phase) / period) >= (x.low - phase) / period


def _wave(peak: float) -> Callable[..., list[Range]]:
    def rule(eqn: Any, x: Range) -> list[Range]:
        [(low, high)] = _at_ends(eqn, x)
        top, bottom = (_holds(x, phase, 2 * math.pi) for phase in (peak, peak + math.pi))
        return [Range(jnp.where(bottom, -1, low), jnp.where(top, 1, high))]

    return rule


def _remainder(eqn: Any, x: Value, y: Value) -> list[Range]:
    [result], (low, high) = _at_corners(eqn, x, y), as_range(x)
    turns = _hull([jnp.trunc(a / b) for a in _ends(x) for b in _ends(y)])
    wraps, most = turns.low < turns.high, _hull([abs(b) for b in _ends(y)]).high
    whole = Range(jnp.where(low < 0, -most, 0), jnp.where(high > 0, most, 0))
    return [Range(*(jnp.where(wraps, a, b) for a, b in zip(whole, result, strict=True)))]


def _selection(eqn: Any, which: Value, *cases: Value) -> list[Range]:
    if not isinstance(which, Range):
        return _increasing(eqn, which, *cases)
    return [_hull([end for k in which for end in _increasing(eqn, k, *cases)[0]])]


def _bilinear(eqn: Any, x: Value, y: Value) -> list[Range]:
    """By centres and radii."""

    def product(a: Array, b: Array) -> Array:
        return apply(eqn, a, b)[0]

    if not all(jnp.issubdtype(var.aval.dtype, jnp.floating) for var in eqn.invars):
        return _at_ends(eqn, x, y)
    a, b = ((v.low + v.high) / 2 if isinstance(v, Range) else v for v in (x, y))
    centre, radius = product(a, b), 0
    if isinstance(x, Range):
        radius += product(x.high - a, _magnitude(y).high if isinstance(y, Range) else abs(b))
    if isinstance(y, Range):
        radius += product(abs(a), y.high - b)
    return [Range(centre - radius, centre + radius)]


def _branch(eqn: Any, index: Value, *args: Value) -> list[Range]:
    def branch(body: Any) -> Callable[[], list[Range]]:
        return lambda: list(map(as_range, enclose(body, *args)))

    return lax.switch(as_range(index).low, list(map(branch, eqn.params["branches"])))


def _scan(eqn: Any, *args: Value) -> list[Range]:
    fixed, carried = scan_counts(eqn)

    def step(carry: list[Range], xs: Sequence[Value]) -> tuple[list[Range], list[Range]]:
        results = list(map(as_range, enclose(eqn.params["jaxpr"], *args[:fixed], *carry, *xs)))
        return results[:carried], results[carried:]

    first, xs = list(map(as_range, args[fixed : fixed + carried])), args[fixed + carried :]
    last, ys = lax.scan(step, first, xs, eqn.params["length"], eqn.params["reverse"])
    return [*last, *ys]


_SAMPLED = "searchsorted", "expm", "own"
_INCREASING = """
    add add_any and broadcast_in_dim ceil clamp concatenate copy cumsum erf exp floor logistic
    max min or pad reduce_max reduce_min reduce_sum reshape rev round sign slice split squeeze stack
    stop_gradient tanh transpose
"""
_RULES: dict[str, Callable[..., Sequence[Value]]] = {
    **dict.fromkeys(_INCREASING.split(), _increasing),
    **dict.fromkeys(["sub", "gt", "ge"], _difference),
    **dict.fromkeys(["lt", "le"], _less),
    **dict.fromkeys(["abs", "square", "cosh"], _even),
    **dict.fromkeys(["sqrt", "rsqrt", "log"], _on_domain(0)),
    **dict.fromkeys(["asin", "acos", "atanh"], _on_domain(-1, 1)),
    **dict.fromkeys(["dot_general", "conv_general_dilated"], _bilinear),
    "log1p": _on_domain(-1),
    "mul": _product,
    "div": _quotient,
    "atan2": _at_corners,
    "integer_pow": _integer_power,
    "pow": _power,
    "sin": _wave(math.pi / 2),
    "cos": _wave(0),
    "tan": lambda eqn, x: [_unbounded(_holds(x, math.pi / 2, math.pi), *_at_ends(eqn, x))],
    "rem": _remainder,
    "select_n": _selection,
    "cond": _branch,
    "scan": _scan,
}
