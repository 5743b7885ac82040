"""The `features` part of `benchmark.py`: everything but the default solve, small and large."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from problems import bryson_denham
from scipy.integrate import solve_ivp
from timing import seconds, show

import lqrkhs_jax as lq

MEMBERS = 8


def plant(n):
    rng = np.random.default_rng(n)
    A = rng.normal(size=(n, n)) / np.sqrt(n) - 1.2 * np.eye(n)
    return jnp.asarray(A), jnp.asarray(rng.normal(size=(n, max(n // 3, 1))))


def interfaces(fn, x):
    """Milliseconds for `fn(x)` through each interface. Under `vmap` they are for each member."""
    batch = jnp.stack([x * (1 + 1e-3 * i) for i in range(MEMBERS)])
    slope = jax.value_and_grad(lambda x: jnp.sum(fn(x) ** 2))
    return {
        "eager": 1e3 * seconds(fn, x),
        "jit": 1e3 * seconds(jax.jit(fn), x),
        "vmap": 1e3 * seconds(jax.jit(jax.vmap(fn)), batch) / MEMBERS,
        "grad": 1e3 * seconds(jax.jit(slope), x),
    }


def gram(n, count):
    (A, B), ts = plant(n), jnp.linspace(0, 2, count)

    def ours(A):
        return lq.Kernel(lq.System(A, B, jnp.eye(n)), t1=2.0, J_ref=jnp.eye(n)).gram(ts)

    show(f"gram, {n} states, {count} times", interfaces(ours, A))


def riccati(n, count):
    (A, B), ts = plant(n), np.linspace(0, 5, count)
    a, spread = np.asarray(A), np.asarray(B @ B.T)

    def ours(A):
        return lq.riccati(lq.System(A, B, jnp.eye(n)), t1=5.0)(ts)

    def slope(_, J):
        J = J.reshape(n, n)
        return (a.T @ J + J @ a - J @ spread @ J + np.eye(n)).ravel()

    def theirs():
        found = solve_ivp(slope, (0, 5), np.zeros(n * n), "DOP853", ts, rtol=1e-10, atol=1e-12)
        return found.y.T[::-1].reshape(-1, n, n)

    np.testing.assert_allclose(ours(A), theirs(), atol=1e-7)
    figures = interfaces(ours, A) | {"SciPy": 1e3 * seconds(theirs)}
    show(f"riccati, {n} states, {count} times", figures)


def likelihood(n, count, step=0.1):
    """dynamax is handed the plant already discretised."""
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

    (A, B), rng = plant(n), np.random.default_rng(0)
    ts, C = step * jnp.arange(1, count + 1), jnp.eye(B.shape[1], n)
    values = jnp.asarray(rng.normal(size=(count, len(C))))

    def ours(A):
        seen = [lq.Target(ts, values, 1.0, C)]
        return lq.log_likelihood(lq.Problem(lq.System(A, B), t1=ts[-1], x0=np.zeros(n), costs=seen))

    blocks = scipy.linalg.expm(step * np.block([[-A, B @ B.T], [np.zeros((n, n)), A.T]]))
    transition = blocks[n:, n:].T
    noise = transition @ blocks[:n, n:]
    model = make_lgssm_params(jnp.zeros(n), noise, transition, noise, C, jnp.eye(len(C)))
    theirs = jax.jit(lambda model: lgssm_filter(model, values).marginal_loglik)
    np.testing.assert_allclose(ours(A), theirs(model), rtol=1e-6)
    figures = interfaces(ours, A) | {"dynamax": 1e3 * seconds(theirs, model)}
    show(f"likelihood, {n} states, {count} times", figures)


def ball(centres):
    knots = jnp.linspace(0, 1, centres)

    def cost(wall):
        return lq.solve(bryson_denham(wall), knots=knots, tightening=lq.Ball(), throw=False).cost

    show(f"Ball, {centres} centres", interfaces(cost, jnp.array(0.15)))


def of_a_solution():
    sol, times = lq.solve(bryson_denham()), jnp.linspace(0, 1, 100_000)
    for name, fn in {"x at 100,000 times": lambda sol: sol.x(times), "certify": lq.certify}.items():
        show(name, {"eager": 1e3 * seconds(fn, sol), "jit": 1e3 * seconds(jax.jit(fn), sol)})


def precisions():
    for name, x64 in {"float64": True, "float32": False}.items():
        with jax.enable_x64(x64):
            figures = interfaces(
                lambda wall: lq.solve(bryson_denham(wall), throw=False).x(0.3), jnp.array(0.15)
            )
        show(f"solve, {name} caller", figures)


def features():
    for small_or_large in ((2, 20), (12, 300)):
        gram(*small_or_large)
        riccati(*small_or_large)
    for size in ((2, 100), (2, 100_000), (12, 10_000)):
        likelihood(*size)
    for centres in (100, 800):
        ball(centres)
    of_a_solution()
    precisions()
