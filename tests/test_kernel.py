"""The kernel against closed forms, SciPy and dense algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad_vec
from scipy.linalg import expm, solve_continuous_are
from test_riccati import UNSTABLE, A, B, Q, R, S, reference_riccati, varying

import lqrkhs_jax as lq

J_REF = np.array([[2.0, 0.5], [0.5, 1.0]])
TS = np.array([0.9, 0.2, 2.0, 0.9, 0.0, 1.4])


def flat(gram):
    return np.asarray(gram).transpose(0, 2, 1, 3).reshape(len(gram) * gram.shape[2], -1)


def path(t, xp=jnp):
    """A trajectory of the plant with the input on its second state."""
    return xp.stack([xp.cos(2 * t) + t, 1 - 2 * xp.sin(2 * t)])


def path_control(t):
    return -4 * np.cos(2 * t) - A[1] @ path(t, np)


def test_brownian_motion():
    kernel = lq.Kernel(lq.System(0.0, 1.0), 0.0, 2.0)
    assert_allclose(kernel.gram(TS)[..., 0, 0], np.minimum.outer(TS, TS), atol=1e-14)
    assert_allclose(kernel.gamma(), np.sqrt(2), rtol=1e-12)
    assert_allclose(
        kernel.control([0.0, 0.5, 1.0, 2.0], [0.5, 2.0], [1.0, 2.0])[:, 0], [3, 2, 2, 2]
    )


def test_parts_transition_and_gramian():
    def controlled(s, t):
        return quad_vec(lambda r: expm(A * (s - r)) @ S @ expm(A * (t - r)).T, 0, min(s, t))[0]

    kernel = lq.Kernel(lq.System(A, B, R=R), 0.0, 2.0, J_ref=J_REF)
    s, t = np.array([0.3, 1.7]), 1.1
    K0, K1 = kernel.parts(s, t)
    forward = expm(s[:, None, None] * A)
    assert_allclose(K0, forward @ np.linalg.inv(J_REF) @ expm(A * t).T, rtol=1e-10)
    assert_allclose(K1, [controlled(time, t) for time in s], rtol=1e-10)
    assert_allclose(kernel.transition(s, t), forward @ expm(-A * t), rtol=1e-10)
    assert_allclose(kernel.gramian(), controlled(2.0, 2.0), rtol=1e-10)


def test_reproducing_property_by_quadrature():
    t_ref, p = 0.7, np.array([1.0, -2.0])
    kernel = lq.Kernel(lq.System(A, [[0.0], [1.0]], Q, R), 0.0, 2.0, t_ref, J_REF)
    nodes, weights = np.polynomial.legendre.leggauss(16)
    for t in (0.0, 0.3, 0.7, 1.5, 2.0):
        edges = np.sort([0.0, t, t_ref, 2.0])
        half = np.diff(edges)[:, None] / 2
        s, ds = (edges[:-1, None] + half * (nodes + 1)).ravel(), (half * weights).ravel()
        x, u = kernel(np.append(s, t_ref), t) @ p, kernel.control(s, t, p)[:, 0]
        running = ((x[:-1] @ Q) * path(s, np).T).sum(1) + u * R * path_control(s)
        assert_allclose(x[-1] @ J_REF @ path(t_ref, np) + ds @ running, p @ path(t, np), rtol=1e-9)


def test_inner_product_norm_and_recovered_control():
    # The two inputs push alike, so R decides how they share the work: 3 to 1.
    system = lq.System(A, [[0.0, 0.0], [1.0, 1.0]], Q, np.diag([1.0, 3.0]))
    kernel = lq.Kernel(system, 0.0, 2.0, J_ref=J_REF)
    assert_allclose(kernel.recover_control(path, TS), np.outer(path_control(TS), [0.75, 0.25]))
    running = quad_vec(lambda t: path(t, np) @ Q @ path(t, np) + 0.75 * path_control(t) ** 2, 0, 2)
    assert_allclose(kernel.norm(path) ** 2, running[0] + path(0.0) @ J_REF @ path(0.0), rtol=1e-9)


def test_inner_product_reproduces():
    kernel = lq.Kernel(lq.System(-1.0, 2.0), J_ref=3.0)
    product = kernel.inner(jnp.cos, lambda s: kernel(s, 0.6)[0], breaks=[0.6])
    assert_allclose(product, np.cos(0.6), rtol=1e-9)


def test_diagonal_inverts_the_riccati_solution():
    kernel = lq.Kernel(lq.System(varying, B, Q, R), 0.0, 2.0, t_ref=2.0, J_ref=J_REF)
    J = reference_riccati(lambda t: varying(t, np), J_REF, 0.0, 2.0)
    assert_allclose(kernel(0.0, 0.0), np.linalg.inv(J), rtol=1e-9)


def test_random_gram_matrices_products_and_solves():
    for seed in range(6):
        rng = np.random.default_rng(seed)
        (A, root), B = rng.normal(size=(2, 2, 2)), rng.normal(size=(2, 1))
        t_ref, p = [0.0, 0.9, 2.0, *rng.uniform(0, 2, 3)][seed], rng.normal(size=(len(TS), 2))
        kernel = lq.Kernel(lq.System(A, B, root @ root.T, R), 0.0, 2.0, t_ref, J_REF)
        gram = flat(kernel.gram(TS))
        assert_allclose(gram, gram.T, atol=1e-12)
        assert np.linalg.eigvalsh(gram)[0] > -1e-12
        values = kernel.gram_product(TS, p)
        assert_allclose(values.ravel(), gram @ p.ravel(), atol=1e-11)
        assert_allclose(kernel.gram_solve(TS, values + 0.1 * p, ridge=0.1), p, atol=1e-9)
        assert_allclose(kernel.gram_product(TS, kernel.gram_solve(TS, values)), values, atol=1e-9)
    with pytest.raises(ValueError, match="outside its range"):
        kernel.gram_solve(TS, p)


def test_stiff_plant():
    ts = np.array([1e-7, 1e-6, 0.5, 0.5 + 1e-6, 1.0, 2.0])
    s, t = np.meshgrid(ts, ts)
    exact = np.exp(-1e6 * abs(s - t)) * -np.expm1(-2e6 * np.minimum(s, t)) / 2e6
    gram = lq.Kernel(lq.System(-1e6, 1.0), 0.0, 2.0).gram(ts)
    assert_allclose(gram[..., 0, 0], exact, rtol=1e-10, atol=1e-30)


def test_unstable_plant_over_200_time_constants():
    A = np.array([[1.0, 1.0], [0.0, 0.5]])
    gram = lq.Kernel(lq.System(A, B, Q, R), 0.0, 200.0, 200.0, J_REF).gram(100 * TS)
    assert_allclose(np.linalg.inv(gram[4, 4]), solve_continuous_are(A, B, Q, R), rtol=1e-9)
    assert abs(gram[4, 2]).max() < 1e-40


def test_gamma_finds_an_interior_peak():
    # Without control, K(t, t) = exp(2 sin t) for this plant.
    assert_allclose(
        lq.Kernel(lq.System(jnp.cos, 0.0), 0.0, 3.0, J_ref=1.0).gamma(), np.e, rtol=1e-9
    )


def test_transformations_and_single_precision():
    def value(point):
        return lq.Kernel(lq.System(point[0], 1.0), 0.0, 2.0)(point[1], 1.5)[0, 0]

    def exact(point):
        rate, s = point
        return jnp.exp(rate * (1.5 - s)) * jnp.expm1(2 * rate * s) / (2 * rate)

    points = np.array([[-3.0, 0.5], [0.25, 0.0]])
    slopes = jax.jit(jax.vmap(jax.grad(exact)))(points)
    assert_allclose(jax.jit(jax.vmap(jax.grad(value)))(points), slopes, atol=1e-12)
    with jax.enable_x64(False):
        single = jax.jit(jax.jacfwd(value))(points[0].astype(np.float32))
    assert single.dtype == np.float32
    assert_allclose(single, slopes[0], rtol=1e-6)


def test_misuse_names_the_argument():
    system = lq.System(0.0, 1.0)
    with pytest.raises(ValueError, match="`t_ref` needs"):
        lq.Kernel(system, t_ref=0.5)
    with pytest.raises(ValueError, match="`ts` must be a vector"):
        lq.Kernel(system).gram(0.5)
    with pytest.raises(ValueError, match="`ts` must lie in the horizon"):
        lq.Kernel(system).gram(TS)
    with pytest.raises(ValueError, match="`J_ref` must be positive definite"):
        lq.Kernel(lq.System(A, B, Q, R), 0.0, 2.0, 1.0, -J_REF).gram(TS)


def test_gradient_through_both_branches():
    # Brownian motion runs both ways from t_ref, where its variance is 1 / J_ref.
    def total(point):
        return lq.Kernel(lq.System(0.0, point[0]), 0.0, 2.0, point[1], 2.0).gram(ts).sum()

    ts = np.array([0.25, 1.5, 2.0])
    slopes = jax.jit(jax.grad(total))(np.array([3.0, 1.0]))
    assert_allclose(slopes, [2 * 3 * (0.75 + 3 * 0.5 + 1), 9 * (1 - 4)], rtol=1e-12)


def test_constants_under_jit():
    value = jax.jit(lambda: lq.Kernel(lq.System(0.0, 1.0), J_ref=1.0).gram_product([0.5], [2.0]))()
    assert_allclose(value, [[3.0]])


def test_gram_solve_refuses_a_mode_that_rounding_swamps():
    kernel = lq.Kernel(lq.System(UNSTABLE, np.eye(2)), 0.0, 12.0)
    with pytest.raises(ValueError, match="Rounding swamps|is singular"):
        kernel.gram_solve([12.0], np.ones((1, 2)), ridge=0.1)
    p = kernel.gram_solve([2.0], np.ones((1, 2)), ridge=0.1)
    gramian = np.linalg.solve(2 * UNSTABLE, expm(4 * UNSTABLE) - np.eye(2))
    assert_allclose(p[0], np.linalg.solve(gramian + 0.1 * np.eye(2), np.ones(2)), rtol=1e-9)
