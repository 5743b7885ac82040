"""The corridor under all three tightenings. `Pointwise` breaks the walls between its knots.

python experiments/tightenings.py
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
from output import save
from problems import corridor

import lqrkhs_jax as lq

RUNS = {
    "Pointwise": {"tightening": lq.Pointwise(), "knots": np.linspace(0, 1, 13)},
    "Ball": {"tightening": lq.Ball(), "knots": np.linspace(0, 1, 801)},
    "Cones": {},
}


def main():
    jax.config.update("jax_enable_x64", True)
    problem, t = corridor(), np.linspace(0, 1, 20001)
    lower, upper = problem.constraints[0].lower(t), problem.constraints[0].upper(t)
    figure, (paths, gaps) = plt.subplots(2, figsize=(10, 7), sharex=True, layout="constrained")
    paths.fill_between(t, lower, upper, color="0.88", label="corridor")

    print(f"{'tightening':<12}{'intervals':>10}{'cost':>12}{'least clearance':>18}")
    for name, options in RUNS.items():
        solution = lq.solve(problem, **options)
        position = np.asarray(solution.x(t))[:, 0]
        clearance = np.minimum(position - lower, upper - position)
        intervals = int(solution.stats["intervals"])
        print(f"{name:<12}{intervals:>10}{solution.cost:>12.4f}{clearance.min():>18.2e}")
        (line,) = paths.plot(t, position, label=f"{name}, {intervals} intervals")
        gaps.plot(t, clearance)
        if name == "Pointwise":
            knots = solution.knots
            paths.plot(knots, np.interp(knots, t, position), "o", color=line.get_color())

    gaps.axhline(0, color="black", linewidth=0.8)
    gaps.set(xlabel="t", ylabel="clearance from the nearer wall")
    paths.set(ylabel="position")
    paths.legend()
    save(figure, "tightenings")


if __name__ == "__main__":
    main()
