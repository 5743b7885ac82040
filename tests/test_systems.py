"""Systems from other libraries, and from nonlinear plants."""

import control
import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal

import lqrkhs_jax as lq

MATRICES = [[0, 1], [-2, -0.3]], [[0], [1]], [[1, 0]], [[0]]


@pytest.mark.parametrize("make", [control.ss, scipy.signal.StateSpace])
def test_a_statespace_model_gives_the_gain_of_its_regulator(make):
    system = lq.System.from_statespace(make(*MATRICES), Q=np.eye(2), R=0.5)
    gain, _, _ = control.lqr(*MATRICES[:2], np.eye(2), 0.5)
    np.testing.assert_allclose(lq.riccati(system, t1=50.0).gain(0.0), gain, rtol=1e-8)


def test_labels_are_kept():
    model = control.ss(*MATRICES, states=["angle", "rate"], inputs=["torque"])
    system = lq.System.from_statespace(model)
    assert (system.state_labels, system.input_labels) == (("angle", "rate"), ("torque",))


@pytest.mark.parametrize("make", [control.ss, scipy.signal.StateSpace])
@pytest.mark.parametrize("dt", [0.1, True])
def test_discrete_time_is_refused(make, dt):
    with pytest.raises(ValueError, match="`model` is a discrete-time system"):
        lq.System.from_statespace(make(*MATRICES, dt=dt))


@pytest.mark.parametrize("make", [control.tf, scipy.signal.TransferFunction])
def test_a_transfer_function_is_refused(make):
    with pytest.raises(TypeError, match="Convert it"):
        lq.System.from_statespace(make([1], [1, 1]))


def pendulum(t, x, u, gravity=9.81):
    return jnp.stack([x[1], -gravity * jnp.sin(x[0]) + jnp.cos(x[0]) * u[0]])


def expansion(angle, u):
    slope = -9.81 * np.cos(angle) - np.sin(angle) * u
    return [[0, 1], [slope, 0]], [[0], [np.cos(angle)]], [0, -9.81 * np.sin(angle) - slope * angle]


def test_linearising_about_a_point_gives_constant_matrices():
    system, drift = lq.linearise(pendulum, [1, 2], 3, R=2.0, input_labels=["torque"])
    for found, exact in zip((system.A, system.B, drift), expansion(1, 3), strict=True):
        np.testing.assert_allclose(found, exact, atol=1e-12)
    assert (system.R, system.input_labels) == (2.0, ("torque",))


@pytest.mark.parametrize("path", [lq.Samples, diffrax.LinearInterpolation])
def test_linearising_about_a_trajectory(path):
    x = path(jnp.array([0.0, 1.0]), jnp.array([[0.0, 1.0], [2.0, 1.0]]))
    system, drift = lq.linearise(pendulum, x, jnp.exp)
    for found, exact in zip((system.A, system.B, drift), expansion(0.6, np.exp(0.3)), strict=True):
        np.testing.assert_allclose(found(0.3), exact, atol=1e-12)


def test_a_plant_that_uses_time_is_not_frozen():
    system, drift = lq.linearise(lambda t, x, u: t * x**2 + u, 3.0, 0.0)
    np.testing.assert_allclose([system.A(2.0)[0, 0], drift(2.0)[0]], [12, -18])


def test_derivatives_reach_the_plant():
    def stiffness(gravity):
        return lq.linearise(lambda *args: pendulum(*args, gravity), [1, 0], 0)[0].A[1, 0]

    np.testing.assert_allclose(jax.jit(jax.grad(stiffness))(9.81), -np.cos(1))


def test_linearise_names_a_wrong_shape():
    with pytest.raises(ValueError, match=r"`f` returns shape \(2,\), but `x` has shape \(3,\)"):
        lq.linearise(pendulum, [0, 0, 0], 0)
    with pytest.raises(ValueError, match="Samples"):
        lq.linearise(pendulum, np.zeros((10, 2)), 0)
