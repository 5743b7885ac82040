"""Steers a damped mass between two wavy walls, and checks the answer between the knots.

The check replays the control in SciPy, so it does not rest on the solver's own trajectory.

    python experiments/corridor.py
"""

import jax
from output import save
from problems import corridor
from replay import replay

import lqrkhs_jax as lq


def main():
    jax.config.update("jax_enable_x64", True)
    problem = corridor()
    print("Compiling and solving...")
    solution = lq.solve(problem)
    print(solution)

    cost, violation, _ = replay(problem, solution)
    print(f"Replayed in SciPy: cost {cost:.7g}, worst relative violation {violation:.1e}")
    save(lq.plot.solution(solution), "corridor")


if __name__ == "__main__":
    main()
