"""The published cone program on a dense Gram matrix, in Clarabel: the reference for `Ball`.

It shares no code with the library, and needs constant matrices and no Q. Run on its own, this file
times both on the problem of Bryson and Denham.

    python experiments/dense_gram.py
"""

import timeit

import clarabel
import jax
import numpy as np
from problems import bryson_denham
from scipy import sparse
from scipy.linalg import expm

import lqrkhs_jax as lq


class VanLoan:
    """The kernel of x' = A x + B u on the subspace x(0) = 0, and the uncontrolled response."""

    def __init__(self, A, B, R):
        A, B = np.asarray(A, float), np.asarray(B, float)
        self.n = len(A)
        self.generator = np.block([[A, B @ np.linalg.solve(np.atleast_2d(R), B.T)], [0 * A, -A.T]])

    def blocks(self, t):
        top = expm(self.generator * np.asarray(t)[..., None, None])[..., : self.n, :]
        return top[..., : self.n], top[..., self.n :]

    def __call__(self, s, t):
        """K(s, t). Arrays of times broadcast."""
        (F_s, G_s), (F_t, G_t) = self.blocks(s), self.blocks(t)
        return np.where((s <= t)[..., None, None], G_s @ F_t.mT, F_s @ G_t.mT)


def stretches(centres, samples):
    """Times that span each centre's stretch, from end to end."""
    borders = np.r_[centres[0], (centres[1:] + centres[:-1]) / 2, centres[-1]]
    return np.linspace(borders[:-1], borders[1:], samples, axis=1)


def margins(kernel, c, centres, samples=3):
    """η of the row c at each centre."""
    t, middle = stretches(centres, samples), centres[:, None]
    spread = kernel(t, t) + kernel(middle, middle) - 2 * kernel(middle, t)
    return np.sqrt(np.maximum(spread @ c @ c, 0).max(1))


def least_norm(gram, eta, ceilings, values):
    """The least ‖x‖² with f(x) + η ‖x‖ ≤ ceiling for some functionals, and the rest at `values`.

    In the coordinates y, with ‖y‖ = ‖x‖, the functionals are the rows of a root of `gram`.
    """
    # Clarabel is several times as fast with a triangular root as with a full one.
    root = np.linalg.cholesky(gram + 1e-14 * gram.max() * np.eye(len(gram)))
    rows = len(ceilings)
    size = root.shape[1]
    matrix = np.block(
        [
            [root[:rows], eta[:, None]],
            [root[rows:], np.zeros((len(values), 1))],
            [-np.roll(np.eye(size + 1), 1, axis=0)],
        ]
    )
    cones = [
        clarabel.NonnegativeConeT(rows),
        clarabel.ZeroConeT(len(values)),
        clarabel.SecondOrderConeT(size + 1),
    ]
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    found = clarabel.DefaultSolver(
        sparse.csc_matrix((size + 1, size + 1)),
        np.eye(size + 1)[-1],
        sparse.csc_matrix(matrix),
        np.r_[ceilings, values, np.zeros(size + 1)],
        cones,
        settings,
    ).solve()
    if "Solved" not in str(found.status):
        raise RuntimeError(f"Clarabel ended with {found.status}.")
    return found.obj_val**2


def steer_below(problem, centres, samples=3):
    """The cost under `Ball` of a problem with one constant upper limit and a final waypoint."""
    system, (bound, waypoint) = problem.system, problem.constraints
    kernel, c, n = VanLoan(system.A, system.B, system.R), np.ravel(bound.C), len(system.A)
    passing = kernel.blocks(stretches(centres, samples))[0] @ problem.x0 @ c
    ceilings = (bound.upper - passing).min(1)
    values = waypoint.value - kernel.blocks(waypoint.t)[0] @ problem.x0

    t = np.r_[centres, np.full(n, waypoint.t)]
    outputs = np.r_[np.tile(c, (len(centres), 1)), np.eye(n)]
    F, G = (np.einsum("ti,tij->tj", outputs, block) for block in kernel.blocks(t))
    gram = np.where(t[:, None] <= t, G @ F.T, F @ G.T)
    return least_norm(gram, margins(kernel, c, centres, samples), ceilings, values)


def main(count=800):
    jax.config.update("jax_enable_x64", True)
    problem, centres = bryson_denham(), np.linspace(0, 1, count)
    runs = {
        "Ball": (lambda: float(lq.solve(problem, knots=centres, tightening=lq.Ball()).cost), 100),
        "dense": (lambda: steer_below(problem, centres), 4),
    }
    print(f"{f'{count} centres':<12}{'cost':>12}{'ms':>10}")
    seconds = {}
    for name, (run, repeat) in runs.items():
        cost, seconds[name] = run(), min(timeit.repeat(run, number=1, repeat=repeat))
        print(f"{name:<12}{cost:>12.7f}{1e3 * seconds[name]:>10.1f}")
    print(f"Ball is {seconds['dense'] / seconds['Ball']:.0f} times as fast.")


if __name__ == "__main__":
    main()
