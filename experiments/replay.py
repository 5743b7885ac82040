"""Judges a solution without trusting the library, by integrating its input in SciPy."""

from typing import NamedTuple

import jax
import numpy as np
from numpy.polynomial import chebyshev
from scipy.integrate import solve_ivp

import lqrkhs_jax as lq

FIT = (1 + chebyshev.chebpts1(20)) / 2
LOOK = np.unique(np.r_[np.linspace(1e-9, 1 - 1e-9, 120), np.geomspace(1e-7, 0.05, 40)])


class Replay(NamedTuple):
    cost: float
    violation: float  # of hard bounds and waypoints, each relative to its own size
    defect: float  # between the returned states and the replayed ones, likewise


def sample(field, times, shape):
    """A constant or a function of time, at an array of times."""
    if callable(field):
        # Few distinct lengths, so that JAX compiles little.
        padded = np.resize(times, 4 ** int(np.ceil(np.log(times.size) / np.log(4))))
        values = np.asarray(jax.vmap(field)(padded), float)[: times.size]
    else:
        values = np.asarray(field, float)[None]
    if values.ndim == 1:
        unit = np.eye(*shape) if len(shape) == 2 else np.ones(shape)
        values = np.multiply.outer(values, unit)
    values = np.broadcast_to(values.reshape(-1, *shape), (times.size, *shape))
    return values.reshape(*times.shape, *shape)


def replay(problem: lq.Problem, sol: lq.Solution, free: lq.Solution | None = None) -> Replay:
    """Each interval starts from the returned state, so that unstable plants can be judged.

    What rests at zero has no size of its own, and takes it from the solution `free` of bounds.
    """
    knots = np.unique(np.asarray(sol.knots, float))
    times = knots[:-1, None] + np.diff(knots)[:, None] * LOOK
    returned, u, at_knots = (
        np.asarray(y, float) for y in (sol.x(times), sol.u(times), sol.x(knots))
    )
    size = np.abs(returned).max((0, 1))
    natural = None if free is None else (np.asarray(free.x(times)), np.asarray(free.u(times)))
    size = size if natural is None else np.maximum(size, 1e-2 * np.abs(natural[0]).max((0, 1)))
    size = np.where(size > 0, size, size.max() or 1.0)
    x, cost = integrate(problem, sol, knots, at_knots[:-1], np.r_[size, abs(sol.cost) or 1.0])
    misses = [x[:, :-1] - returned, x[:, -1] - at_knots[1:]]
    misses += [] if problem.x0 is None else [at_knots[0] - np.asarray(problem.x0)]

    def miss(point):
        C = np.eye(len(size)) if point.C is None else np.atleast_2d(point.C)
        return np.asarray(sol.x(point.t), float) @ C.T - point.value, np.abs(C) @ size + 1e-300

    worst = [0.0]
    for item in problem.constraints:
        if isinstance(item, lq.Waypoint):
            worst.append(np.abs(np.divide(*miss(item))).max())
        elif item.penalty is None:
            excess, scale = excesses(item, times, x[:, :-1], u)
            if natural is not None:
                scale = np.maximum(scale, 1e-3 * excesses(item, times, *natural)[1])
            worst.append((excess / scale).max())
        else:
            excess = np.maximum(excesses(item, times, x[:, :-1], u)[0], 0).sum(0)
            cost += np.trapezoid((excess * np.asarray(item.penalty)).sum(-1), times).sum()
    for loss in (item for item in problem.costs if isinstance(item, lq.Loss)):
        cost += float(loss.fn(sol.x(loss.t)))
    for target in (item for item in problem.costs if isinstance(item, lq.Target)):
        error = np.atleast_2d(miss(target)[0])
        weight = sample(target.weight, np.zeros(()), error.shape[-1:] * 2)
        cost += np.einsum("ti,ij,tj->", error, weight, error)
    return Replay(cost, max(worst), max(np.abs(m / size).max() for m in misses))


def integrate(problem, sol, knots, starts, size):
    """The states at `LOOK` and at the end of every interval, and the running cost."""
    system, widths, (count, n) = problem.system, np.diff(knots), starts.shape
    times = knots[:-1] + widths * FIT[:, None]
    inputs = np.asarray(sol.u(times), float)
    m, fit = inputs.shape[-1], np.linalg.inv(chebyshev.chebvander(2 * FIT - 1, len(FIT) - 1))
    given = [system.A, system.B, system.Q, system.R, problem.drift, problem.reference]
    defaults, shapes = [0, 0, 0, 1, 0, 0], [(n, n), (n, m), (n, n), (m, m), (n,), (n,)]
    fields = [
        sample(default if field is None else field, times if callable(field) else times[:1], shape)
        for field, default, shape in zip(given, defaults, shapes, strict=True)
    ]

    def slope(s, y):
        weights = np.cos(np.arange(len(FIT)) * np.arccos(np.clip(2 * s - 1, -1, 1))) @ fit
        A, B, Q, R, drift, reference, u = (
            (weights @ f.reshape(len(FIT), -1)).reshape(f.shape[1:]) if len(f) > 1 else f[0]
            for f in (*fields, inputs)
        )
        x, u = (y.reshape(count, -1) * size)[:, :-1, None], u[..., None]
        error = x - reference[..., None]
        rate = (u * (R @ u)).sum(1) + (error * (Q @ error)).sum(1)
        return (np.hstack([(A @ x + B @ u)[..., 0] + drift, rate]) * widths[:, None] / size).ravel()

    first = (np.pad(starts, ((0, 0), (0, 1))) / size).ravel()
    options = {"rtol": 1e-11, "atol": 1e-12, "lband": n, "uband": n}
    run = solve_ivp(slope, (0, 1), first, "LSODA", np.r_[LOOK, 1], **options)
    y = run.y.T.reshape(-1, count, n + 1).swapaxes(0, 1) * size
    return y[..., :-1], y[:, -1, -1].sum()


def excesses(bound, times, x, u):
    """How far each side of each row is beyond its limit, and the sizes of the rows."""
    terms = [(bound.C, x), (1.0 if bound.C is None and bound.D is None else bound.D, u)]
    terms = [(matrix, y) for matrix, y in terms if matrix is not None]
    example = terms[0][0](times[0, 0]) if callable(terms[0][0]) else terms[0][0]
    rows = len(np.atleast_2d(example)) if np.ndim(example) else terms[0][1].shape[-1]
    values = sum(
        (sample(M, times, (rows, y.shape[-1])) * y[..., None, :]).sum(-1) for M, y in terms
    )
    opens, closes = bound.during or (-np.inf, np.inf)
    inside = ((opens <= times) & (times <= closes))[..., None]
    sides = [
        (sign, side) for sign, side in ((1, bound.upper), (-1, bound.lower)) if side is not None
    ]
    limits = np.stack([sign * sample(side, times, (rows,)) for sign, side in sides])
    excess = np.stack([sign * values for sign, _ in sides]) - limits
    sizes = inside * np.maximum(np.abs(values), np.where(np.isfinite(limits), np.abs(limits), 0))
    return np.where(inside, excess, -np.inf), sizes.max((1, 2), keepdims=True) + 1e-300
