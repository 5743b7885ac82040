"""Seeded problems of the kinds that mislead a solver. Each is feasible, or not, by construction.

Those that take a `Family` have its shapes, and share its compilation.
"""

import equinox as eqx
import numpy as np
import scipy.linalg
from random_problems import Drawn, Family, draw
from scipy.optimize import minimize_scalar
from splines import Spline

import lqrkhs_jax as lq

LONGEST_CHAIN, STOPS = 5, 5


class Price(eqx.Module):
    of_states: np.ndarray

    def __call__(self, x):
        return self.of_states @ x


def generator(name: str, seed: int):
    return np.random.default_rng([seed, *name.encode()])


def decades(rng, low, high, size=None):
    return 10 ** rng.uniform(low, high, size)


def padded(array, shape, fill=0.0):
    array = np.array(array, float, ndmin=len(shape))
    widths = [(0, wanted - found) for found, wanted in zip(array.shape, shape, strict=True)]
    return np.pad(array, widths, constant_values=fill)


def shaped(family, A, B, x0, t1, limits, Q=0.0, R=1.0, reference=0.0, pin=(0.0, 0.0), weight=0.0):
    """A problem with one input, given the shapes of `family` by idle states, inputs and rows.

    `limits` has a (C, D, lower, upper) for each row, and `pin` is a (C, value) at t1. The `weight`
    is on the final distance from the reference.
    """
    n, m, rows, t1 = family.states, family.inputs, family.inputs + family.rows, float(t1)
    C, D, lower, upper = zip(*limits, strict=True)
    constraints = [
        lq.Bound(
            padded([padded(row, (n,)) for row in C], (rows, n)),
            padded(lower, (rows,), -np.inf),
            padded(upper, (rows,), np.inf),
            padded(np.c_[list(D)], (rows, m)),
        ),
        lq.Bound(np.zeros(n), upper=np.array(1.0), during=(0.0, t1)),
        lq.Waypoint(t1, np.array(float(pin[1])), padded(pin[0], (n,))),
    ]
    system = lq.System(padded(A, (n, n)), padded(B, (n, m)), padded(Q, (n, n)), R * np.eye(m))
    reference = padded(reference, (n,))
    costs = [lq.Target(t1, reference, padded(weight, (n, n)))]
    return lq.Problem(
        system, 0.0, t1, padded(x0, (n,)), np.zeros(n), reference, (), constraints, costs
    )


def extreme_weight(family: Family, seed: int) -> Drawn:
    """A random problem whose input is nearly free, or very dear."""
    drawn, factor = draw(family, seed), decades(generator("weight", seed), -14, 6)
    problem = eqx.tree_at(lambda p: p.system.R, drawn.problem, replace_fn=lambda R: factor * R)
    return drawn._replace(problem=problem, labels=(*drawn.labels, f"R × {factor:.0e}"))


def far_clock(family: Family, seed: int) -> Drawn:
    """A random problem that starts long before or after t = 0."""
    drawn, rng = draw(family, seed), generator("clock", seed)
    # The clock still ticks millions of times in the horizon, so rounding keeps what is feasible.
    t0 = min(rng.choice([1.7e9, decades(rng, 3, 9)]), 1.7e9 * drawn.problem.t1)
    t0 = float(rng.choice([-1, 1]) * t0)

    def times(p):
        return p.t0, p.t1, *p.constraints[1].during, p.constraints[2].t, p.costs[0].t

    problem = eqx.tree_at(times, drawn.problem, replace_fn=lambda t: t0 + t)
    return drawn._replace(problem=problem, labels=(*drawn.labels, f"t0 = {t0:.1e}"))


def least_fuel(seed: int) -> Drawn:
    """Two opposed thrusters dock a mass, which may be damped or sprung. The third state is fuel."""
    rng = generator("fuel", seed)
    T, most, R = decades(rng, 0, 3), decades(rng, -3, 1), decades(rng, -14, 6)
    kind = rng.choice(["free", "damped", "sprung"])
    spring, damping = (
        (kind == "sprung") * rng.uniform(1, 12),
        (kind == "damped") * rng.uniform(0, 4),
    )
    A = np.array([[0, 1, 0], [-((spring / T) ** 2), -damping / T, 0], [0, 0, 0]])
    B = np.array([[0.0, 0], [1, -1], [1, 1]])
    # The start is where a witness, run backwards from the dock, ends.
    step = scipy.linalg.expm(-padded(np.c_[A, B[:, 0]], (4, 4)) * T / 4)
    x0 = np.zeros(3)
    for thrust in most * rng.uniform(-0.95, 0.95, 4):
        x0 = step[:3] @ np.r_[x0, thrust]
    constraints = [
        lq.Bound(lower=np.zeros(2), upper=np.full(2, most)),
        lq.Waypoint(T, np.zeros(2), np.eye(2, 3)),
    ]
    system, costs = lq.System(A, B, R=R * np.eye(2)), [lq.Loss(T, Price(np.eye(3)[2]))]
    problem = lq.Problem(system, 0.0, T, x0 * [1, 1, 0], constraints=constraints, costs=costs)
    return Drawn(problem, True, (str(kind), f"R = {R:.0e}"))


def close_waypoints(bounded: bool, seed: int) -> Drawn:
    """A chain of integrators goes from rest to rest through points, some of them close together."""
    rng = generator("waypoints", seed)
    order, T = int(rng.integers(2, LONGEST_CHAIN + 1)), decades(rng, -1, 3)
    close = rng.permutation(STOPS + 1) < rng.integers(1, 4)
    gaps = rng.uniform(0.3, 1, STOPS + 1) * ~close
    gaps = np.where(close, decades(rng, -4, -1.5, STOPS + 1), gaps / gaps.sum())
    times = np.cumsum(gaps) * T
    # Either the points lie on a smooth curve, or each is anywhere.
    smooth, length, T = rng.random() < 0.5, decades(rng, -2, 2), float(times[-1])
    values = (
        np.sin(rng.uniform(2, 6) * times / T) ** order if smooth else rng.normal(size=len(gaps))
    )
    values, n = length * values, LONGEST_CHAIN
    spline, labels = Spline(order, times, values), (f"order {order}", f"gap {gaps.min():.0e}")
    constraints = [
        lq.Waypoint(float(t), np.array([value]), np.eye(1, n))
        for t, value in zip(times[:-1], values, strict=False)
    ]
    constraints.append(lq.Waypoint(T, values[-1] * np.eye(n)[0], padded(np.eye(order), (n, n))))
    optimum = spline.cost
    if bounded:
        bound, extra = ceiling(spline, np.r_[0, times], np.r_[0, values], rng)
        constraints, optimum = [*constraints, bound], optimum + extra
        labels += ("active" if extra else "idle",)
    system = lq.System(padded(np.eye(order, k=1), (n, n)), np.eye(n)[:, [order - 1]])
    problem = lq.Problem(system, 0.0, T, np.zeros(n), constraints=constraints)
    return Drawn(problem, True, (*labels, *["smooth"] * smooth), optimum)


def ceiling(spline, times, values, rng):
    """A bound that is idle, or that the optimum touches once, and what it adds to the cost."""
    grids = np.linspace(times[:-1], times[1:], 34, axis=1)[:, 1:-1]
    free = np.array([[spline.at(t)[0] for t in grid] for grid in grids])
    sign = np.sign(free.flat[np.abs(free).argmax()])
    C, free = sign * np.eye(LONGEST_CHAIN)[0], sign * free
    overshoots = free.max(1) - np.maximum(sign * values[:-1], sign * values[1:])
    k = overshoots.argmax()
    if overshoots[k] > 1e-3 * free.max() and rng.random() < 0.6:
        limit = free[k].max() - rng.uniform(0.05, 0.4) * overshoots[k]

        def added(t):
            position, variance = spline.at(t)
            return max(sign * position - limit, 0) ** 2 / variance

        start, step = max(grids[k], key=added), grids[k, 1] - grids[k, 0]
        found = minimize_scalar(lambda s: -added(start + s * step), bounds=(-0.99, 0.99))
        touch = start + found.x * step
        position, variance = spline.at(touch)
        moves = np.array([spline.covariance(touch, t) for t in grids[k]]) / variance
        if (free[k] - (sign * position - limit) * moves).max() <= limit + 1e-9 * overshoots[k]:
            during = float(times[k]), float(times[k + 1])
            return lq.Bound(C, upper=np.array(limit), during=during), added(touch)
    limit = max(free.max(), np.abs(values).max()) * rng.uniform(1.2, 10)
    return lq.Bound(C, upper=np.array(limit), during=(0.0, float(times[-1]))), 0.0


def saturated(family: Family, seed: int) -> Drawn:
    """An unstable plant with a limited input, which may or may not be able to hold it back."""
    rng = generator("saturated", seed)
    growth, rate, most = rng.uniform(1, 60), decades(rng, -1, 1), decades(rng, -1, 1)
    kind = rng.choice(["runaway", "held", "spiral", "under a ceiling", "through a ceiling"])
    start = rng.uniform(0.2, 0.99) if kind == "held" else 1 + decades(rng, -2, 1)
    # The first mode obeys z' = rate (z + u / most), so that at best z = 1 + (start − 1) e^(rate t).
    modes = np.diag([1.0, -rng.uniform(0, 3)])
    if kind == "spiral":
        modes = np.eye(2) + rng.uniform(0.2, 1.5) * np.array([[0, 1], [-1, 0]])
    V = np.eye(2) + rng.choice([0, 1]) * rng.uniform(-0.6, 0.6, (2, 2))
    inverse, best = np.linalg.inv(V), 1 + (start - 1) * np.exp(growth)
    limits = [(0, 1, -most, most)]
    if "ceiling" in kind:
        room = decades(rng, -2, 1) if kind == "under a ceiling" else -decades(rng, -2, -0.01)
        limits.append((inverse[0], 0, -np.inf, best * (1 + room)))
    A, B = rate * V @ modes @ inverse, rate / most * V @ [[1], [rng.normal()]]
    running = rng.random() < 0.8
    weights = {"Q": running * np.eye(2), "weight": (not running or rng.random() < 0.3) * np.eye(2)}
    x0, R = V @ [start, rng.normal()], decades(rng, -3, 1)
    problem = shaped(family, A, B, x0, growth / rate, limits, R=R, **weights)
    return Drawn(problem, kind != "through a ceiling", (str(kind), f"growth e^{growth:.0f}"))


def long_arc(family: Family, seed: int) -> Drawn:
    """A chain of integrators that spends up to 99.9% of its time on a speed limit, or on a wall."""
    rng = generator("arc", seed)
    order = int(rng.integers(2, min(family.states, 3) + 1))
    kind = rng.choice(["cruise", "cruise", "wall", "too far"], p=[0.3, 0.3, 0.3, 0.1])
    ramp, limit, ratio = decades(rng, -1, 1), decades(rng, -1, 2), decades(rng, 1, 3)
    A, B, unit, T = np.eye(order, k=1), np.eye(order)[:, -1:], np.eye(order), ramp * ratio
    if kind == "wall":
        limits, Q = [(unit[0], 0, -np.inf, limit)], np.diag(unit[0])
        aim = {"Q": Q, "R": ramp ** (2 * order), "reference": limit * rng.uniform(1.05, 3)}
    else:
        distance = limit * (T - ramp if kind == "cruise" else T * (1 + decades(rng, -2, 0)))
        limits, aim = [(unit[1], 0, -np.inf, limit)], {"pin": (unit[0], distance)}
    problem = shaped(family, A, B, np.zeros(order), T, limits, **aim)
    # A parabolic rise to the limit, which lasts three ramps, loses the distance of one.
    optimum = 4 * limit**2 / (9 * ramp) if kind == "cruise" and order == 2 else None
    labels = str(kind), f"order {order}", f"{ratio:.0f} ramps"
    return Drawn(problem, kind != "too far", labels, optimum)


def fast_zero(family: Family, seed: int) -> Drawn:
    """A mass is pulled against a row with a fast zero. If that is unstable, the arc ends early."""
    rng = generator("zero", seed)
    lag, R = rng.choice([-1, -1, 1]) * decades(rng, -4, -0.7), decades(rng, -6, -1)
    mixed = rng.random() < 0.6
    row = ([0, 1], lag, -np.inf, 1) if mixed else ([1, lag], 0, -np.inf, 1)
    aim = {"Q": np.diag([not mixed, mixed or rng.random()]), "R": R, "reference": [3, 3]}
    problem = shaped(family, np.eye(2, k=1), [[0], [1]], [0.5, 0.5], 1, [row], **aim)
    return Drawn(problem, True, ("mixed" if mixed else "state", f"zero at {-1 / lag:.0e}"))


def tanks(family: Family, seed: int) -> Drawn:
    """Empty tanks in a row, none of which can hold less than nothing. The last is to be filled."""
    rng = generator("tanks", seed)
    n = int(rng.integers(max(family.states - 1, 2), family.states + 1))
    rates, unit = decades(rng, -1, 0.5, n), np.eye(n)
    brims = np.where(rng.random(n) < 0.3, decades(rng, -0.5, 0.5, n), np.inf)
    limits = [(0, 1, 0, decades(rng, -0.5, 1)), *((unit[i], 0, 0, brims[i]) for i in range(n))]
    A, T, R = np.diag(rates[:-1], -1) - np.diag(rates), decades(rng, 0.3, 1.7), decades(rng, -3, 1)
    aim = {"Q": np.diag(unit[-1]), "R": R, "reference": unit[-1]}
    return Drawn(
        shaped(family, A, unit[:, :1], np.zeros(n), T, limits, **aim), True, (f"{n} tanks",)
    )
