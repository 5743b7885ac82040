"""Fits A, B and the noise levels to noisy, irregular measurements, by maximum likelihood.

The model is dx = (A x + B u) dt + noise, and the outputs are their values at rest plus the first
states. Each run must start at rest, that is, settled with no input. The fitted model then predicts
a second run from its inputs alone.

A and B are fitted first, to the open-loop response, and the noise levels afterwards. In a joint
fit, A and B would bend to make up for whatever the model of the noise misses.

    python experiments/identification.py
    python experiments/identification.py --table fit.csv --test other.csv \\
        --time Time --inputs Q1 --outputs T1
"""

import argparse
from typing import NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from measurements import Run, read_run
from output import save
from scipy.linalg import expm
from tqdm.auto import trange

import lqrkhs_jax as lq


class Model(NamedTuple):
    A: np.ndarray
    B: np.ndarray
    process_noise: np.ndarray  # standard deviations, per root of time
    sensor_noise: np.ndarray


TRUTH = Model(
    A=np.array([[-0.2, 1.0], [-2.0, -0.5]]),
    B=np.array([[0.3], [1.5]]),
    process_noise=np.array([0.03, 0.06]),
    sensor_noise=np.array([0.05, 0.1]),
)


def response(model, t, inputs, rng=None):
    """The states from rest, by SciPy's exponential. With `rng`, the process noise acts too."""
    n, m = model.B.shape
    held = np.block([[model.A, model.B], [np.zeros((m, n + m))]])
    van_loan = np.block([[model.A, np.diag(model.process_noise**2)], [0 * model.A, -model.A.T]])
    states = [np.zeros(n)]
    for step, u in zip(np.diff(t), inputs, strict=False):
        x = expm(held * step)[:n] @ np.r_[states[-1], u]
        if rng is not None:
            F, G = np.hsplit(expm(van_loan * step)[:n], 2)
            x = rng.multivariate_normal(x, G @ F.T)
        states.append(x)
    return np.array(states)


def simulate(seed, samples=1500):
    """Random times, an input that steps at random, and a tenth of the readings lost."""
    rng = np.random.default_rng(seed)
    t = np.r_[0, rng.exponential(0.08, samples - 1).cumsum()]
    inputs = rng.uniform(-1, 1, (samples, 1))[np.cumsum(rng.random(samples) < 0.03)]
    outputs = response(TRUTH, t, inputs, rng) + TRUTH.sensor_noise * rng.normal(size=(samples, 2))
    outputs[rng.random(outputs.shape) < 0.1] = np.nan
    outputs[0] = 0  # the values at rest are known
    return Run(t, inputs, outputs)


def at_rest(run):
    """The first reading of each output."""
    return np.array([column[~np.isnan(column)][0] for column in run.outputs.T])


def fit(run, states, method="staged"):
    """The model, and the misfit of each step. `method` is "staged", "joint" or "noiseless"."""
    changes, p = run.outputs - at_rest(run), run.outputs.shape[1]
    # The optimiser works in units in which the data are of order one.
    period = run.t[-1] / np.sqrt(len(run.t))
    input_size = np.sqrt(np.mean(run.inputs**2, axis=0))
    size = np.r_[np.nanstd(changes, axis=0), np.ones(states - p)]
    if not (input_size.all() and size.all()):
        raise ValueError("An input is always zero, or an output never changes. Leave it out.")

    def model_of(free):
        return Model(
            size[:, None] * free.A / size / period,
            size[:, None] * free.B / input_size / period,
            size * abs(free.process_noise) / np.sqrt(period),
            size[:p] * jnp.exp(free.sensor_noise),
        )

    def misfit(free):
        A, B, disturbance, sensor_noise = model_of(free)
        problem = lq.Problem(
            lq.System(A, jnp.diag(disturbance)),
            t1=run.t[-1],
            x0=np.zeros(states),
            drift=lq.Samples(run.t, run.inputs @ B.T, kind="hold"),
            costs=[lq.Target(run.t, changes, jnp.diag(sensor_noise**-2), np.eye(p, states))],
        )
        return -lq.log_likelihood(problem) / len(run.t)

    descend = minimiser(misfit)
    # A chain of lags, so that the outputs feel every hidden state from the start.
    guess = Model(
        np.eye(states, k=1) / 2 - np.eye(states),
        np.full((states, len(input_size)), 0.1),
        np.full(states, 0.3),
        np.full(p, -1.0),
    )
    if method == "joint":
        free, history = descend(guess)
    else:
        free, history = descend(guess._replace(process_noise=np.zeros(states)), "process_noise")
    if method == "staged":
        free, more = descend(free._replace(process_noise=guess.process_noise), "A", "B")
        history += more
    return Model(*map(np.asarray, model_of(free))), history


def minimiser(misfit, most_steps=300):
    """L-BFGS over a `Model`, which compiles once whichever of its fields are held."""
    optimiser = optax.lbfgs(memory_size=30)

    @jax.jit
    def step(free, state, is_held):
        def value_fn(trial):
            return misfit(jax.tree.map(jnp.where, is_held, free, trial))

        value, grad = optax.value_and_grad_from_state(value_fn)(free, state=state)
        updates, state = optimiser.update(
            grad, state, free, value=value, grad=grad, value_fn=value_fn
        )
        return optax.apply_updates(free, updates), state, value

    def descend(free, *held):
        is_held = Model(*(name in held for name in Model._fields))
        # NumPy arrays have no weak types, whose change would compile the step a second time.
        state, history = jax.device_get(optimiser.init(free)), []
        for _ in (bar := trange(most_steps, desc="Fitting")):
            free, state, value = jax.device_get(step(free, state, is_held))
            history.append(float(value))
            bar.set_postfix(misfit=history[-1], refresh=False)
            if len(history) > 3 and history[-4] - history[-1] < 1e-7:
                break
        else:
            print(f"The fit had not settled after {most_steps} steps. Try fewer --states.")
        return free, history

    return descend


def predict(model, run):
    return at_rest(run) + response(model, run.t, run.inputs)[:, : run.outputs.shape[1]]


def draw(model, runs, names, history):
    figure, grid = plt.subplot_mosaic(
        [[title + name for title in runs] + ["misfit"] for name in names],
        figsize=(13, 1 + 2.5 * len(names)),
        width_ratios=[2] * len(runs) + [1],
        layout="constrained",
    )
    for title, run in runs.items():
        for name, seen, predicted in zip(names, run.outputs.T, predict(model, run).T, strict=True):
            axes = grid[title + name]
            axes.plot(run.t, seen, ".", color="C1", markersize=2, label="measured")
            axes.plot(run.t, predicted, linewidth=1, label="open-loop prediction")
            axes.set(xlabel="t", ylabel=name)
        grid[title + names[0]].set_title(title)
    figure.legend(handles=axes.lines, loc="outside upper center", ncols=2, frameon=False)
    grid["misfit"].plot(history)
    grid["misfit"].set(xlabel="step", ylabel="−log likelihood per sample")
    return figure


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--table", help="a CSV file to fit, instead of simulated data")
    parser.add_argument("--test", help="a CSV file with the same columns, to predict")
    parser.add_argument("--time", help="the column of times, as numbers")
    parser.add_argument("--inputs", nargs="+", help="the columns of known inputs")
    parser.add_argument("--outputs", nargs="+", help="the columns of measurements")
    parser.add_argument("--states", type=int, default=2, help="at least one for each output")
    methods = parser.add_mutually_exclusive_group()
    for flag, method, purpose in [
        ("--joint", "joint", "fit everything at once, which suits predicting the next reading"),
        ("--no-process-noise", "noiseless", "blame the sensors for all error"),
    ]:
        methods.add_argument(flag, action="store_const", dest="method", const=method, help=purpose)
    parser.set_defaults(method="staged")
    parser.add_argument("--separator", default=",", help=r"between columns; '\t' for tabs")
    parser.add_argument("--decimal", default=".", choices=[".", ","], metavar="MARK", help=". or ,")
    parser.add_argument("--encoding", default="utf-8", help="such as cp1252 or utf-16")
    parser.add_argument("--skip-rows", type=int, default=0, help="lines above the header")
    options = parser.parse_args()
    needed = [options.table, options.time, options.inputs, options.outputs]
    if any([*needed, options.test]) and not all(needed):
        parser.error("--table, --time, --inputs and --outputs go together")
    names = [options.time, *options.inputs, *options.outputs] if options.table else []
    if len(set(names)) < len(names):
        parser.error("--time, --inputs and --outputs must each name different columns")
    options.outputs = options.outputs or ["x[0]", "x[1]"]
    if options.states < len(options.outputs):
        parser.error("--states must be at least the number of outputs")
    return options


def load(options):
    if options.table is None:
        return {"fitted run": simulate(seed=0), "unseen run": simulate(seed=1)}
    columns = options.time, options.inputs, options.outputs
    layout = {"sep": options.separator.replace(r"\t", "\t"), "skiprows": options.skip_rows}
    layout |= {"decimal": options.decimal, "encoding": options.encoding}
    paths = {"fitted run": options.table, "unseen run": options.test}
    return {title: read_run(path, *columns, **layout) for title, path in paths.items() if path}


def main():
    jax.config.update("jax_enable_x64", True)
    options = arguments()
    try:
        runs = load(options)
        model, history = fit(runs["fitted run"], options.states, options.method)
    except ValueError as error:
        raise SystemExit(str(error)) from None

    np.set_printoptions(precision=4, suppress=True)
    for name, found, true in zip(Model._fields, model, TRUTH, strict=True):
        comparison = "" if options.table else f"  (true: {true.tolist()})"
        print(f"{name:<14}{np.array2string(found)}".replace("\n", "") + comparison)
    for title, run in runs.items():
        errors = np.sqrt(np.nanmean((predict(model, run) - run.outputs) ** 2, axis=0))
        listed = ", ".join(f"{n} {e:.3g}" for n, e in zip(options.outputs, errors, strict=True))
        print(f"Open-loop RMS error on the {title}: {listed}")
    save(draw(model, runs, options.outputs, history), "identification")


if __name__ == "__main__":
    main()
