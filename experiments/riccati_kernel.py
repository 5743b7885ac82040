"""The kernel against the Riccati equation, on a time-varying oscillator.

With t_ref = t1, K(t, t) on the horizon [t, t1] is the inverse of the Riccati solution J(t), and
K(·, t0) K(t0, t0)⁻¹ x0 is the trajectory of the optimal feedback. SciPy supplies both references.

    python experiments/riccati_kernel.py
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from output import save
from scipy.integrate import solve_ivp

import lqrkhs_jax as lq

T1 = 4.0
B = np.array([[0.0], [1.0]])
Q = np.diag([2.0, 0.5])
R = 0.5
J_FINAL = np.eye(2)
X0 = np.array([1.0, 0.0])


def state_matrix(t, xp=jnp):
    return xp.array([[0.0, 1.0], [-3.0 - 2.0 * xp.sin(2 * t), 0.2]])


def from_kernel(ts):
    """K(t, t)⁻¹ on each horizon [t, t1], and the optimal trajectory."""
    system = lq.System(state_matrix, B, Q, R)

    def kernel_from(start):
        return lq.Kernel(system, start, T1, t_ref=T1, J_ref=J_FINAL)

    diagonal = jax.vmap(lambda t: kernel_from(t)(t, t))(ts)
    return np.linalg.inv(diagonal), kernel_from(0.0)(ts, 0.0) @ np.linalg.solve(diagonal[0], X0)


def from_feedback(ts):
    """J(t) and the closed loop, by integrating their differential equations."""
    steering = B @ B.T / R
    options = {"method": "DOP853", "rtol": 1e-12, "atol": 1e-13, "dense_output": True}

    def riccati_rate(t, flat):
        A, J = state_matrix(t, np), flat.reshape(2, 2)
        return -(A.T @ J + J @ A - J @ steering @ J + Q).ravel()

    J = solve_ivp(riccati_rate, (T1, 0.0), J_FINAL.ravel(), **options).sol

    def closed_loop(t, x):
        return (state_matrix(t, np) - steering @ J(t).reshape(2, 2)) @ x

    return J(ts).T.reshape(-1, 2, 2), solve_ivp(closed_loop, (0.0, T1), X0, **options).sol(ts).T


def draw(axes, ts, reference, kernel, labels, title):
    for exact, found, label in zip(reference.T, kernel.T, labels, strict=True):
        (line,) = axes.plot(ts, exact, label=label)
        axes.plot(ts[::3], found[::3], "o", color=line.get_color(), markersize=4)
    axes.set(xlabel="t", title=title)
    axes.legend()


def main():
    jax.config.update("jax_enable_x64", True)
    ts = np.linspace(0.0, T1, 80, endpoint=False)
    (J_kernel, x_kernel), (J, x) = from_kernel(ts), from_feedback(ts)

    print(f"{'t':>5} {'J[0,0]':>10} {'max |K⁻¹ − J|':>15} {'x[0]':>10} {'max |x_K − x|':>15}")
    for i in range(0, len(ts), 10):
        J_error, x_error = abs(J_kernel[i] - J[i]).max(), abs(x_kernel[i] - x[i]).max()
        print(f"{ts[i]:5.2f} {J[i, 0, 0]:10.6f} {J_error:15.1e} {x[i, 0]:10.6f} {x_error:15.1e}")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
    upper = (slice(None), *np.triu_indices(2))
    entries = ["J[0,0]", "J[0,1]", "J[1,1]"]
    draw(left, ts, J[upper], J_kernel[upper], entries, "Riccati equation (lines), K(t,t)⁻¹ (dots)")
    draw(right, ts, x, x_kernel, ["position", "speed"], "Feedback (lines), kernel (dots)")
    save(figure, "riccati_kernel")


if __name__ == "__main__":
    main()
