"""Solves seeded random problems with default settings, and checks every answer.

    python experiments/stress.py [--count 2000] [--first 0] [--families 0 1 ...] [--capped]

An answer is wrong if SciPy's replay breaks a promise, if a solve at a tighter `rtol` finds a
trajectory that is cheaper by more than `rtol`, or if a feasible problem is called infeasible.
"""

import argparse
import collections

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from random_problems import Drawn, Family, draw
from replay import replay
from tqdm import tqdm

import lqrkhs_jax as lq

# Each with its share of the problems.
FAMILIES = {
    Family(1, 1, 1): 0.15,
    Family(2, 1, 2): 0.35,
    Family(4, 2, 3): 0.25,
    Family(3, 1, 2, varying=True): 0.15,
    Family(8, 2, 3): 0.08,
    Family(16, 3, 3): 0.015,
    Family(30, 4, 3): 0.005,
}
RTOL = 1e-4
CAPPED = {"intervals": 128}  # for the solves that only check, which then never compile anew
# The promise is 1e-8. The rest is room for the replay's own error.
VIOLATION, DEFECT, COST = 2e-8, 1e-7, 1e-6


@jax.grad
def gradient(problem, **options):
    sol = lq.solve(problem, throw=False, **options)
    return jnp.where(sol.cost < jnp.inf, sol.cost, 0) + sol.x(0.7 * problem.t1).sum()


def limits(problem):
    rows, window, _ = problem.constraints
    return rows.lower, rows.upper, window.upper


def unbounded(problem, sol):
    """The solution that lends its size to what rests at zero."""
    lifted = [np.full_like(x, s * np.inf) for x, s in zip(limits(problem), (-1, 1, 1), strict=True)]
    problem = eqx.tree_at(limits, problem, lifted)
    free = lq.solve(problem, throw=False, **CAPPED)
    if abs(free.cost / sol.cost - 1) > 1e-9:
        return free
    # Then it may be the waypoint that holds the whole trajectory at zero.
    unpinned = eqx.tree_at(lambda p: p.constraints[2].C, problem, replace_fn=np.zeros_like)
    return lq.solve(unpinned, throw=False, **CAPPED)


def judge(drawn: Drawn, differentiate: bool = False, **options) -> tuple[str, str]:
    """The verdict, which starts with "wrong" if a promise is broken, and details."""
    problem = drawn.problem
    sol = lq.solve(problem, throw=False, **options)
    if differentiate:
        slopes = jax.tree.leaves(eqx.filter(gradient(problem, **CAPPED), eqx.is_inexact_array))
        if not all(np.isfinite(slope).all() for slope in slopes):
            return "wrong gradient", ""
    if sol.result == lq.RESULTS.infeasible:
        return "wrong infeasible" if drawn.feasible else "proved infeasible", ""
    if sol.result != lq.RESULTS.successful:
        return "unsolved" if drawn.feasible else "unproved", sol.message[:40]
    seen = replay(problem, sol, unbounded(problem, sol) if "on a bound" in drawn.labels else None)
    finer = lq.solve(problem, rtol=RTOL / 10, throw=False, **CAPPED)
    excess, misreported = seen.cost / finer.cost - 1, abs(sol.cost / seen.cost - 1)
    kept = seen.violation <= VIOLATION and seen.defect <= DEFECT and misreported <= COST
    details = f"{seen}, excess {excess:.1e}, misreported {misreported:.1e}"
    return "solved" if drawn.feasible and kept and not excess > RTOL else "wrong success", details


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--families", type=int, nargs="*", default=range(len(FAMILIES)))
    parser.add_argument("--capped", action="store_true", help="as under jit: 128 intervals")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    totals = collections.Counter()
    for family, share in (list(FAMILIES.items())[i] for i in options.families):
        tally = collections.Counter()
        seeds = range(options.first, options.first + round(share * options.count))
        for seed in tqdm(seeds, disable=None, leave=False):
            drawn = draw(family, seed)
            verdict, details = judge(drawn, differentiate=True, **CAPPED if options.capped else {})
            tally[verdict] += 1
            if verdict not in ("solved", "proved infeasible"):
                tqdm.write(f"  seed {seed} ({', '.join(drawn.labels)}): {verdict}. {details}")
        print(family, dict(tally), flush=True)
        totals += tally
        jax.clear_caches()
    print("In all:", dict(totals))
    return any(verdict.startswith("wrong") for verdict in totals)


if __name__ == "__main__":
    raise SystemExit(main())
