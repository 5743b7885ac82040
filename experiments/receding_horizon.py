"""Receding-horizon control of a nonlinear cart-pole, with the whole loop in one `lax.scan`.

The cart is sent back and forth between two walls while gusts push the pole. The force has a hard
limit. The walls are soft, since a gust can make them impossible to keep. The loop runs once with
warm starts and once without.

    python experiments/receding_horizon.py
"""

import diffrax
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from output import save
from problems import cartpole, cartpole_system
from tqdm.auto import tqdm

import lqrkhs_jax as lq

STEPS, PERIOD, HORIZON = 500, 0.02, 1.5
FORCE, WALL, GOAL = 2.0, 0.5, 0.49
KNOTS = np.linspace(0, 1, 17)


def plan_from(t, x, goal, terminal_weight):
    reference = goal * jnp.eye(4)[0]
    return lq.Problem(
        cartpole_system(),
        t0=t,
        t1=t + HORIZON,
        x0=x,
        reference=reference,
        constraints=[
            lq.Bound(lower=-FORCE, upper=FORCE),
            lq.Bound([[1, 0, 0, 0]], lower=-WALL, upper=WALL, penalty=100.0),
        ],
        costs=[lq.Target(t + HORIZON, reference, terminal_weight)],
    )


def advance(t, x, control, gust):
    """The true plant over one period, under the planned control."""
    term = diffrax.ODETerm(lambda t, x, _: cartpole(t, x, control(t)) + gust * jnp.eye(4)[3])
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), t, t + PERIOD, PERIOD, x, throw=False).ys[0]


def closed_loop(goals, gusts, warm, tick):
    # The cost to go without limits stands for all that lies beyond the horizon.
    terminal_weight = lq.riccati(cartpole_system(), t1=20.0)(0.0)
    cold = lq.initial_state(plan_from(0.0, jnp.zeros(4), 0.0, terminal_weight), KNOTS)

    def step(carry, given):
        (x, state), (t, goal, gust) = carry, given
        problem = plan_from(t, x, goal, terminal_weight)
        plan = lq.solve(problem, knots=KNOTS, warm_start=state, throw=False)
        jax.debug.callback(tick)
        state = jax.tree.map(lambda new, zero: jnp.where(warm, new, zero), plan.state, cold)
        record = x, plan.u(t), plan.stats["steps"], plan.result == lq.RESULTS.successful
        return (advance(t, x, plan.u, gust), state), record

    times = PERIOD * jnp.arange(len(goals))
    return times, *jax.lax.scan(step, (jnp.zeros(4), cold), (times, goals, gusts))[1]


def draw(t, x, u, goals, steps):
    figure, (position, angle, force, work) = plt.subplots(
        4, sharex=True, figsize=(9, 8), layout="constrained"
    )
    position.plot(t, x[:, 0], t, goals, ":")
    position.hlines([-WALL, WALL], t[0], t[-1], "0.3", "--")
    position.set_ylabel("position and goal")
    angle.plot(t, x[:, 1])
    angle.set_ylabel("angle")
    force.plot(t, u)
    force.hlines([-FORCE, FORCE], t[0], t[-1], "0.3")
    force.set_ylabel("force")
    for name, counts in steps.items():
        work.plot(t, counts, label=name)
    work.set(xlabel="t", ylabel="interior-point steps", ylim=0)
    work.legend(ncols=2)
    return figure


def main():
    jax.config.update("jax_enable_x64", True)
    goals = GOAL * (-1.0) ** (np.arange(STEPS) // 125)
    gusts = np.random.default_rng(0).normal(size=STEPS)
    steps = {}
    with tqdm(total=2 * STEPS, desc="Compiling, then solving", unit="solve") as bar:
        loop = jax.jit(lambda warm: closed_loop(goals, gusts, warm, bar.update))
        runs = {name: jax.device_get(loop(name == "warm")) for name in ("cold", "warm")}
    for name, (_, _, _, steps[name], solved) in runs.items():
        failed, mean = np.sum(~solved), steps[name].mean()
        print(f"{name}: {failed} of {STEPS} solves failed, {mean:.1f} steps on average")
    t, x, u, _, _ = runs["warm"]
    print(f"The warm loop takes {steps['warm'].sum() / steps['cold'].sum():.0%} of the steps")
    print(f"Largest force {abs(u).max():.6f} (limit {FORCE})")
    print(f"Largest position {abs(x[:, 0]).max():.4f} (soft limit {WALL})")
    save(draw(t, x, u, goals, steps), "receding_horizon")


if __name__ == "__main__":
    main()
