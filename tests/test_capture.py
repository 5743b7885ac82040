"""Users' functions as pytrees: what shares compiled code, what is refused, and what is copied."""

import copy
import gc
import pickle
import subprocess
import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import lqrkhs_jax as lq
from lqrkhs_jax._model.capture import capture
from lqrkhs_jax._model.faults import checks, first_fault
from lqrkhs_jax._model.standard import standardise

INTEGRATOR = lq.System(0.0, 1.0)


def with_forward_rule(k):
    f = jax.custom_jvp(lambda a: a)
    f.defjvp(lambda a, da: (f(a[0]), k * da[0]))
    return f


def with_reverse_rule(k):
    f = jax.custom_vjp(lambda a: a)
    f.defvjp(lambda a: (a, None), lambda _, g: (k * g,))
    return f


def with_second_rule(k):
    f = jax.custom_jvp(lambda a: a)
    f.defjvp(lambda a, da: (a[0], with_forward_rule(k)(a[0]) * da[0]))
    return f


def with_rule_under_jit(k):
    return jax.jit(with_forward_rule(np.array(k)))


@pytest.mark.parametrize(
    ("make", "order"),
    [
        (with_forward_rule, 1),
        (with_reverse_rule, 1),
        (with_second_rule, 2),
        (with_rule_under_jit, 1),
    ],
)
def test_rules_share_compiled_code_only_if_they_are_equal(make, order):
    traces = []

    @jax.jit
    def derivative(fn):
        traces.append(None)
        return (jax.grad(fn) if order == 1 else jax.grad(jax.grad(fn)))(0.3)

    assert [derivative(capture("f", make(k), 0.0)) for k in (1.0, 5.0, 1.0)] == [1, 5, 1]
    assert len(traces) == 2


def test_a_reverse_rule_serves_forward_mode_too():
    def value(a):
        return capture("f", lambda t: with_reverse_rule(5.0)(a * t) * jnp.ones(2), 0.0)(3.0)

    assert jax.jacfwd(value)(1.0).tolist() == [15, 15]


def test_a_rule_that_raises_does_so_only_when_used():
    f = jax.custom_jvp(lambda a: 2 * a)
    f.defjvp(lambda a, da: (a, 1 / 0))
    assert capture("f", f, 0.0)(2.0) == 4


def test_products_are_taken_in_full_precision():
    fn = capture("f", lambda t: jnp.eye(2) @ jax.jit(jnp.dot)(jnp.eye(2), t * jnp.ones(2)), 0.0)
    assert (
        jax.jit(lambda t: fn(t)).lower(0.0).as_text().count("precision = [HIGHEST, HIGHEST]") == 2
    )


def line(*ts):
    return diffrax.LinearInterpolation(jnp.array(ts), jnp.arange(len(ts), dtype=float))


def complaint(problem):
    faults = first_fault(checks(jax.tree.map(jnp.asarray, standardise(problem))))
    return faults.message if faults.found else None


@pytest.mark.parametrize(
    ("ts", "words"),
    [
        ((0.0, 0.8, 0.3, 1.0), "must increase"),
        ((0.0, np.nan, 0.6, 1.0), "NaN"),
        ((0.0, 0.3, 0.6, np.inf), "infinite"),
        ((0.0, 0.1, 0.2, 0.3), "does not cover"),
        ((0.1, 0.2, 0.3, 1.0), "does not cover"),
    ],
)
def test_bad_paths_are_named(ts, words):
    for drift in (line(*ts), line(*ts).evaluate):
        message = complaint(lq.Problem(INTEGRATOR, drift=drift))
        assert message and "`drift`" in message and words in message


def test_a_path_must_cover_only_the_times_at_which_it_applies():
    def within(*during):
        bound = lq.Bound(upper=line(0.2, 0.3, 0.4, 1.0), during=during)
        return complaint(lq.Problem(INTEGRATOR, constraints=[bound]))

    assert within(0.2, 7.0) is None
    assert "`constraints[0].upper`" in (within(0.1, 0.5) or "")
    system, _ = lq.linearise(lambda t, x, u: x * u, line(0.0, 0.1, 0.2, 0.3), 0.0)
    assert "does not cover" in (complaint(lq.Problem(system)) or "")


def test_a_short_path_raises_or_is_invalid_input():
    def result(end):
        drift = diffrax.LinearInterpolation(jnp.linspace(0, end, 4), jnp.ones(4))
        return lq.solve(lq.Problem(INTEGRATOR, x0=0.0, drift=drift), throw=False).result

    with pytest.raises(ValueError, match="`drift`"):
        result(0.5)
    invalid = jax.lax.map(lambda end: result(end) == lq.RESULTS.invalid_input, jnp.array([0.5, 1]))
    assert invalid.tolist() == [True, False]


def drifting():
    """Left alone, so that x(1) is the integral of the drift, 1 / 2 + log 2."""
    return lq.Problem(
        INTEGRATOR, x0=0.0, drift=lambda t: jax.nn.relu(t) + jnp.where(t < 2, 1 / (1 + t), 0)
    )


def test_solves_and_copies_leak_no_arrays():
    def count():
        sol = lq.solve(drifting())
        copies = copy.copy(sol), copy.deepcopy(sol), pickle.loads(pickle.dumps(sol))
        del sol, copies
        gc.collect()
        return len(jax.live_arrays())

    assert count() >= count() >= count()


def test_a_solution_is_copied_and_read_by_a_fresh_process(tmp_path):
    sol = lq.solve(drifting())
    assert_allclose(copy.deepcopy(sol).x(1.0), 0.5 + np.log(2), rtol=1e-9)
    (tmp_path / "sol").write_bytes(pickle.dumps(sol))
    script = (
        "import jax, pickle, sys; jax.config.update('jax_enable_x64', True);"
        "sol = pickle.load(open(sys.argv[1], 'rb')); print(sol.result, sol.x(1.0)[0])"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "sol"], text=True)
    assert output.split()[0] == "RESULTS.successful"
    assert_allclose(float(output.split()[1]), 0.5 + np.log(2), rtol=1e-9)


def test_functions_keep_their_values_in_a_pickle_unless_they_call_python():
    def table(t):
        return jnp.interp(t, jnp.arange(3.0), jnp.arange(3.0) ** 2) + with_reverse_rule(2.0)(t)

    def on_host(t):
        return jax.pure_callback(lambda t: np.sin(t), t, t)

    for fn, value in ((table, 4), (line(0.0, 1.0, 2.0).evaluate, 1.5)):
        assert pickle.loads(pickle.dumps(capture("f", fn, 0.0)))(1.5) == value
    with pytest.raises(pickle.PicklingError, match="`Samples`"):
        pickle.dumps(capture("f", on_host, 0.0))
