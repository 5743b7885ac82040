"""Costs on the state at given times."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
from jaxtyping import PyTree

from .signals import Numbers, as_numbers


class Target(eqx.Module):
    """The cost (C x(t) − value)ᵀ weight (C x(t) − value). Without C it is on the whole state.

    If `t` has shape (N,), `value` is (N, p) and `weight` a scalar, (p, p) or (N, p, p). A NaN in
    `value` is a missing observation.
    """

    t: Numbers
    value: Numbers
    weight: Numbers
    C: Numbers

    def __init__(self, t: Numbers, value: Numbers, weight: Numbers, C: Numbers = None):
        self.t, self.value = as_numbers("t", t), as_numbers("value", value)
        self.weight, self.C = as_numbers("weight", weight), as_numbers("C", C)


class Loss(eqx.Module):
    """The cost fn(x(t)), or fn(x(t), data), for a smooth convex `fn`.

    If `t` has shape (N,), the costs add up, and each array in `data` has a leading axis N.
    """

    t: Numbers
    fn: Callable[..., Any]
    data: PyTree

    def __init__(self, t: Numbers, fn: Callable[..., Any], data: PyTree = None):
        self.t, self.fn, self.data = as_numbers("t", t), fn, data


class JointLoss(eqx.Module):
    """The cost fn(xs), where xs stacks the states at `ts`, for a smooth convex `fn`."""

    ts: Numbers
    fn: Callable[..., Any]

    def __init__(self, ts: Numbers, fn: Callable[..., Any]):
        self.ts, self.fn = as_numbers("ts", ts), fn
