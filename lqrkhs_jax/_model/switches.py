"""The operations at which a function of time can jump, kink or change faster than samples show.

Each gives a label that is constant while it behaves smoothly, and the argument whose crossing of a
level changes that label. Only the arguments of jumps and kinks carry derivatives.
"""

import dataclasses
import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.extend.core as jex
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike

from .capture import Captured, apply, body_of, name_of, scan_counts

_SATURATION = 30.0
"""Beyond ±this, exp and its kin are within 1e-13 of their asymptotes."""
_HIGH_POWER = 8
"""A power above this makes peaks as an exponential does."""
_ROUNDINGS = 4
_BITS_PER_SCALE = 12
_SCALES = 4
"""Functions with no scale of their own get a label for each factor of 2¹², this many each way."""

_SATURATING = ["exp", "exp2", "expm1", "tanh", "logistic", "erf", "erfc", "sinh", "cosh"]
_SINGULAR_AT_ZERO = ["sqrt", "rsqrt", "cbrt", "log"]
_READ_AS_A_WHOLE = "searchsorted", "logaddexp", "expm", "own"
"""The first has one jump for many comparisons, and the branches inside the next two agree."""


class Kind(enum.IntEnum):
    JUMP = 0
    KINK = 1
    FLANK = 2  # an exponential leaves its asymptote
    POLE = 3  # a denominator, or the argument of a root or a logarithm, changes its scale


class Switch(eqx.Module):
    """`expected` is how many changes of its labels to leave room for, or None if unlimited.

    A label that changes while its argument stays within `noise` of zero makes no break.
    """

    label: Array
    argument: Array
    kind: Kind = eqx.field(static=True)
    expected: int | None = eqx.field(static=True)
    noise: ArrayLike = 0.0


class _Value(NamedTuple):
    array: Array
    varies: bool  # with time, between the changes of earlier labels
    repeats: bool = False  # whether a periodic function of time went into it
    terms: Sequence[Array] = ()  # those that may have cancelled, if it is a sum


def switches(fn: Captured, t: Array) -> list[Switch]:
    *numbers, t = fn.operands(t)
    inputs = [*(_Value(x, False) for x in numbers), _Value(t, True)]
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        return _walk(fn.operations.jaxpr, inputs)[1]


def _walk(closed: Any, args: Sequence[_Value]) -> tuple[list[_Value], list[Switch]]:
    jaxpr, found = getattr(closed, "jaxpr", closed), []
    given = [*(_Value(x, False) for x in getattr(closed, "consts", ())), *args]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atom: Any) -> _Value:
        return _Value(atom.val, False) if isinstance(atom, jex.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        outputs, own = _step(eqn, list(map(read, eqn.invars)))
        values.update(zip(eqn.outvars, outputs, strict=True))
        found += own
    return list(map(read, jaxpr.outvars)), found


def _step(eqn: Any, inputs: Sequence[_Value]) -> tuple[list[_Value], list[Switch]]:
    name, body = eqn.primitive.name, body_of(eqn)
    arrays, varies = [x.array for x in inputs], any(x.varies for x in inputs)
    if name_of(eqn) in _READ_AS_A_WHOLE:
        name = name_of(eqn)
    elif varies and body is not None and name != "custom_jvp_call":
        return _walk(body, inputs)
    results = apply(eqn, *arrays)
    repeats = any(x.repeats for x in inputs) or (varies and name in ("sin", "cos", "tan", "rem"))
    terms = arrays if name in ("add", "sub") else ()
    outputs = [_Value(x, varies and _is(x, jnp.inexact), repeats, terms) for x in results]
    if not varies:
        return outputs, []
    if name == "cond":
        return outputs, [s for body in eqn.params["branches"] for s in _walk(body, inputs[1:])[1]]
    if name == "scan":
        return outputs, _in_scan(eqn, inputs, repeats)
    if name == "custom_jvp_call":
        # A custom rule has the last word on what a jump within it adds to the derivative.
        inner = _walk(body, inputs)[1]
        return outputs, [lax.stop_gradient(s) if s.kind == Kind.JUMP else s for s in inner]
    found = _of_operation(name, eqn.params, inputs, results[0]) if results else []
    return outputs, [dataclasses.replace(s, expected=None) if repeats else s for s in found]


def _in_scan(eqn: Any, inputs: Sequence[_Value], repeats: bool) -> list[Switch]:
    (fixed, carried), length = scan_counts(eqn), eqn.params["length"]
    stacked = inputs[fixed + carried :]

    def step(carry: list[Array], xs: list[Array]) -> tuple[list[Array], list[Switch]]:
        state = [_Value(x, _is(x, jnp.inexact), repeats) for x in carry]
        slices = [value._replace(array=x, terms=()) for value, x in zip(stacked, xs, strict=True)]
        outputs, found = _walk(eqn.params["jaxpr"], [*inputs[:fixed], *state, *slices])
        return [x.array for x in outputs[:carried]], found

    first, xs = [x.array for x in inputs[fixed : fixed + carried]], [x.array for x in stacked]
    found = lax.scan(step, first, xs, length, eqn.params["reverse"])[1]
    return [dataclasses.replace(s, expected=s.expected and s.expected * length) for s in found]


def _of_operation(
    name: str, params: dict[str, Any], inputs: Sequence[_Value], result: Array
) -> list[Switch]:
    if not _is(inputs[0].array, jnp.floating) or not jnp.size(inputs[0].array):
        return []
    x, y = jnp.asarray(inputs[0].array), inputs[-1].array
    match name:
        case "lt" | "le" | "gt" | "ge":
            return [_switch(Kind.JUMP, result, x - y)]
        case "sign" | "bitcast_convert_type":
            return [_switch(Kind.JUMP, jnp.sign(x), x)]
        case "floor" | "ceil" | "round":
            return [Switch(result, x, Kind.JUMP, None)]
        case "convert_element_type" if jnp.issubdtype(result.dtype, jnp.integer):
            return [Switch(result, x, Kind.JUMP, None)]
        case "rem":
            # The quotient itself may round across a whole number too soon.
            return [Switch(jnp.round((x - result) / y), x / y, Kind.JUMP, None)]
        case "searchsorted" if x.ndim == 1:
            before, after = (y - x[jnp.clip(result - k, 0, x.size - 1)] for k in (1, 0))
            nearest = jnp.where(abs(before) < abs(after), before, after)
            return [Switch(result, nearest, Kind.JUMP, x.size * y.size)]
        case "argmax" | "argmin":
            return [_contest(Kind.JUMP, x if name == "argmax" else -x, params["axes"])]
        case "reduce_max" | "reduce_min":
            return [_contest(Kind.KINK, x if name == "reduce_max" else -x, params["axes"])]
        case "atan2":
            return [_switch(Kind.JUMP, x < 0, x), _pole(abs(x) + abs(y))]
        case "abs":
            return [_kink(inputs[0], _Value(jnp.zeros((), x.dtype), False))]
        case "max" | "min":
            return [_kink(*inputs)]
        case "clamp":
            return [_kink(inputs[1], end) for end in inputs[::2]]
        case "logaddexp":
            return [_flank(x - y)]
        case "div" if inputs[1].varies:
            return [_pole(y)]
        case "log1p":
            return [_pole(1 + x)]
        case "atan" | "asinh":
            return [_pole(1 + x * x)]
        case "pow":
            is_high = abs(y) > _HIGH_POWER
            return [_flank(y * jnp.log(jnp.where(is_high, abs(x), 1))), _pole(x)]
        case "integer_pow":
            power = params["y"]
            peaks = [_flank(power * jnp.log(abs(x)))] if abs(power) > _HIGH_POWER else []
            return peaks + ([_pole(x)] if power < 0 else [])
    return [_flank(x)] if name in _SATURATING else [_pole(x)] if name in _SINGULAR_AT_ZERO else []


def _switch(kind: Kind, label: Array, argument: Array, crossings: int = 2) -> Switch:
    """By default, with room for its argument to go there and back."""
    return Switch(label, argument, kind, crossings * label.size)


def _kink(first: _Value, second: _Value) -> Switch:
    x, y = jnp.asarray(first.array), second.array
    size = sum(abs(term) for value in (first, second) for term in value.terms or [value.array])
    noise = lax.stop_gradient(_ROUNDINGS * jnp.finfo(x.dtype).eps * size)
    return dataclasses.replace(_switch(Kind.KINK, x < y, x - y), noise=noise)


def _contest(kind: Kind, x: Array, axes: Sequence[int]) -> Switch:
    """Whether each entry trails the largest of the others along `axes`."""
    count = math.prod(x.shape[axis] for axis in axes)
    x = jnp.moveaxis(x, axes, range(len(axes))).reshape(count, -1)
    padded = jnp.pad(x, [(1, 1), (0, 0)], constant_values=-jnp.inf)
    others = jnp.maximum(lax.cummax(padded)[:-2], lax.cummax(padded, reverse=True)[2:])
    return _switch(kind, x < others, x - others)


def _flank(x: Array) -> Switch:
    x = lax.stop_gradient(x)
    label = 1 * (x > _SATURATION) - 1 * (x < -_SATURATION)
    return Switch(label, abs(x) - _SATURATION, Kind.FLANK, 4 * x.size, noise=1.0)


def _pole(x: Array) -> Switch:
    logarithm = jnp.log(abs(lax.stop_gradient(x)))
    scale = jnp.round(logarithm / (_BITS_PER_SCALE * math.log(2)))
    return _switch(Kind.POLE, jnp.clip(scale, -_SCALES, _SCALES), logarithm, 2 * _SCALES)


def _is(x: Array, kind: Any) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, kind)
