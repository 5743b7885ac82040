"""Solves seeded random problems with default settings, and checks every answer independently.

    python experiments/stress.py [--count 3000] [--first 0] [--families NAME ...] [--half 1|2]

An answer is wrong if SciPy's replay breaks a promise, if its cost is further than `rtol` from the
optimum, on either side, or if a feasible problem is called infeasible. The optimum is exact, or
comes from Clarabel. Where that does not settle the matter, the answer counts as unjudged.
"""

import argparse
import collections
from functools import partial

import equinox as eqx
import hard_problems as hard
import jax
import jax.numpy as jnp
import numpy as np
from collocation import least_cost
from random_problems import Drawn, Family, draw
from replay import replay
from tqdm import tqdm

import lqrkhs_jax as lq

PLANAR, FOUR = Family(2, 1, 2), Family(4, 2, 3)
# Each name has its share of the problems. Those in one group share a compilation.
GROUPS = [
    {
        "random-2": (0.18, partial(draw, PLANAR)),
        "weight-2": (0.05, partial(hard.extreme_weight, PLANAR)),
        "clock-2": (0.04, partial(hard.far_clock, PLANAR)),
        "saturated": (0.06, partial(hard.saturated, PLANAR)),
        "arcs-2": (0.02, partial(hard.long_arc, PLANAR)),
        "zeros-2": (0.03, partial(hard.fast_zero, PLANAR)),
        "tanks-2": (0.01, partial(hard.tanks, PLANAR)),
    },
    {
        "random-4": (0.15, partial(draw, FOUR)),
        "weight-4": (0.02, partial(hard.extreme_weight, FOUR)),
        "clock-4": (0.01, partial(hard.far_clock, FOUR)),
        "arcs-4": (0.03, partial(hard.long_arc, FOUR)),
        "tanks-4": (0.04, partial(hard.tanks, FOUR)),
    },
    {"random-1": (0.09, partial(draw, Family(1, 1, 1)))},
    {"varying-3": (0.09, partial(draw, Family(3, 1, 2, varying=True)))},
    {"fuel": (0.04, hard.least_fuel)},
    {"waypoints": (0.05, partial(hard.close_waypoints, False))},
    {"waypoints-bounded": (0.03, partial(hard.close_waypoints, True))},
    {"random-16": (0.009, partial(draw, Family(16, 3, 3)))},
    {"random-8": (0.048, partial(draw, Family(8, 2, 3)))},
    {"random-30": (0.003, partial(draw, Family(30, 4, 3)))},
]
FAMILIES = {name: make for group in GROUPS for name, (_, make) in group.items()}
RTOL = 1e-4
CAPPED = {"intervals": 128}  # as under `jit`
# The promise is 1e-8. The rest is room for the replay's own error.
VIOLATION, DEFECT, COST = 2e-8, 1e-7, 1e-6
REFINEMENTS = (2, 4, 8, 16)
DIFFERENTIATED = 5  # one seed in so many has its gradient checked


@jax.grad
def gradient(problem, **options):
    sol = lq.solve(problem, throw=False, **options)
    late = problem.t0 + 0.7 * (problem.t1 - problem.t0)
    return jnp.where(sol.cost < jnp.inf, sol.cost, 0) + sol.x(late).sum()


def judge_cost(drawn: Drawn, sol: lq.Solution, cost: float) -> tuple[str, list[float]]:
    """The verdict on a feasible trajectory's cost, and its excess over each optimum found."""
    if drawn.optimum is not None:
        excess = cost / drawn.optimum - 1
        return "solved" if abs(excess) <= RTOL else "wrong success", [excess]
    excesses = []
    for parts in REFINEMENTS:
        optimum = least_cost(drawn.problem, sol, parts)
        if np.isnan(optimum):
            continue
        excess = (cost - optimum) / abs(optimum)
        # Halving the intervals at least halves the error, which is then at most the change.
        change = excess - excesses[-1] if excesses else RTOL / 2
        excesses.append(excess)
        if abs(excess) + abs(change) <= RTOL:
            return "solved", excesses
        # An excess that grows as the mesh is refined is not the mesh's doing.
        doubt = 0 if excess > 0 and change > 0 else 2 * abs(change)
        if len(excesses) > 1 and min(np.abs(excesses[-2:])) - doubt > RTOL:
            return "wrong success", excesses
    return "unjudged", excesses


def judge(drawn: Drawn, differentiate: bool = False, **options) -> tuple[str, str]:
    """The verdict, which starts with "wrong" if a promise is broken, and details."""
    problem, failure = drawn.problem, "unsolved" if drawn.feasible else "unproved"
    try:
        sol = lq.solve(problem, throw=False, **options)
    except ValueError as refusal:
        return failure, str(refusal)[:40]
    if differentiate:
        slopes = jax.tree.leaves(eqx.filter(gradient(problem, **CAPPED), eqx.is_inexact_array))
        if not all(np.isfinite(slope).all() for slope in slopes):
            return "wrong gradient", ""
    if sol.result == lq.RESULTS.infeasible:
        return "wrong infeasible" if drawn.feasible else "proved infeasible", ""
    if sol.result != lq.RESULTS.successful:
        return failure, sol.message[:40]
    if not drawn.feasible or not np.isfinite(sol.cost):
        return "wrong success", f"cost {sol.cost:.6g}"
    seen = replay(problem, sol)
    misreported = abs(float(sol.cost) - seen.cost) / abs(seen.cost)
    details = (
        f"cost {seen.cost:.6g}, violation {seen.violation:.1e}, defect {seen.defect:.1e}, "
        f"misreported {misreported:.1e}"
    )
    if not (seen.violation <= VIOLATION and seen.defect <= DEFECT and misreported <= COST):
        return "wrong success", details
    verdict, excesses = judge_cost(drawn, sol, seen.cost)
    return verdict, f"{details}, excess {' '.join(f'{excess:.1e}' for excess in excesses)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=3000, help="of all families together")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--half", type=int, choices=(1, 2), help="one of two processes' shares")
    parser.add_argument("--capped", action="store_true", help="as under jit: 128 intervals")
    parser.add_argument("--no-gradients", action="store_true", help="compile and check less")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    totals = collections.Counter()
    for group in GROUPS[options.half - 1 :: 2] if options.half else GROUPS:
        for name in (name for name in group if name in options.families):
            (share, make), tally = group[name], collections.Counter()
            seeds = range(options.first, options.first + round(share * options.count))
            for seed in tqdm(seeds, name, disable=None, leave=False):
                drawn = make(seed)
                differentiate = seed % DIFFERENTIATED == 0 and not options.no_gradients
                verdict, details = judge(drawn, differentiate, **CAPPED if options.capped else {})
                tally[verdict] += 1
                if verdict not in ("solved", "proved infeasible"):
                    tqdm.write(f"  {name} {seed} ({', '.join(drawn.labels)}): {verdict}. {details}")
            print(name, dict(tally), flush=True)
            totals += tally
        jax.clear_caches()
    print("In all:", dict(totals))
    return any(verdict.startswith("wrong") for verdict in totals)


if __name__ == "__main__":
    raise SystemExit(main())
