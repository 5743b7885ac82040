"""The small products, the fused calls and the Riccati sweeps, against dense formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

from lqrkhs_jax._conic import riccati
from lqrkhs_jax._conic.program import Program
from lqrkhs_jax._contraction import einsum
from lqrkhs_jax._linalg import inverse, is_definite
from lqrkhs_jax._opaque import kernel


@pytest.mark.parametrize(
    ("subscripts", "left", "right"),
    [
        ("...ik,...kj->...ij", (5, 1, 3, 4), (6, 4, 7)),
        ("ik,kj->ij", (9, 21), (21, 8)),
        ("ik,kj->ij", (6, 53), (53, 9)),
        ("ik,kj->ij", (50, 40), (40, 30)),
        ("jrvs,jrws->vws", (6, 11, 3, 8), (6, 11, 4, 8)),
        ("jrvs,jrws->vws", (1, 30, 3, 8), (1, 30, 4, 8)),
        ("sik,sk->si", (40, 12, 11), (40, 11)),
    ],
)
def test_fused_products_and_their_gradients(subscripts, left, right):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, *left)), rng.normal(size=right)

    def results(product):
        def loss(a, b):
            return jnp.sin(product(a, b)).sum()

        return jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 1)), (0, None)))(a, b)

    ours = results(lambda a, b: kernel(lambda: einsum(subscripts, a, b)))
    theirs = results(lambda a, b: jnp.einsum(subscripts, a, b))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-10), ours, theirs)


def test_inverse_and_definiteness_in_any_units():
    rng = np.random.default_rng(1)
    root, units = rng.normal(size=(6, 5, 5)), 10.0 ** rng.uniform(-6, 6, 5)
    matrices, scales = root @ root.swapaxes(1, 2) + np.eye(5), np.outer(units, units)
    np.testing.assert_allclose(
        inverse(matrices * scales) * scales, np.linalg.inv(matrices), atol=1e-13
    )
    shifted = matrices - np.linspace(1, 1.5, 6)[:, None, None] * np.eye(5)
    assert (is_definite(shifted * scales) == (np.linalg.eigvalsh(shifted)[:, 0] > 0)).all()


@pytest.mark.parametrize("parallel", [False, True])
def test_riccati_sweep_solves_the_dense_system(parallel, monkeypatch):
    monkeypatch.setattr(riccati, "is_parallel", lambda _: parallel)
    rng, stages, n, width = np.random.default_rng(2), 7, 3, 5
    dynamics, root = (
        rng.normal(size=(stages, n, width + 1)),
        rng.normal(size=(stages, width, width)),
    )
    hessian, gradient = root @ root.swapaxes(1, 2), rng.normal(size=(stages, width))
    defects = rng.normal(size=(stages, n))
    program = Program(dynamics, np.zeros((stages, width + 1, width + 1)), np.zeros(n), (False,) * n)

    @jax.jit
    def sweep(program):
        return riccati.solve(program, riccati.factorise(program, hessian), gradient, defects)

    links = -np.kron(np.eye(stages), np.eye(n, width, width - n))
    links[n:, :-width] += scipy.linalg.block_diag(*dynamics[:-1, :, :-1])
    system = np.block(
        [[scipy.linalg.block_diag(*hessian), links.T], [links, np.zeros((stages * n,) * 2)]]
    )
    exact = np.linalg.solve(system, -np.r_[gradient.ravel(), defects.ravel()])
    np.testing.assert_allclose(
        np.concatenate([part.ravel() for part in sweep(program)]), exact, atol=1e-9
    )
