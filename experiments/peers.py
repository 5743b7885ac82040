"""The usual route to a continuous-time LQ problem: discretise it, then call a QP solver.

`transcribe` holds the control constant over each step, integrates dynamics and cost exactly
and imposes the bounds at the nodes only. `hpipm`, `piqp` and `clarabel` each prepare a solver
and return a callable that does one cold-started solve. `true_violation` tells what the
resulting controls do between the nodes.
"""

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import distribution
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.linalg import expm

import lqrkhs_jax as lq

Array = NDArray[np.float64]


class Case:
    """A problem's fields side by side. Every matrix and limit must be given in full."""

    def __init__(self, problem: lq.Problem):
        vars(self).update(vars(problem.system) | vars(problem))
        self.bounds = [c for c in problem.constraints if isinstance(c, lq.Bound)]
        self.waypoints = [c for c in problem.constraints if isinstance(c, lq.Waypoint)]
        self.targets = problem.costs


def at(field: Any, t: float) -> Any:
    return field(t) if callable(field) else field


class Plan(NamedTuple):
    cost: float
    controls: Array  # (steps, m)
    states: Array  # (steps + 1, n)


Solve = Callable[[], Plan]


class Rows(NamedTuple):
    """lower <= matrix @ (x, u) <= upper; equal limits make an equality."""

    matrix: Array
    lower: Array
    upper: Array


@dataclass(frozen=True)
class Transcription:
    """A stage-wise QP in z = (x, u, 1). The last node has no control: its u columns are zero."""

    times: Array  # (steps + 1,)
    x0: Array  # (n,)
    dynamics: Array  # (steps, n, n + m + 1): the next x is dynamics[k] @ z
    cost: Array  # (steps + 1, n + m + 1, n + m + 1): node k adds z' cost[k] z
    rows: tuple[Rows, ...]  # one per node

    @property
    def shape(self) -> tuple[int, int, int]:
        """Steps, states and inputs."""
        steps, n, width = self.dynamics.shape
        return steps, n, width - n - 1


def transcribe(case: Case, steps: int) -> Transcription:
    """Zero-order hold on a near-uniform grid that contains the case's special times."""
    times = _grid(case, steps)
    n, m = np.shape(at(case.B, case.t0))
    size = n + m + 1
    dynamics, cost = np.empty((steps, n, size)), np.zeros((steps + 1, size, size))
    for k, (start, end) in enumerate(pairwise(times)):
        middle = (start + end) / 2
        error = np.c_[np.eye(n, n + m), -_value(case.reference, middle, n)]
        weight = error.T @ _value(case.Q, middle, (n, n)) @ error
        weight[n:-1, n:-1] += _value(case.R, middle, (m, m))
        flow, cost[k] = _van_loan(_generator(case, middle, n, m), weight, end - start)
        dynamics[k] = flow[:n]

    def locate(t: float, C: Any) -> tuple[int, Array]:
        matrix = np.eye(n) if C is None else np.atleast_2d(C)
        return int(np.abs(times - t).argmin()), np.pad(matrix, ((0, 0), (0, m)))

    for target in case.targets:
        k, matrix = locate(target.t, target.C)
        error = np.c_[matrix, -np.asarray(target.value, float)]
        cost[k] += error.T @ np.asarray(target.weight, float) @ error
    rows = [list(_bounds_at_node(case, times, k, n, m)) for k in range(steps + 1)]
    for waypoint in case.waypoints:
        k, matrix = locate(waypoint.t, waypoint.C)
        value = np.atleast_1d(np.asarray(waypoint.value, float))
        rows[k].append(Rows(matrix, value, value))
    merged = tuple(_merge(parts, n + m) for parts in rows)
    return Transcription(times, np.asarray(case.x0, float), dynamics, cost, merged)


def true_violation(
    case: Case,
    transcription: Transcription,
    controls: Array,
    states: Array | None = None,
    samples: int = 32,
) -> float:
    """The worst bound excess or waypoint miss when `controls` drive the true dynamics.

    Each step is cut into `samples` pieces, each integrated by a fourth-order Magnus step.
    An unstable plant amplifies rounding without limit in open loop, so pass its planned
    `states`: every step then restarts from them, and the jump counts as a violation.
    """
    _, n, m = transcription.shape
    varying = any(callable(field) for field in (case.A, case.B, case.drift))
    nodes, worst = [transcription.x0], [0.0]
    for k, (start, end) in enumerate(pairwise(transcription.times)):
        x = nodes[k] if states is None else states[k]
        worst.append(np.abs(x - nodes[k]).max())
        h, z = (end - start) / samples, np.r_[x, controls[k], 1.0]
        bounds = [bound for bound in case.bounds if _applies(bound, (start + end) / 2)]
        for i, t in enumerate(np.linspace(_nudge(start, end), _nudge(end, start), samples + 1)):
            if i == 1 or (i > 1 and varying):
                gauss = t - h / 2 + h / 12**0.5 * np.array([-1, 1])
                early, late = (_generator(case, s, n, m) for s in gauss)
                flow = expm(h / 2 * (early + late) + h**2 / 48**0.5 * (late @ early - early @ late))
            if i > 0:
                z = flow @ z
            for bound in bounds:
                matrix, lower, upper = _rows(bound, t, m)
                y = matrix @ z[:-1]
                worst.append(np.maximum(lower - y, y - upper).max())
        nodes.append(z[:n])
    for waypoint in case.waypoints:
        x = nodes[np.abs(transcription.times - waypoint.t).argmin()]
        y = x if waypoint.C is None else np.asarray(waypoint.C) @ x
        worst.append(np.abs(y - np.asarray(waypoint.value)).max())
    return float(np.max(worst))


def hpipm(problem: Transcription, tolerance: float = 1e-8, library: str | None = None) -> Solve:
    """HPIPM's Riccati interior-point method, through its C interface.

    The default `library` is the one in CasADi's Linux wheel, whose BLASFEO is not vectorised.
    """
    lib = ctypes.CDLL(library or str(distribution("casadi").locate_file("casadi/libhpipm.so")))
    steps, n, m = problem.shape
    memory: list[Any] = []

    def create(kind: str, *parents: Any) -> Any:
        memsize = getattr(lib, f"d_ocp_{kind}_memsize")
        memsize.restype = ctypes.c_size_t
        header = ctypes.create_string_buffer(getattr(lib, f"d_ocp_{kind}_strsize")())
        memory.append(ctypes.create_string_buffer(memsize(*parents)))
        getattr(lib, f"d_ocp_{kind}_create")(*parents, header, memory[-1])
        return header

    stages = [_hpipm_stage(problem, k) for k in range(steps + 1)]
    dim = create("qp_dim", steps)
    for k, stage in enumerate(stages):
        for name, field in dict(nx="q", nu="r", nbx="lbx", nbu="lbu", ng="lg").items():
            lib.d_ocp_qp_dim_set(name.encode(), k, len(stage[field]), dim)
    qp, solution, options = (create(kind, dim) for kind in ("qp", "qp_sol", "qp_ipm_arg"))
    for k, stage in enumerate(stages):
        for name, value in stage.items():
            lib.d_ocp_qp_set(name.encode(), k, value.tobytes("F"), qp)
    lib.d_ocp_qp_ipm_arg_set_default(1, options)  # the SPEED preset
    lib.d_ocp_qp_ipm_arg_set(b"iter_max", ctypes.byref(ctypes.c_int(100)), options)
    for key in (b"tol_stat", b"tol_eq", b"tol_ineq", b"tol_comp"):
        lib.d_ocp_qp_ipm_arg_set(key, ctypes.byref(ctypes.c_double(tolerance)), options)
    work = create("qp_ipm_ws", dim, options)

    u, x = np.empty((steps + 1, m)), np.tile(problem.x0, (steps + 1, 1))
    duals = np.empty((steps + 1, n + max(len(rows.lower) for rows in problem.rows)))
    to_u, to_x, to_duals = (
        (ctypes.c_void_p * (steps + 1))(*(row.ctypes.data for row in out)) for out in (u, x, duals)
    )
    start = np.r_[problem.x0, np.zeros(m), 1.0]
    constant = start @ problem.cost[0] @ start + problem.cost[1:, -1, -1].sum()
    status, objective = ctypes.c_int(), ctypes.c_double()
    memory += [dim, duals]

    def solve(_keep_alive: object = memory) -> Plan:
        lib.d_ocp_qp_ipm_solve(qp, solution, options, work)
        lib.d_ocp_qp_ipm_get_status(work, ctypes.byref(status))
        if status.value:
            raise RuntimeError(f"HPIPM stopped with status {status.value}")
        lib.d_ocp_qp_ipm_get_obj(work, ctypes.byref(objective))
        lib.d_ocp_qp_sol_get_all(solution, to_u, to_x, *[to_duals] * 9)
        return Plan(float(objective.value + constant), u[:steps].copy(), x.copy())

    return solve


def piqp(problem: Transcription, tolerance: float = 1e-8, kkt: str | None = None) -> Solve:
    """PIQP's proximal interior-point method; `kkt` overrides the choice of linear solver."""
    from piqp import PIQP_SOLVED, KKTSolver, SparseSolver

    qp = _flatten(problem)
    box = _selects_one(qp.G)
    low, high = np.full_like(qp.q, -np.inf), np.full_like(qp.q, np.inf)
    np.maximum.at(low, qp.G[box].indices, qp.lower[box])
    np.minimum.at(high, qp.G[box].indices, qp.upper[box])
    solver = SparseSolver()
    kkt = kkt or ("sparse_ldlt" if len(problem.x0) < 8 else "sparse_multistage")
    solver.settings.kkt_solver = getattr(KKTSolver, kkt)
    solver.settings.eps_abs = solver.settings.eps_duality_gap_abs = tolerance
    general = qp.G[~box].tocsc(), qp.lower[~box], qp.upper[~box]
    solver.setup(qp.P.tocsc(), qp.q, qp.E.tocsc(), qp.e, *general, low, high)

    def solve() -> Plan:
        if (status := solver.solve()) != PIQP_SOLVED:
            raise RuntimeError(f"PIQP stopped with status {status}")
        return qp.plan(solver.result.info.primal_obj, solver.result.x)

    return solve


def clarabel(problem: Transcription, tolerance: float = 1e-8) -> Solve:
    """Clarabel's conic interior-point method."""
    from clarabel import DefaultSettings, DefaultSolver, NonnegativeConeT, SolverStatus, ZeroConeT

    qp = _flatten(problem)
    matrix, limit = _one_sided(qp)
    cones = [ZeroConeT(len(qp.e)), NonnegativeConeT(len(limit) - len(qp.e))]
    settings = DefaultSettings()
    settings.verbose = False
    settings.tol_feas = settings.tol_gap_abs = settings.tol_gap_rel = tolerance
    solver = DefaultSolver(sparse.triu(qp.P).tocsc(), qp.q, matrix, limit, cones, settings)

    def solve() -> Plan:
        if (result := solver.solve()).status != SolverStatus.Solved:
            raise RuntimeError(f"Clarabel stopped with status {result.status}")
        return qp.plan(result.obj_val, np.asarray(result.x))

    return solve


def moreau(problem: Transcription) -> Callable[[Any], Any]:
    """Moreau's differentiable JAX layer, from a start to the states at the nodes."""
    import jax.numpy as jnp
    from moreau import Cones
    from moreau.jax import Solver

    qp = _flatten(problem)
    matrix, limit = _one_sided(qp)
    matrix, P = matrix.tocsr(), qp.P.sorted_indices()
    cones = Cones(num_zero_cones=len(qp.e), num_nonneg_cones=len(limit) - len(qp.e))
    solver = Solver(
        len(qp.q), len(limit), P.indptr, P.indices, matrix.indptr, matrix.indices, cones
    )
    data = [jnp.asarray(array) for array in (P.data, matrix.data, qp.q)]
    return lambda x0: solver.solve(*data, jnp.concatenate([x0, limit[len(x0) :]])).x[qp.states]


def _one_sided(qp: "_Flat") -> tuple[Any, Array]:
    """The equalities, and then every finite limit as an upper one."""
    limit = np.r_[qp.e, qp.upper, -qp.lower]
    finite = np.isfinite(limit)
    return sparse.vstack([qp.E, qp.G, -qp.G], format="csr")[finite].tocsc(), limit[finite]


def _grid(case: Case, steps: int) -> Array:
    special = [*case.breaks, *(w.t for w in case.waypoints), *(g.t for g in case.targets)]
    special += [t for bound in case.bounds for t in bound.during or ()]
    knots = np.unique(np.clip([case.t0, case.t1, *special], case.t0, case.t1))
    lengths = np.diff(knots)
    if steps < len(lengths):
        raise ValueError(f"the special times need at least {len(lengths)} steps")
    counts = np.ones(len(lengths), int)
    for _ in range(steps - len(lengths)):
        counts[(lengths / counts).argmax()] += 1
    return np.interp(np.arange(steps + 1), np.r_[0, counts.cumsum()], knots)


def _value(field: Any, t: float, shape: Any, default: float = 0.0) -> Array:
    return np.full(shape, default if field is None else np.asarray(at(field, t)), float)


def _generator(case: Case, t: float, n: int, m: int) -> Array:
    """The matrix of z' = generator @ z under a constant control."""
    top = np.c_[_value(case.A, t, (n, n)), _value(case.B, t, (n, m)), _value(case.drift, t, n)]
    return np.pad(top, ((0, m + 1), (0, 0)))


def _van_loan(generator: Array, weight: Array, h: float) -> tuple[Array, Array]:
    """The flow over h and the integral of flow' weight flow, by doubling so stiffness is safe."""
    size = len(generator)
    doublings = int(np.log2(1 + h * np.linalg.norm(generator, 1)))
    block = np.block([[-generator.T, weight], [np.zeros_like(weight), generator]])
    exponential = expm(block * h / 2**doublings)
    flow = exponential[size:, size:]
    cost = flow.T @ exponential[:size, size:]
    for _ in range(doublings):
        flow, cost = flow @ flow, cost + flow.T @ cost @ flow
    return flow, (cost + cost.T) / 2


def _nudge(t: float, towards: float) -> float:
    """A time just beside t, to read a one-sided limit."""
    return t + 1e-10 * (towards - t)


def _applies(bound: lq.Bound, t: float) -> bool:
    return bound.during is None or bound.during[0] <= t <= bound.during[1]


def _rows(bound: lq.Bound, t: float, m: int) -> Rows:
    C = np.atleast_2d(np.asarray(at(bound.C, t), float))
    lower, upper = _value(bound.lower, t, len(C), -np.inf), _value(bound.upper, t, len(C), np.inf)
    return Rows(np.hstack([C, _value(bound.D, t, (len(C), m))]), lower, upper)


def _bounds_at_node(case: Case, times: Array, k: int, n: int, m: int) -> Iterator[Rows]:
    """Rows of the step that starts here, and state rows of the step before if they may differ."""
    for bound in case.bounds:
        continues = k + 1 < len(times) and _applies(bound, after := _nudge(times[k], times[k + 1]))
        if continues:
            rows = _rows(bound, after, m)
            free = rows.matrix[:, n:].any(axis=1) | (k > 0)  # x0 is given
            yield Rows(*(part[free] for part in rows))
        differs = k > 0 and (not continues or times[k] in case.breaks)
        if differs and _applies(bound, before := _nudge(times[k], times[k - 1])):
            rows = _rows(bound, before, m)
            yield Rows(*(part[~rows.matrix[:, n:].any(axis=1)] for part in rows))


def _merge(parts: list[Rows], width: int) -> Rows:
    """Stack rows, intersecting the limits of repeated ones and dropping unlimited ones."""
    limits: dict[tuple[float, ...], tuple[float, float]] = {}
    for row, lower, upper in (entry for part in parts for entry in zip(*part, strict=True)):
        if lower > -np.inf or upper < np.inf:
            low, high = limits.get(tuple(row), (-np.inf, np.inf))
            limits[tuple(row)] = max(low, lower), min(high, upper)
    return Rows(np.reshape([*limits], (-1, width)), *np.reshape([*limits.values()], (-1, 2)).T)


def _selects_one(matrix: Any) -> NDArray[np.bool_]:
    """Which rows are plain limits on one variable."""
    return np.asarray(((matrix != 0).sum(axis=1) == 1) & (matrix.sum(axis=1) == 1))


def _hpipm_stage(problem: Transcription, k: int) -> dict[str, NDArray[Any]]:
    """Node k under HPIPM's field names, with the given x0 eliminated."""
    steps, n, m = problem.shape
    x, u = slice(0, n if k else 0), slice(n, n + m if k < steps else n)
    known = np.r_[np.zeros(n) if k else problem.x0, np.zeros(m), 1.0]
    H, (matrix, lower, upper) = 2 * problem.cost[k], problem.rows[k]
    stage = dict(Q=H[x, x], S=H[u, x], R=H[u, u], q=H[x] @ known, r=H[u] @ known)
    if k < steps:
        F = problem.dynamics[k]
        stage.update(A=F[:, x], B=F[:, u], b=F @ known)
    box, shift = _selects_one(matrix), matrix @ known[:-1]
    on_x, on_u = box & matrix[:, x].any(axis=1), box & matrix[:, u].any(axis=1)
    general = ~(on_x | on_u)
    stage.update(C=matrix[general, x], D=matrix[general, u])
    stage["idxbx"] = matrix[on_x, x].nonzero()[1].astype(np.intc)
    stage["idxbu"] = matrix[on_u, u].nonzero()[1].astype(np.intc)
    for kind, chosen in dict(bx=on_x, bu=on_u, g=general).items():
        for side, limit in dict(l=lower - shift, u=upper - shift).items():
            stage[side + kind] = np.nan_to_num(limit[chosen], posinf=0.0, neginf=0.0)
            stage[side + kind + "_mask"] = np.isfinite(limit[chosen]).astype(float)
    return stage


class _Flat(NamedTuple):
    """min w'Pw/2 + q'w + constant; E w = e; lower <= G w <= upper; w = (x0, u0, x1, ..., xN)."""

    P: sparse.csr_array
    q: Array
    constant: float
    E: sparse.csr_array
    e: Array
    G: sparse.csr_array
    lower: Array
    upper: Array
    controls: NDArray[np.intp]  # where the controls lie in w
    states: NDArray[np.intp]

    def plan(self, objective: float, w: Array) -> Plan:
        return Plan(objective + self.constant, w[self.controls], w[self.states])


def _flatten(problem: Transcription) -> _Flat:
    steps, n, m = problem.shape
    size = steps * (n + m) + n

    def diagonal(blocks: Any) -> sparse.csr_array:
        return sparse.block_diag([sparse.coo_array(b) for b in blocks], format="csr")[:, :size]

    select = diagonal([np.eye(n, n + m)] * (steps + 1))
    advance = diagonal([np.zeros((n, 0)), *problem.dynamics[:, :, :-1], np.zeros((0, n))])
    matrices, lowers, uppers = zip(*problem.rows, strict=True)
    G, lower, upper = diagonal(matrices), np.concatenate(lowers), np.concatenate(uppers)
    equal = lower == upper
    index = np.arange(size + m).reshape(steps + 1, n + m)
    return _Flat(
        P=diagonal(2 * problem.cost[:, :-1, :-1])[:size],
        q=2 * problem.cost[:, :-1, -1].ravel()[:size],
        constant=float(problem.cost[:, -1, -1].sum()),
        E=sparse.vstack([select - advance, G[equal]], format="csr"),
        e=np.r_[problem.x0, problem.dynamics[:, :, -1].ravel(), lower[equal]],
        G=G[~equal],
        lower=lower[~equal],
        upper=upper[~equal],
        controls=index[:-1, n:],
        states=index[:, :n],
    )
