"""How the three tightenings converge on the problem of Bryson and Denham, whose optimum is known.

The last column checks the kernel's bound: the largest distance to the optimal trajectory is at most
γ times the distance in the kernel's norm. Most of the few minutes that it takes go to compiling.

    python experiments/convergence.py
"""

import timeit

import jax
import matplotlib.pyplot as plt
import numpy as np
from output import save
from problems import bryson_denham, bryson_denham_optimum

import lqrkhs_jax as lq

LIMIT = 1 / 9
RUNS = {
    "Ball": (lq.Ball(), (64, 192, 512, 2048)),
    "Pointwise": (lq.Pointwise(), (8, 32, 128, 512)),
    "Cones": (lq.Cones(), (4, 8, 16, 32)),
}
CELLS = 3 * 2048  # every knot, and both ends of the optimum's arc, lies on an edge


def optimum(t):
    """The state and the input. The mass rests on its limit in the middle third."""
    rest = np.maximum(1 - np.minimum(t, 1 - t) / (3 * LIMIT), 0)
    return np.c_[LIMIT * (1 - rest**3), np.sign(0.5 - t) * rest**2], -2 * rest / (3 * LIMIT)


def measure(problem, tightening, intervals, gamma):
    """Seconds, the error in the cost, the largest distance, and the bound on that."""
    knots = np.linspace(0, 1, intervals + 1)

    def solve():
        return lq.solve(problem, knots=knots, tightening=tightening)

    solution, seconds = solve(), min(timeit.repeat(solve, number=1, repeat=20))
    nodes, weights = np.polynomial.legendre.leggauss(3)
    t = ((np.arange(CELLS)[:, None] + (nodes + 1) / 2) / CELLS).ravel()
    x, u = optimum(t)
    distance = np.linalg.norm(solution.x(t) - x, axis=1).max()
    energy = problem.system.R * (np.asarray(solution.u(t))[:, 0] - u) ** 2
    norm = np.sqrt(np.mean(energy.reshape(CELLS, -1) @ weights / 2))
    return seconds, float(solution.cost) / bryson_denham_optimum(LIMIT) - 1, distance, gamma * norm


def main():
    jax.config.update("jax_enable_x64", True)
    problem = bryson_denham(LIMIT)
    gamma = float(lq.Kernel(problem.system).gamma())
    figure, axes = plt.subplots(2, 2, figsize=(10, 7), sharex="col", sharey="row")
    figure.set_layout_engine("constrained")

    print(f"γ = {gamma:.4f}")
    print(f"{'':<10}{'intervals':>10}{'ms':>8}{'excess cost':>13}{'distance':>11}{'γ × norm':>11}")
    for name, (tightening, counts) in RUNS.items():
        table = []
        for count in counts:
            table.append(measure(problem, tightening, count, gamma))
            seconds, excess, distance, bound = table[-1]
            figures = f"{1e3 * seconds:>8.1f}{excess:>13.1e}{distance:>11.1e}{bound:>11.1e}"
            print(f"{name:<10}{count:>10}{figures}", flush=True)
        seconds, excess, distance, bound = np.transpose(table)
        for (top, bottom), effort in zip(axes.T, (counts, 1e3 * seconds), strict=True):
            (line,) = top.loglog(effort, abs(excess), "o-", label=name)
            bottom.loglog(effort, distance, "o-", effort, bound, ":", color=line.get_color())

    axes[0, 0].set(ylabel="relative error in the cost")
    axes[1, 0].set(xlabel="intervals", ylabel="largest distance (dots: the γ bound)")
    axes[1, 1].set(xlabel="milliseconds")
    axes[0, 0].legend()
    save(figure, "convergence")


if __name__ == "__main__":
    main()
