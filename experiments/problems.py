"""Problems that the experiments and the benchmark share."""

import jax.numpy as jnp
import numpy as np

import lqrkhs_jax as lq

GRAVITY = 9.81


def bryson_denham(limit=1 / 9, final_speed=-1.0):
    """A mass that must turn round within `limit` (Bryson and Ho, Applied Optimal Control, 3.11)."""
    return lq.Problem(
        lq.System([[0, 1], [0, 0]], [[0], [1]], R=0.5),
        x0=[0, 1],
        constraints=[lq.Bound([[1, 0]], upper=[limit]), lq.Waypoint(1.0, [0, final_speed])],
    )


def bryson_denham_optimum(limit):
    """The mass rests on limits up to 1/6, and touches those up to 1/4."""
    return 4 / (9 * limit) if limit <= 1 / 6 else 2 + 6 * max(1 - 4 * limit, 0) ** 2


def corridor():
    """A damped mass between two wavy walls. Its least cost is 471.9042."""

    def centre(t):
        return 0.3 * t * jnp.sin(5 * jnp.pi * t) + 0.2 * jnp.sin(jnp.pi * t) ** 2

    walls = lq.Bound(
        [[1, 0]],
        lower=lambda t: centre(t) - 0.04 - 0.015 * jnp.sin(23 * t),
        upper=lambda t: centre(t) + 0.04 + 0.015 * jnp.cos(17 * t),
    )
    system = lq.System([[0, 1], [0, -1]], [[0], [1]], state_labels=["position", "speed"])
    return lq.Problem(system, x0=[0, 0], constraints=[walls])


def cartpole(t, x, u, cart=1.0, bob=0.2, length=0.5):
    """The rates of the position, the angle from upright, and their speeds."""
    sin, cos = jnp.sin(x[1]), jnp.cos(x[1])
    push = (u[0] + bob * sin * (length * x[3] ** 2 - GRAVITY * cos)) / (cart + bob * sin**2)
    return jnp.stack([x[2], x[3], push, (GRAVITY * sin - push * cos) / length])


def cartpole_system(cart=1.0, bob=0.2, length=0.5):
    """Linearised about the upright pole."""
    A = np.eye(4, k=2)
    A[2:, 1] = -bob * GRAVITY / cart, (cart + bob) * GRAVITY / (cart * length)
    return lq.System(
        A,
        [[0], [0], [1 / cart], [-1 / (cart * length)]],
        Q=np.diag([1.0, 10.0, 0.1, 0.1]),
        R=0.1,
        state_labels=["position", "angle", "speed", "angular speed"],
        input_labels=["force"],
    )


def pendulum():
    """From Aubin-Frankowski (arXiv 2011.02196). It swings through zero as fast as it can at t = 1.

    The input is the rate of change of the torque. The best final speed is 2.985.
    """
    system = lq.System(
        [[0, 1, 0], [-10, 0, 1], [0, 0, 0]],
        [[0], [0], [1]],
        R=0.01,
        state_labels=["angle", "speed", "torque"],
    )
    constraints = [
        lq.Bound([0, 1, 0], lower=-3),
        lq.Bound([0, 0, 1], lower=-10, upper=10),
        lq.Waypoint(1 / 3, 0.5, C=[1, 0, 0]),
        lq.Waypoint(1.0, 0.0, C=[1, 0, 0]),
    ]
    costs = [lq.Loss(1.0, lambda x: -1e4 * x[1])]
    return lq.Problem(system, x0=[0.5, 0, 0], constraints=constraints, costs=costs)
