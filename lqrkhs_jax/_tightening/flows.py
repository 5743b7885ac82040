"""The exact response of the plant on each interval, sampled at the nodes of `polynomials.py`.

While the plant is slow on an interval, x(s) = Φ(s) (x(0) + ∫ Φ⁻¹ (B u + drift)), with Φ a matrix
exponential, or a diffrax solution if A varies. On a stiff interval Φ⁻¹ would overflow. That one is
cut into pieces that shrink towards both ends, to follow the boundary layers of the state and the
costate, and each piece is solved by Gauss collocation.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from .._linalg import matmul, spectral_radius, stored
from .._loops import either, map_stages, scan
from .._mesh import Knots, resolution
from .._model.signals import Signal
from .._model.standard import Model, Plant
from . import polynomials
from .polynomials import GAUSS, MODES, NODES

SLOW = 3.0
"""The largest product of an interval's width and the plant's rate that needs no pieces."""
_TERMS = 20
_LEVELS = 7


class Intervals(NamedTuple):
    """`forward` and `backward` are Φ and Φ⁻¹, up to a constant factor, on the slow intervals."""

    start: Float[Array, " intervals"]
    width: Float[Array, " intervals"]
    inset: Float[Array, " intervals"]  # how far inside its ends a signal is read
    stiffness: Float[Array, " intervals"]
    forward: Float[Array, "intervals nodes n n"]
    backward: Float[Array, "intervals nodes n n"] | None  # None: `forward`, reversed
    error: Float[Array, "intervals n n"] | None  # of the integrator

    def times(self, s: Float[Array, "intervals ..."]) -> Float[Array, "intervals ..."]:
        return _times(self.start, self.width, self.inset, s)


class Grid(NamedTuple):
    """The pieces of each interval, as shares of its width, and their nodes.

    Intervals that are one piece each share a single row of `edges`.
    """

    intervals: Intervals
    edges: Float[Array, "intervals pieces+1"]

    @property
    def pieces(self) -> int:
        return self.edges.shape[1] - 1

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.intervals.start), self.pieces, NODES

    @property
    def s(self) -> Float[Array, "intervals pieces nodes"]:
        return self.edges[:, :-1, None] + jnp.diff(self.edges)[..., None] * polynomials.nodes()

    @property
    def times(self) -> Float[Array, "intervals pieces nodes"]:
        return self.intervals.times(self.s)

    @property
    def weights(self) -> Float[Array, "intervals pieces nodes"]:
        """Those of the mean over an interval."""
        return jnp.diff(self.edges)[..., None] * polynomials.weights()

    def sample(self, signal: Signal) -> Array:
        """At the nodes, or without their axes if it is constant."""
        return signal.value if signal.is_constant else signal(self.times)


def rate(A: Signal, times: Float[Array, "... samples"]) -> Float[Array, "..."]:
    if A.is_constant:
        return jnp.broadcast_to(spectral_radius(A.value), times.shape[:-1])
    return spectral_radius(A(times)).max(-1)


def between(model: Model, knots: Knots, live: Array | None) -> Intervals:
    return spanning(model, knots[:-1], jnp.diff(knots), live)


def spanning(model: Model, start: Array, width: Array, live: Array | None = None) -> Intervals:
    A, inset = model.plant.A, lax.stop_gradient(jnp.minimum(2 * resolution(model), width / 2))
    if A.is_constant:
        radius = spectral_radius(A.value)
        unit = lax.stop_gradient(jnp.maximum(radius, 1 / (model.t1 - model.t0)))
        powers = _taylor_terms(A.value / unit)

    def chunk(start: Array, width: Array, inset: Array) -> Intervals:
        def times(s: Array) -> Array:
            return _times(start, width, inset, jnp.broadcast_to(s, (len(start), *s.shape)))

        speed = radius if A.is_constant else rate(A, times(jnp.array([0.1, 0.9])))
        stiffness = lax.stop_gradient(speed * width)
        span = jnp.where(stiffness > SLOW, 0, width)
        if A.is_constant:
            return Intervals(
                start, width, inset, stiffness, _exponentials(powers, unit * span), None, None
            )
        return Intervals(start, width, inset, stiffness, *_transitions(A, times, span))

    return map_stages(chunk, live, start, width, inset)


def on_grid(intervals: Intervals, fn: Callable[[Grid], PyTree]) -> PyTree:
    """`fn` of a grid that resolves the intervals. Its result must not have an axis of pieces."""

    def graded() -> PyTree:
        first = jnp.minimum(SLOW / intervals.stiffness, 0.5 / _LEVELS)[:, None]
        half = jnp.pad(first * (0.5 / first) ** np.linspace(0, 1, _LEVELS), ((0, 0), (1, 0)))
        return fn(Grid(intervals, jnp.concatenate([half, 1 - half[:, -2::-1]], axis=1)))

    return either(jnp.any(intervals.stiffness > SLOW), graded, lambda: fn(whole(intervals)))


def whole(intervals: Intervals) -> Grid:
    return Grid(intervals, jnp.array([[0.0, 1.0]]))


def features(plant: Plant, grid: Grid) -> tuple[Array, Array]:
    """The state and the input at the nodes, as matrices that act on (v, x, 1)."""
    n, m, modes = plant.n, plant.m, polynomials.modes(grid.s)
    decisions, columns = MODES * m, MODES * m + n + 1
    u = (modes[..., None, :, None] * np.eye(m)[:, None]).reshape(*grid.s.shape, m, decisions)
    u = jnp.pad(u, [(0, 0)] * 4 + [(0, n + 1)])
    forcing = matmul(grid.sample(plant.B), u)
    if plant.drift is not None:
        forcing += grid.sample(plant.drift)[..., None] * np.eye(1, columns, columns - 1)
    start = jnp.broadcast_to(np.eye(n, columns, decisions), (grid.shape[0], n, columns))
    x = _respond(plant.A, grid, start, jnp.broadcast_to(forcing, (*grid.shape, n, columns)))
    return x, jnp.broadcast_to(u, (*grid.shape, m, columns))


def inputs(
    plant: Plant, s: Float[Array, "intervals ..."], w: Array
) -> Float[Array, "intervals ... m"]:
    v = w[:, : MODES * plant.m].reshape(len(w), *[1] * (s.ndim - 1), MODES, plant.m)
    return matmul(polynomials.modes(s)[..., None, :], v)[..., 0, :]


def states(
    plant: Plant, grid: Grid, w: Array, u: Array
) -> Float[Array, "intervals pieces nodes n"]:
    """From the state in `w`, under the input `u` at the nodes."""
    forcing = matmul(grid.sample(plant.B), u[..., None])
    if plant.drift is not None:
        forcing += grid.sample(plant.drift)[..., None]
    start = w[:, MODES * plant.m :][:, : plant.n, None]
    return _respond(plant.A, grid, start, forcing)[..., 0]


def along_nodes(
    table: Float[Array, "... rows nodes"], values: Float[Array, "... nodes i j"]
) -> Float[Array, "... rows i j"]:

    flat = matmul(table, values.reshape(*values.shape[:-2], -1))
    return flat.reshape(*flat.shape[:-1], *values.shape[-2:])


def _times(start: Array, width: Array, inset: Array, s: Array) -> Array:
    """Kept inside the interval, where a signal that jumps at a knot has the right value."""
    start, width, inset = (x.reshape(-1, *[1] * (s.ndim - 1)) for x in (start, width, inset))
    offset = width * s
    return start + offset + lax.stop_gradient(jnp.clip(offset, inset, width - inset) - offset)


def _respond(A: Signal, grid: Grid, start: Array, forcing: Array) -> Array:
    intervals, forcing = grid.intervals, forcing[:, :, 1:-1]
    if grid.pieces > 1:
        return _collocate(A, grid, start, forcing)
    forward = intervals.forward
    backward = forward[:, ::-1] if intervals.backward is None else intervals.backward
    pushes = intervals.width[:, None, None, None] * matmul(backward[:, 1:-1], forcing[:, 0])
    total = stored(
        matmul(backward[:, 0], start)[:, None] + along_nodes(polynomials.integration(), pushes)
    )
    is_first = (np.arange(NODES) == 0)[:, None, None]
    return jnp.where(is_first, start[:, None], matmul(forward, total))[:, None]


def _collocate(A: Signal, grid: Grid, start: Array, forcing: Array) -> Array:
    count, n, columns = start.shape

    @jax.checkpoint
    def piece(x: Array, inputs: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        width, times, forcing = inputs
        integral, matrices = width[:, None, None] * polynomials.integration()[1:-1], A(times)
        system = integral[:, :, None, :, None] * jnp.swapaxes(matrices, 1, 2)[:, None]
        system = jnp.eye(GAUSS * n) - system.reshape(count, GAUSS * n, GAUSS * n)
        known = x[:, None] + along_nodes(integral, forcing)
        inner = jnp.linalg.solve(system, known.reshape(count, GAUSS * n, columns))
        values = jnp.concatenate([x[:, None], inner.reshape(count, GAUSS, n, columns)], axis=1)
        # The collocation polynomial has one degree fewer than the nodes allow, which fixes its end.
        top = polynomials.to_chebyshev()[-1]
        end = along_nodes(-top[None, :-1] / top[-1], values)
        return end[:, 0], jnp.concatenate([values, end], axis=1)

    widths = grid.intervals.width[:, None] * jnp.diff(grid.edges)
    pieces = jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), (widths, grid.times[..., 1:-1], forcing))
    return jnp.swapaxes(lax.scan(piece, start, pieces)[1], 0, 1)


def _taylor_terms(matrix: Float[Array, "n n"]) -> Float[Array, "terms nodes n n"]:
    """Those of exp((s − ½) matrix)."""
    powers = scan(lambda p, _: (matmul(p, matrix), p), jnp.eye(len(matrix)), np.zeros(_TERMS))[1]
    return polynomials.centred_powers(_TERMS)[..., None, None] * powers[:, None]


def _exponentials(
    terms: Float[Array, "terms nodes n n"], span: Float[Array, " intervals"]
) -> Array:
    exponents = np.arange(_TERMS)
    digits = [jnp.where(exponents >> j & 1, span[:, None] ** 2**j, 1) for j in range(5)]
    flat = matmul(stored(math.prod(digits)), terms.reshape(_TERMS, -1))
    return flat.reshape(len(span), *terms.shape[1:])


def _transitions(
    A: Signal, times: Callable[[Array], Array], span: Array
) -> tuple[Array, Array, Array]:
    """One Dormand–Prince step from each node to the next, all at once, and their products."""
    nodes = polynomials.nodes()
    gaps, identity = jnp.diff(nodes), jnp.eye(A.shape[0])

    def slope(share: Array, y: Array, _: None) -> Array:
        return (span[:, None] * gaps)[..., None, None] * matmul(
            A(times(nodes[:-1] + share * gaps)), y
        )

    solver, term = diffrax.Dopri8(scan_kind="bounded"), diffrax.ODETerm(slope)  # pyright: ignore[reportCallIssue, reportArgumentType]
    first = jnp.broadcast_to(identity, (len(span), NODES - 1, *A.shape))
    state = solver.init(term, 0.0, 1.0, first, None)
    steps, errors, *_ = solver.step(term, 0.0, 1.0, first, None, state, False)
    products = scan(lambda p, step: (matmul(step, p),) * 2, first[:, 0], jnp.swapaxes(steps, 0, 1))[
        1
    ]
    forward = jnp.concatenate([first[:, :1], jnp.swapaxes(products, 0, 1)], axis=1)
    return forward, jnp.linalg.inv(forward), lax.stop_gradient(abs(jnp.asarray(errors)).sum(1))
