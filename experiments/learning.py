"""Learns through the solver from demonstrations, in JAX's default float32.

An expert drives a mass on a spring to a goal, under a speed limit. Only its noisy states are seen.
First the spring, the damper, the actuator's gain and the limit are recovered. Then a network learns
which limit and goal the expert chooses in each context.

    python experiments/learning.py
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from output import save
from tqdm.auto import trange

import lqrkhs_jax as lq

TIMES = np.linspace(0, 3, 61)
KNOTS = np.linspace(0, 1, 17)
NOISE, BATCH = 0.002, 16
TRUTH = {"spring": 2.0, "damper": 0.8, "gain": 1.5, "limit": 0.6}
GUESS = {"spring": 1.0, "damper": 0.3, "gain": 1.0, "limit": 0.3}


@jax.jit
@jax.vmap
def trajectories(settings):
    spring, damper, gain, limit, start, goal = settings
    problem = lq.Problem(
        lq.System([[0, 1], [-spring, -damper]], [[0], [gain]], Q=np.diag([4.0, 0.0])),
        t1=TIMES[-1],
        x0=[start, 0],
        reference=[goal, 0],
        constraints=[lq.Bound([[0, 1]], lower=-limit, upper=limit)],
    )
    return lq.solve(problem, knots=KNOTS).x(TIMES)


@jax.jit
def stacked(spring, damper, gain, limit, start, goal):
    """One array for a batch, so that both parts share one compiled solver and derivative."""
    return jnp.stack(jnp.broadcast_arrays(spring, damper, gain, limit, start, goal), 1, dtype=float)


def rollout(settings):
    """`trajectories` by way of the derivative's forward pass, which saves compiling it twice."""
    return jax.vjp(trajectories, settings)[0]


def demonstrate(settings, rng):
    return rollout(settings) + NOISE * rng.normal(size=(BATCH, len(TIMES), 2))


def train(title, settings_of, learner, next_batch, steps, rate):
    """Makes `settings_of(learner, given)` reproduce what is shown, for batches (given, shown)."""
    optimiser = optax.adam(optax.cosine_decay_schedule(rate, steps), b2=0.95)

    @eqx.filter_value_and_grad
    def loss(learner, given, shown):
        return jnp.mean((trajectories(settings_of(learner, given)) - shown) ** 2)

    @eqx.filter_jit
    def update(learner, state, grads):
        updates, state = optimiser.update(grads, state)
        return eqx.apply_updates(learner, updates), state

    state, errors = optimiser.init(eqx.filter(learner, eqx.is_array)), []
    for _ in (bar := trange(steps, desc=title)):
        value, grads = loss(learner, *next_batch())
        learner, state = update(learner, state, grads)
        errors.append(float(value) ** 0.5)
        bar.set_postfix(rms=errors[-1], refresh=False)
    return learner, errors


def recover_plant(rng):
    start, goal = rng.uniform(-1.5, 1.5, (2, BATCH))
    shown = demonstrate(stacked(**TRUTH, start=start, goal=goal), rng)

    def settings_of(logs, _=None):
        return stacked(**jax.tree.map(jnp.exp, logs), start=start, goal=goal)

    logs = jax.tree.map(lambda value: jnp.log(jnp.float32(value)), GUESS)
    logs, errors = train("Plant", settings_of, logs, lambda: (None, shown), steps=200, rate=0.08)
    for name, true in TRUTH.items():
        found = np.exp(logs[name])
        print(f"{name:<7} {found:.4f}, true {true}, error {abs(found / true - 1):.2%}")
    return errors, shown, rollout(settings_of(logs))


def expert(context):
    """The limit and the goal, which the network never sees."""
    a, b = context.T
    return 0.45 + 0.15 * np.sin(2 * a), 1.5 + 0.4 * a * b + 0.3 * b


@eqx.filter_jit
def choices(network, context):
    limit, goal = jax.vmap(network)(context).T
    # A limit that starts too loose is never touched, and so has no gradient.
    return 0.3 * jnp.exp(limit), 1 + goal


def train_network(rng):
    def settings(limit, goal):
        return stacked(**TRUTH | {"limit": limit}, start=-0.5, goal=goal)

    def settings_of(network, context):
        return settings(*choices(network, context))

    contexts = rng.uniform(-1, 1, (17, BATCH, 2))
    *seen, (unseen, shown) = [(c, demonstrate(settings(*expert(c)), rng)) for c in contexts]
    network = eqx.nn.MLP(2, 2, 32, 2, jnp.tanh, key=jax.random.key(0))
    network, errors = train(
        "Network", settings_of, network, lambda: seen[rng.integers(len(seen))], steps=400, rate=0.02
    )
    misses = abs(np.divide(choices(network, unseen), expert(unseen)) - 1).mean(1)
    print(f"Mean error in unseen contexts: limit {misses[0]:.2%}, goal {misses[1]:.2%}")
    return errors, shown, rollout(settings_of(network, unseen))


def draw(parts):
    figure, grid = plt.subplots(len(parts), 2, figsize=(10, 7), layout="constrained")
    for (left, right), (title, (errors, shown, learnt)) in zip(grid, parts.items(), strict=True):
        left.semilogy(errors, label="training")
        left.axhline(NOISE, color="0.3", linestyle=":", label="noise")
        left.set(title=title, xlabel="step", ylabel="RMS error of the states")
        left.legend()
        right.plot(TIMES, shown[:6, :, 1].T, ".", color="C1", markersize=3)
        right.plot(TIMES, learnt[:6, :, 1].T, color="C0", linewidth=1)
        right.set(title="Demonstrations (dots) and the learner (lines)", xlabel="t", ylabel="speed")
    return figure


def main():
    rng = np.random.default_rng(0)
    print("Compiling the solver and its derivative...")
    save(draw({"Plant and limit": recover_plant(rng), "Network": train_network(rng)}), "learning")


if __name__ == "__main__":
    main()
