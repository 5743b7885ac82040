"""Seeded random problems that are feasible, or infeasible, by construction.

A feasible one has its limits drawn around a witness, which is a simulated trajectory, and a cost
that pulls away from it. Problems of one `Family` have the same shapes, and share one compilation.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from scipy.integrate import solve_ivp

import lqrkhs_jax as lq

PLANTS = ("stable", "unstable", "stiff", "oscillatory", "uncontrollable", "integrators")
FLAWS = ("waypoint outside", "out of reach", "windows overlap", "runaway mode")


class Family(NamedTuple):
    states: int
    inputs: int
    rows: int
    varying: bool = False


class Drawn(NamedTuple):
    problem: lq.Problem
    feasible: bool
    labels: tuple[str, ...]
    optimum: float | None = None  # where it is known exactly


class Wave(eqx.Module):
    mean: np.ndarray
    swing: np.ndarray
    frequency: np.ndarray

    def __call__(self, t):
        return self.mean + self.swing * jnp.sin(self.frequency * t)


def plant(rng, kind, n, m):
    """A and B for a horizon of one."""
    A, B = rng.normal(size=(n, n)) * rng.uniform(1, 6) / np.sqrt(n), rng.normal(size=(n, m))
    growth = rng.uniform(1, 15) if kind == "unstable" and n <= 4 else rng.uniform(0.5, 3)
    A += np.eye(n) * (
        (1 if kind == "unstable" else -0.5) * growth - np.linalg.eigvals(A).real.max()
    )
    if kind == "stiff":
        rates = np.where(rng.random(n) < 0.3, 10 ** rng.uniform(2, 5, n), 1)
        rates[-1] = 10 ** rng.uniform(2, 5)
        A = rates[:, None] * (0.2 * A - 2 * np.eye(n))
        B *= rates[:, None]
    elif kind == "oscillatory":
        A = (A - A.T) * rng.uniform(1, 4) - rng.choice([0, 0.2]) * np.eye(n)
    elif kind == "uncontrollable" and n > 1:
        A[0, 1:], A[0, 0], B[0] = 0, rng.uniform(-3, 1), 0
    elif kind == "integrators":
        links = np.ones(n - 1)
        links[min(-(-n // m), 4) - 1 :: min(-(-n // m), 4)] = 0
        A, B = 3 * np.diag(links, 1), B * (np.r_[links, 0] == 0)[:, None]
    return A, 3 * B


def draw(family: Family, seed: int) -> Drawn:
    (n, m, rows, varying), rng = family, np.random.default_rng([seed, *family])
    kind = rng.choice(PLANTS)
    flaw = rng.choice(FLAWS[: 3 + (n > 1)]) if rng.random() < 0.2 else None
    A, B = plant(rng, "uncontrollable" if flaw == "runaway mode" else kind, n, m)
    # Each state's equation speeds up and slows down, which keeps the plant of its kind. Those of
    # an unstable one keep in step, so that one gain steadies the witness.
    sway, frequency = varying * rng.uniform(-0.5, 0.5, (n, 1)), rng.uniform(2, 12)
    sway = sway[[0] * n] if kind == "unstable" else sway
    at_rest = flaw is None and rng.random() < 0.1
    x0, drift = (not at_rest) * rng.normal(size=(2, n)) * [[1], [rng.random() < 0.5]]
    amplitude, beat, phase = (not at_rest) * rng.normal(size=m), rng.uniform(1, 9, m), rng.random(m)
    gain = np.zeros((m, n))
    if kind == "unstable" and flaw is None:
        gain = B.T @ scipy.linalg.solve_continuous_are(A, B, np.eye(n), np.eye(m))

    def speed(t):
        return 1 + sway * np.sin(frequency * t)

    def control(t, x):
        return amplitude * np.sin(np.multiply.outer(t, beat) + 6 * phase) - x @ gain.T

    def slope(t, x):
        return speed(t) * A @ x + speed(t) * B @ control(t, x) + drift

    opens, closes, pinned, aimed = (
        *np.sort(rng.uniform(0.1, 1, 2)),
        *rng.choice([1, rng.uniform(0.3, 1)], 2),
    )
    times = np.unique(
        np.r_[np.linspace(0, 1, 2001), np.geomspace(1e-7, 0.02, 300), opens, closes, pinned]
    )
    x = solve_ivp(slope, (0, 1), x0, "LSODA", times, rtol=1e-11, atol=1e-12).y.T
    u = control(times, x)

    # The first rows limit the inputs, and the others the state, or a mixture.
    C, D = rng.normal(size=(m + rows, n)), np.eye(m + rows, m)
    C = np.where(rng.random((m + rows, 1)) < 0.5, np.eye(n)[rng.integers(n, size=m + rows)], C)
    C[:m] = 0
    D[m:] = rng.normal(size=(rows, m)) * (rng.random((rows, 1)) < 0.2)
    sway_of_rows = varying * rng.uniform(-0.3, 0.3, C.shape) * (flaw is None)
    values = x @ C.T + np.sin(frequency * times)[:, None] * (x @ (C * sway_of_rows).T) + u @ D.T
    tightness = rng.choice([1e-3, 0.03, 0.3])
    spread = np.abs(values).max(0) * tightness * rng.uniform(1, 2, (2, m + rows)) + at_rest
    lower, upper = values.min(0) - spread[0], values.max(0) + spread[1]
    if at_rest:
        lower[-1] = 0.0
    if flaw != "out of reach":
        lower[rng.random(m + rows) < 0.25], upper[rng.random(m + rows) < 0.25] = -np.inf, np.inf
    if repeated := rows > 1 and rng.random() < 0.15:
        C[-1], D[-1], lower[-1], upper[-1] = (2 * array[-2] for array in (C, D, lower, upper))
        sway_of_rows[-1] = sway_of_rows[-2]
    gate, pin = rng.normal(size=n), rng.normal(size=n) * (rng.random() < 0.5)
    passing = x[(opens <= times) & (times <= closes)] @ gate
    ceiling = passing.max() + tightness * np.abs(x @ gate).max() + 0.3 * at_rest
    value = x[times == pinned][0] @ pin

    beyond = 10 ** rng.uniform(-2, 0)
    if flaw == "waypoint outside":
        pin, pinned, value = gate, (opens + closes) / 2, ceiling + beyond * np.abs(x @ gate).max()
    elif flaw == "windows overlap":
        C[-1], D[-1], lower[-1], upper[-1] = gate, 0, (x @ gate).min() - 0.1, np.inf
        ceiling = lower[-1] - beyond * np.abs(x @ gate).max()
    elif flaw == "runaway mode":
        gate = np.eye(n)[0]
        ceiling = x[(opens <= times) & (times <= closes), 0].max() - beyond * np.abs(x[:, 0]).max()
    elif flaw == "out of reach":
        pin, pinned = gate, 1.0
        adjoint = solve_ivp(
            lambda t, p: (speed(1 - t) * A).T @ p,
            (0, 1),
            pin,
            "LSODA",
            times,
            rtol=1e-9,
            atol=1e-12,
        ).y.T
        push = (adjoint * speed(1 - times).T) @ B
        most = np.maximum(push * lower[:m], push * upper[:m]).sum(1) + adjoint @ drift
        reach = np.trapezoid(np.abs(push) @ (upper - lower)[:m], times)
        value = (
            adjoint[-1] @ x0 + np.trapezoid(most, times) + beyond * (reach + np.abs(x @ pin).max())
        )

    root, size = rng.normal(size=(n, n)) * (rng.random(n) < 0.7), np.abs(x).max() + at_rest
    Q = root @ root.T / n * (rng.random() < 0.75)
    R = np.diag(10 ** rng.uniform(-2, 1, m))
    reference, goal = 2 * size * rng.normal(size=(2, n))
    weight = np.eye(n) * 10 ** rng.uniform(-1, 2) * (rng.random() < 0.6 or not Q.any())

    odd_units = rng.random() < 0.4
    X, U, Y, (J,) = (10 ** (odd_units * rng.uniform(-6, 6, k)) for k in (n, m, m + rows, 1))
    T = 10 ** (odd_units * rng.uniform(-3, 3))

    def timed(mean, share):
        return Wave(mean, mean * share, np.array(frequency / T)) if varying else mean

    system = lq.System(
        timed(X[:, None] * A / X / T, sway),
        timed(X[:, None] * B / U / T, sway),
        Q=J * Q / np.outer(X, X) / T,
        R=timed(J * R / np.outer(U, U) / T, 0.5),
    )
    constraints = [
        lq.Bound(timed(Y[:, None] * C / X, sway_of_rows), Y * lower, Y * upper, Y[:, None] * D / U),
        lq.Bound(gate / X, upper=np.array(ceiling), during=(opens * T, closes * T)),
        lq.Waypoint(float(pinned * T), np.array(value), pin / X),
    ]
    target = lq.Target(float(aimed * T), X * goal, J * weight / np.outer(X, X))
    problem = lq.Problem(
        system, 0.0, T, X * x0, X * drift / T, X * reference, (), constraints, [target]
    )
    traits = {
        "odd units": odd_units,
        "tight": tightness < 0.01,
        "on a bound": at_rest,
        "repeated row": repeated,
    }
    return Drawn(
        problem, flaw is None, (str(kind), *filter(traits.get, traits), *[str(flaw)] * bool(flaw))
    )
