"""Times the solver beside the fastest peer at equal accuracy, and at large sizes.

    python experiments/benchmark.py [race] [layers] [sizes] [sweeps] [features]

It needs the `peers` extra. Each figure is the least time over repeated calls.
"""

import functools
import os
import resource
import sys
import time
from contextlib import suppress

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import peers
from feature_times import features
from problems import GRAVITY, bryson_denham
from timing import seconds, show

import lqrkhs_jax as lq

BATCH, LAYER_BATCH = 256, 32


def box(n, m, states, inputs):
    """Symmetric limits on the states in a dictionary, and on every input."""
    limits = np.r_[list(states.values()), inputs]
    C, D = np.r_[np.eye(n)[list(states)], np.zeros((m, n))], np.eye(len(limits), m, -len(states))
    return lq.Bound(C, -limits, limits, D)


def servo():
    system = lq.System([[0, 1], [0, -0.5]], [[0], [2]], np.diag([4.0, 0.1]), [[0.05]])
    return lq.Problem(system, t1=3, x0=[2, 0], constraints=[box(2, 1, {1: 1.1}, [1.5])])


def crane():
    A = np.diag([1.0, 0.0, 1.0], 1)
    A[3, 2] = -GRAVITY / 5
    system = lq.System(A, [[0], [1], [0], [-1 / 5]], np.zeros((4, 4)), [[1]])
    constraints = [box(4, 1, {1: 1.15, 2: 0.07}, [0.5]), lq.Waypoint(12, [10, 0, 0, 0])]
    return lq.Problem(system, t1=12, x0=np.zeros(4), constraints=constraints)


def platoon(cars=5):
    """Gaps and speeds, relative to the steady ones."""
    A = np.zeros((2 * cars, 2 * cars))
    A[:cars, cars:] = np.eye(cars, k=-1) - np.eye(cars)
    system = lq.System(A, np.eye(2 * cars, cars, -cars), np.eye(2 * cars), 0.5 * np.eye(cars))
    limits = box(2 * cars, cars, dict.fromkeys(range(cars), 1.7), [1.0] * cars)
    start = np.r_[np.linspace(-1, 1, cars), 0.65 * (-1) ** np.arange(cars)]
    return lq.Problem(system, t1=8, x0=start, constraints=[limits])


def large(n=50, m=10):
    rng = np.random.default_rng(0)
    A = rng.normal(size=(n, n)) / np.sqrt(n) - 0.8 * np.eye(n)
    system = lq.System(A, rng.normal(size=(n, m)), np.eye(n), np.eye(m))
    limits = box(n, m, dict.fromkeys(range(5), 1.0), [0.3] * m)
    return lq.Problem(
        system, t1=5, x0=np.r_[np.zeros(5), 2 * rng.normal(size=n - 5)], constraints=[limits]
    )


@jax.jit
def solve(problem, knots=None):
    sol = lq.solve(problem, knots=knots, throw=False)
    return sol.cost, sol.x(jnp.linspace(problem.t0, problem.t1, 9)), sol.knots


@jax.jit
@jax.value_and_grad
def gradient(problem, knots):
    return jnp.sum(solve(problem, knots)[1] ** 2)


def copies(problem, count):
    """Starts that differ slightly, so that no member is a repeat."""
    starts = problem.x0 * (1 + 1e-3 * np.linspace(-1, 0, count)[:, None])
    return eqx.tree_at(lambda p: p.x0, problem, starts)


def sweep(problems, knots):
    return lq.solve_batch(problems, in_axes=["x0"], knots=knots).cost


def accurate_grid(problem, optimum):
    """The coarsest on which a peer's cost is within 1e-4 and its bounds hold to 1e-6."""
    case = peers.Case(problem)
    for steps in (base * 2**power for power in range(9) for base in (32, 48)):
        grid = peers.transcribe(case, steps)
        plan = peers.piqp(grid)()
        close = abs(plan.cost / optimum - 1) <= 1e-4
        if close and peers.true_violation(case, grid, plan.controls, plan.states, 8) <= 1e-6:
            break
    return grid


def fastest_peer(grid):
    backends = [functools.partial(peers.piqp, kkt=k) for k in ("sparse_ldlt", "sparse_multistage")]
    times = []
    for peer in (*backends, peers.hpipm, peers.clarabel):
        with suppress(RuntimeError):  # a peer that fails sits the problem out
            times.append(seconds(peer(grid, 1e-7)))
    return min(times)


def race():
    rows = []
    for problem in (servo, crane, platoon):
        name, problem = problem.__name__, jax.device_put(problem())
        start = time.perf_counter()
        cost, _, knots = jax.block_until_ready(solve(problem))
        compiling, knots = time.perf_counter() - start, jnp.unique(knots)
        peer = fastest_peer(accurate_grid(problem, float(cost)))
        known = seconds(solve, problem, knots)
        each = seconds(sweep, copies(problem, BATCH), knots) / BATCH
        rows.append(
            {
                "peer ms": 1e3 * peer,
                "our ms": 1e3 * known,
                "known mesh": peer / known,
                "default": peer / seconds(solve, problem),
                "batch": peer / (os.cpu_count() or 1) / each,
                "gradient": seconds(gradient, problem, knots) / known,
                "compile s": compiling,
            }
        )
        show(name, rows[-1])
    show(
        "geometric mean",
        {key: np.exp(np.mean([np.log(row[key]) for row in rows])) for key in rows[0]},
    )


def layers():
    """The value and the gradient of a trajectory loss, for each of a batch of starts."""
    for problem in (servo, crane, platoon):
        name, problem = problem.__name__, jax.device_put(problem())
        cost, _, knots = solve(problem)
        grid, knots = accurate_grid(problem, float(cost)), jnp.unique(knots)
        peer, stride = peers.moreau(grid), (len(grid.times) - 1) // 8

        def ours(x0, problem=problem, knots=knots):
            return jnp.sum(solve(eqx.tree_at(lambda p: p.x0, problem, x0), knots)[1] ** 2)

        def theirs(x0, peer=peer, stride=stride):
            return jnp.sum(peer(x0)[::stride] ** 2)

        starts = copies(problem, LAYER_BATCH).x0
        runs = [jax.jit(jax.vmap(jax.value_and_grad(loss))) for loss in (ours, theirs)]
        np.testing.assert_allclose(*(run(starts)[0] for run in runs), rtol=1e-2)
        own, other = (1e3 * seconds(run, starts) / LAYER_BATCH for run in runs)
        show(name, {"Moreau ms": other, "our ms": own, "speed-up": other / own})


def sizes():
    problem = jax.device_put(bryson_denham())
    for count in (1000, 10_000):
        knots = jnp.linspace(0, 1, count + 1)
        compiled = solve.lower(problem, knots).compile()
        assert abs(compiled(problem, knots)[0] - 4) < 1e-4
        memory = compiled.memory_analysis().temp_size_in_bytes
        show(
            f"{count} intervals",
            {"ms": 1e3 * seconds(compiled, problem, knots), "MB": memory / 1e6},
        )
    eager, jitted = lq.solve, jax.jit(functools.partial(lq.solve, throw=False))
    for name, problem in {"2 states": bryson_denham(), "50 states, 10 inputs": large()}.items():
        times = {"eager ms": seconds(eager, problem), "jit ms": seconds(jitted, problem)}
        show(name, {key: 1e3 * value for key, value in times.items()})


def sweeps():
    problem, knots = bryson_denham(), np.linspace(0, 1, 17)
    problems = copies(problem, 100_000)
    sweep(problems, knots)
    start = time.perf_counter()
    jax.block_until_ready(sweep(problems, knots))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    show(
        "100,000 small",
        {"µs each": 10 * (time.perf_counter() - start), "peak GB of the process": peak},
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores")
    parts = {"sweeps": sweeps, "race": race, "layers": layers, "sizes": sizes, "features": features}
    for part in sys.argv[1:] or parts:
        parts[part]()
