"""Limits on position, speed and acceleration together, under all three tightenings.

The input is the jerk, which makes the acceleration a state that `Ball` can cover. The mass goes
from rest to rest, and must wait behind a gate.

    python experiments/limits.py
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
from output import save

import lqrkhs_jax as lq

T1, OPENS = 2.0, 0.9
LIMITS = {"position": 0.25, "speed": 0.95, "acceleration": 2.2}
RUNS = {
    "Pointwise": {"tightening": lq.Pointwise(), "knots": np.linspace(0, 1, 9)},
    "Ball": {"tightening": lq.Ball(), "knots": np.linspace(0, 1, 2001)},
    "Cones": {},
}


def gate():
    position, *rates = LIMITS.values()
    constraints = [
        lq.Bound([1, 0, 0], upper=position, during=(0.0, OPENS)),
        lq.Bound(np.eye(3)[1:], lower=-np.array(rates), upper=rates),
        lq.Waypoint(T1, [1, 0, 0]),
    ]
    system = lq.System(np.eye(3, k=1), [[0], [0], [1]], state_labels=list(LIMITS))
    return lq.Problem(system, t1=T1, x0=np.zeros(3), constraints=constraints)


def main():
    jax.config.update("jax_enable_x64", True)
    t = np.union1d(np.linspace(0, T1, 20001), [OPENS])
    figure, axes = plt.subplots(3, figsize=(9, 8), sharex=True, layout="constrained")

    print("The largest value of each state, while it is limited")
    print(f"{'':<10}{'intervals':>10}{'cost':>10}" + "".join(f"{name:>14}" for name in LIMITS))
    print(f"{'limit':<30}" + "".join(f"{limit:>14.6f}" for limit in LIMITS.values()))
    for name, options in RUNS.items():
        solution = lq.solve(gate(), **options)
        x, intervals = np.asarray(solution.x(t)), int(solution.stats["intervals"])
        peaks = x[t <= OPENS, 0].max(), *abs(x[:, 1:]).max(0)
        print(f"{name:<10}{intervals:>10}{solution.cost:>10.3f}", end="")
        print("".join(f"{peak:>14.6f}" for peak in peaks))
        for panel, values in zip(axes, x.T, strict=True):
            panel.plot(t, values, label=f"{name}, {intervals} intervals")

    spans = {"position": (1, OPENS), "speed": (1, T1), "acceleration": (-1, T1)}
    for panel, (name, (sign, end)) in zip(axes, spans.items(), strict=True):
        panel.hlines(sign * LIMITS[name], 0, end, color="black", linestyle="--", linewidth=1)
        panel.set(ylabel=name)
    axes[-1].set(xlabel="t")
    axes[0].legend()
    save(figure, "limits")


if __name__ == "__main__":
    main()
