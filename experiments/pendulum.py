"""The pendulum of Aubin-Frankowski (arXiv 2011.02196), under `Ball` and under the default.

python experiments/pendulum.py
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
from output import save
from problems import pendulum

import lqrkhs_jax as lq

CENTRES = (200, 400, 800)


def solutions(problem):
    for count in CENTRES:
        # Repeating the last knot gives every solve one shape, which is compiled once.
        knots = np.pad(np.linspace(0, 1, count), (0, max(CENTRES) - count), mode="edge")
        ball = lq.Ball(J_ref=np.eye(3))
        yield f"Ball, {count} centres", lq.solve(problem, knots=knots, tightening=ball)
    yield "Cones", lq.solve(problem)


def main():
    jax.config.update("jax_enable_x64", True)
    problem, t = pendulum(), np.linspace(0, 1, 10001)
    figure, axes = plt.subplots(3, figsize=(9, 8), sharex=True, layout="constrained")

    print(f"{'':<20}{'final speed':>12}{'cost':>12}{'least speed':>13}{'most |torque|':>15}")
    for name, solution in solutions(problem):
        x = np.asarray(solution.x(t))
        extremes = f"{x[:, 1].min():>13.4f}{abs(x[:, 2]).max():>15.4f}"
        print(f"{name:<20}{x[-1, 1]:>12.3f}{solution.cost:>12.1f}{extremes}")
        for panel, values in zip(axes, x.T, strict=True):
            panel.plot(t, values, label=name)

    axes[0].plot([1 / 3, 1], [0.5, 0], "ko", label="waypoints")
    for panel, limits in zip(axes[1:], ([-3], [-10, 10]), strict=True):
        panel.hlines(limits, 0, 1, color="black", linestyle="--", linewidth=1)
    for panel, label in zip(axes, problem.system.state_labels, strict=True):
        panel.set(ylabel=label)
    axes[-1].set(xlabel="t")
    axes[0].legend()
    save(figure, "pendulum")


if __name__ == "__main__":
    main()
