"""Reading functions of time, without any solve: enclosures, breaks, and how those move."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import lqrkhs_jax as lq
from lqrkhs_jax._model.enclosures import Range, as_range, enclose
from lqrkhs_jax._model.reading import read
from lqrkhs_jax._model.signals import as_signal
from lqrkhs_jax._solve import prepare

MATRIX = np.array([[1.0, -2.0], [0.5, 3.0]])
ENCLOSED = [
    lambda t: jnp.sin(3 * t) * jnp.cos(t) - t,
    lambda t: jnp.tan(t) + 1 / t + t**-3 + t**-2,
    lambda t: (t - 1) ** 2 * t**3 + jnp.square(t) + t * t,
    lambda t: jnp.sqrt(t) + jnp.log(t) + jnp.log1p(t) + jnp.arcsin(t / 2),
    lambda t: abs(t) ** t + t**2.0 + jnp.cosh(t) - jnp.exp(-t) * jnp.tanh(t),
    lambda t: jnp.where(t < 0.3, -t, t * t) + jnp.clip(t, -1, 0.5) * jnp.sign(t),
    lambda t: t % 0.7 - jnp.floor(2 * t) + lax.rem(t, 0.9),
    lambda t: jnp.stack([t, -t]) @ MATRIX @ jnp.stack([jnp.sin(t), 1 - t]),
    lambda t: jnp.linalg.norm(MATRIX @ jnp.stack([t, 1.0])) - jnp.max(t * MATRIX),
    lambda t: lax.fori_loop(0, 3, lambda _, x: t - 0.5 * x * x, t),
    lambda t: jax.nn.softplus(-t) + jax.nn.gelu(t) + jnp.polyval(MATRIX.ravel(), t),
]


def test_enclosures_hold_every_value_and_shrink_to_it():
    rng = np.random.default_rng(0)
    start, width = rng.uniform(-3, 3, 400), 10 ** np.r_[rng.uniform(-3, 1, 300), [-9] * 100]
    times = start[:, None] + width[:, None] * np.linspace(0, 1, 50)

    @jax.jit
    @jax.vmap
    def evaluate(times):
        span = Range(times[0], times[-1])
        ranges = [as_range(enclose(jax.make_jaxpr(f)(0.0), span)[0]) for f in ENCLOSED]
        return ranges, [jax.vmap(f)(times) for f in ENCLOSED]

    for (low, high), values in zip(*jax.device_get(evaluate(times)), strict=True):
        defined, slack = np.isfinite(values), 1e-12 * (1 + abs(values))
        assert ((low[:, None] - slack <= values) & (values <= high[:, None] + slack))[defined].all()
        short = defined.all(1) & (width < 1e-8)
        assert short.sum() > 20 and np.median(high[short] - low[short]) < 1e-7


def slots(fn, t0=0.0, t1=1.0, declared=0):
    return read([(as_signal("f", fn), t0, t1)], t0, t1, declared)


def breaks(fn, t0=0.0, t1=1.0):
    found = slots(fn, t0, t1)
    assert found is not None and not found.crowded.any()
    return np.asarray(found.times[0])[np.asarray(found.times[0]) > t0]


TABLE = np.array([-1, 0.2, 0.5, 2])
# Each function of (t, a), and its breaks as a function of a.
ROUGH = {
    "where": (lambda t, a: jnp.where(t * t < a, 1.0, t), lambda a: [a**0.5]),
    "notch": (lambda t, a: 1.0 * (abs(t - a) < 1e-9), lambda a: [a - 1e-9, a, a + 1e-9]),
    "square": (lambda t, a: jnp.sign(jnp.sin(np.pi * t / a)), lambda a: [a, 2 * a, 3 * a]),
    "pulses": (lambda t, a: 1.0 * (t % (2 * a) < a / 2), lambda a: [a / 2, 2 * a, 2.5 * a]),
    "lookup": (lambda t, a: jnp.array(TABLE)[(t / a).astype(int)], lambda a: [a, 2 * a, 3 * a]),
    "round": (lambda t, a: jnp.round(t + a) + t // 0.9, lambda a: [0.5 - a, 0.9]),
    "interp": (lambda t, a: jnp.interp(t, a + TABLE, TABLE**2), lambda a: [a + 0.2, a + 0.5]),
    "copysign": (lambda t, a: jnp.copysign(1.0, t - a), lambda a: [a]),
    "echo": (lambda t, a: 1.0 * (jnp.where(t < 0.5, 0, t) > a), lambda a: [0.5]),
    "cond": (lambda t, a: lax.cond(t > a, lambda: abs(t - 2 * a), lambda: t), lambda a: [a, 2 * a]),
    "tent": (lambda t, a: jax.nn.relu(1 - 1e6 * (t - a) ** 2), lambda a: [a - 1e-3, a + 1e-3]),
    "largest": (lambda t, a: jnp.max(jnp.stack([a, t, 3 * t - 1])), lambda a: [a, 0.5]),
    "loop": (
        lambda t, a: lax.scan(lambda x, k: (x + (t > k * a), None), 0.0, np.arange(1.0, 3))[0],
        lambda a: [a, 2 * a],
    ),
}


@pytest.mark.parametrize("name", ROUGH)
def test_breaks_and_their_derivatives(name):
    fn, exact = ROUGH[name]
    times, speeds = jax.jvp(lambda a: slots(lambda t: fn(t, a)).times[0], (0.31,), (1.0,))  # pyright: ignore[reportOptionalMemberAccess]
    used = np.asarray(times) > 0
    wanted = jax.jvp(lambda a: jnp.array(exact(a)), (0.31,), (1.0,))
    assert_allclose(np.asarray(times)[used], wanted[0], atol=1e-15)
    assert_allclose(np.asarray(speeds)[used], wanted[1], atol=1e-9)


@pytest.mark.parametrize("x64", [True, False])
def test_breaks_under_nested_transformations(x64):
    def first(a):
        return slots(lambda t: jnp.where(t * t < a, 1.0, t)).times[0, 0]  # pyright: ignore[reportOptionalMemberAccess]

    with jax.enable_x64(x64):
        a = jnp.array([0.04, 0.25])
        slopes, curvatures = jax.jit(jax.vmap(jax.value_and_grad(jax.grad(first))))(a)
        assert_allclose([slopes, curvatures], [a**-0.5 / 2, -(a**-1.5) / 4], rtol=1e-5)


def test_a_jump_that_rounding_blurs_is_found_and_moves_as_one():
    def motion(fn, levels):
        def times(a):
            return slots(lambda t: 1.0 * (fn(t) > fn(0.0) + a), declared=30).times[0]

        with jax.enable_x64(False):
            return map(np.asarray, jax.vmap(lambda a: jax.jvp(times, (a,), (1.0,)))(levels))

    a = np.linspace(0.01, 0.09, 50, dtype=np.float32)
    for fn, time, speed in (
        (lambda t: 20 + 0.1 * t, 10 * a, 10 + 0 * a),
        (lambda t: 300 + t - t * t / 2, 1 - (1 - 2 * a) ** 0.5, (1 - 2 * a) ** -0.5),
    ):
        times, speeds = motion(fn, a)
        assert (times[:, 0] > 0).all()
        assert abs(times - time[:, None])[times > 0].max() < 1e-4
        assert abs(speeds / speed[:, None] - 1)[times > 0].max() < 1e-3


SMOOTH = {
    "gauss": lambda s: jnp.exp(-s * s),
    "lorentz": lambda s: 1 / (1 + s * s),
    "sigmoids": lambda s: jax.nn.sigmoid(s + 1) - jax.nn.sigmoid(s - 1),
}


@pytest.mark.parametrize("name", SMOOTH)
def test_a_narrow_bump_lies_between_close_breaks_and_a_wide_one_has_none(name):
    rng = np.random.default_rng(1)
    for centre, width in zip(rng.uniform(0.1, 0.9, 20), np.geomspace(1e-6, 3e-5, 20), strict=True):
        s = (breaks(lambda t: SMOOTH[name]((t - centre) / width)) - centre) / width  # noqa: B023
        assert s[s < 0].max() > -40 and s[s > 0].min() < 40
    assert breaks(lambda t: SMOOTH[name]((t - 0.4) / 0.02)).size == 0


def test_overestimation_and_rounding_make_no_breaks_and_hide_none():
    def fn(t):
        idle = jnp.maximum(jnp.sin(t) ** 2 + jnp.cos(t) ** 2, 1) + (t - t > 0)
        return idle + ((t - 0.77) ** 2 < 1e-14)

    assert_allclose(breaks(fn), [0.77 - 1e-7, 0.77 + 1e-7], atol=1e-14)


def test_slots_grow_for_known_numbers_and_overflow_for_traced_ones():
    def wave(rate):
        return lambda t: jnp.floor(rate * t)

    assert_allclose(breaks(wave(200.0)), np.arange(1, 200) / 200, atol=1e-15)
    crowded = jax.jit(lambda rate: slots(wave(rate)).crowded[0])  # pyright: ignore[reportOptionalMemberAccess]
    assert [crowded(rate) for rate in (60.0, 70.0, 1e4)] == [False, True, True]


def test_only_what_can_have_a_break_is_searched():
    path = diffrax.LinearInterpolation(jnp.arange(3.0), jnp.arange(3.0))
    gain = lq.riccati(lq.System(0.0, 1.0, Q=1.0)).gain
    smooth = lambda t: t * jnp.sin(t) + 2, lambda t: jax.scipy.linalg.expm(t * MATRIX)
    assert all(slots(fn) is None for fn in (*smooth, path, gain))
    traced = jax.make_jaxpr(lambda height: slots(lambda t: height * jnp.exp(-t) * (t < 0.5)))(1.0)
    assert not traced.eqns


def on_knots(limit, count):
    """The breaks that take a knot, and how many knots there then are."""
    problem = lq.Problem(lq.System(0.0, 1.0), constraints=[lq.Bound(upper=limit)])
    model, options, _ = prepare(problem, knots=np.linspace(0, 1, count))
    times = np.asarray(model.break_times())
    return times[times > 0], np.size(options.knots)


def test_few_knots_go_to_the_jumps_and_the_narrow_features():
    ts = np.r_[np.linspace(0.01, 0.4, 20), 0.5, 0.5001, 0.5002]

    def limit(t):
        return jnp.interp(t, ts, np.cos(40 * ts)) + (t > 0.7)

    for count, wanted, total in ((65, ts, 65), (9, ts[-3:], 9), (3, ts[-3:], 7)):
        times, knots = on_knots(limit, count)
        assert_allclose(times, [*wanted, 0.7], atol=1e-15)
        assert knots == total
