"""Steers a damped mass between two wavy walls, and checks the answer between the knots.

The check replays the control in SciPy, so it does not rest on the solver's own trajectory.

    python experiments/corridor.py
"""

import itertools

import jax
import numpy as np
from output import save
from problems import corridor
from scipy.integrate import solve_ivp

import lqrkhs_jax as lq


def replay(problem, solution, samples=2000):
    """Dense times and their states. SciPy restarts at each knot, where the control may jump."""
    A, B = problem.system.A, problem.system.B
    times, states, x = [], [], problem.x0
    for start, end in itertools.pairwise(np.asarray(solution.knots)):

        def rate(t, x, last=end - 1e-12):
            return A @ x + B @ np.asarray(solution.u(min(t, last)))

        times.append(np.linspace(start, end, samples))
        states.append(
            solve_ivp(rate, (start, end), x, "DOP853", times[-1], rtol=1e-12, atol=1e-13).y.T
        )
        x = states[-1][-1]
    return np.concatenate(times), np.concatenate(states)


def main():
    jax.config.update("jax_enable_x64", True)
    problem = corridor()
    print("Compiling and solving...")
    solution = lq.solve(problem)
    print(solution)

    (walls,), (t, x) = problem.constraints, replay(problem, solution)
    violation = max(0, (walls.lower(t) - x[:, 0]).max(), (x[:, 0] - walls.upper(t)).max())
    print(f"Worst violation of the walls, at {len(t):,} times: {violation:.1e}")
    save(lq.plot.solution(solution), "corridor")


if __name__ == "__main__":
    main()
