"""Nestings of JAX's transformations, for callers in both precisions, and sweeps."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from descent import descent, least_cost, near, state

import lqrkhs_jax as lq
from lqrkhs_jax._results import names_of


@pytest.mark.parametrize("x64", [False, True])
def test_gradient_of_a_scan_of_a_batch_with_failed_members(x64):
    def loss(x0):
        def step(total, floor):
            floors = jnp.stack([floor, 1.5, jnp.nan])
            sols = jax.vmap(lambda d: lq.solve(descent(d, x0), throw=False))(floors)
            terms = sols.cost + jax.vmap(lambda sol: sol.x(0.6)[0])(sols)
            return total + jnp.where(
                sols.result == lq.RESULTS.successful, terms, 0
            ).sum(), sols.result

        return jax.lax.scan(step, 0.0, jnp.array([0.4, 0.5]))

    def exact(x0):
        return sum(least_cost(d, x0) + state(0.6, d, x0) for d in (0.4, 0.5))

    with jax.enable_x64(x64):
        (value, results), slope = jax.jit(jax.value_and_grad(loss, has_aux=True))(1.0)
        assert value.dtype == slope.dtype == (np.float64 if x64 else np.float32)
    assert (names_of(results) == ["successful", "infeasible", "invalid_input"]).all()
    np.testing.assert_allclose([value, slope], jax.value_and_grad(exact)(1.0), rtol=1e-3)


def test_sweep_in_uneven_chunks():
    floors = np.r_[0.3, 0.45, 1.2, np.linspace(0.5, 0.9, 14)]
    options = {"in_axes": ["constraints[0].lower"], "chunk_size": 6}
    sols, fine = lq.solve_batch(descent(floors), throw=False, **options), floors < 1
    assert (np.asarray(sols.result == lq.RESULTS.successful) == fine).all()
    np.testing.assert_allclose(sols.cost[fine], least_cost(floors[fine]), rtol=1e-4)
    np.testing.assert_allclose(sols.x(0.2)[fine, 0], state(0.2, floors[fine]), rtol=1e-3)
    with pytest.raises(lq.SolveError, match="1 of 17 problems failed, first number 2"):
        lq.solve_batch(descent(floors), **options)
    with pytest.raises(ValueError, match="`in_axes` names 'x1'"):
        lq.solve_batch(descent(floors), in_axes=["x1"])


def sweep_in_processes(count):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    script = Path(__file__).with_name("spread_sweep.py")
    commands = [[sys.executable, script, str(count), str(rank), str(port)] for rank in range(count)]
    runs = [subprocess.Popen(c, env=os.environ | {"JAX_PLATFORMS": "cpu"}) for c in commands]
    try:
        return [run.wait(timeout=400) for run in runs]
    finally:
        for run in runs:
            run.kill()


@pytest.mark.parametrize("processes", [1, 2])
def test_sweep_over_four_devices(processes):
    assert sweep_in_processes(processes) == [0] * processes


def test_gpu_program_has_no_host_callback(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")

    def loss(d):
        return lq.solve(descent(d), knots=np.linspace(0, 1, 41), throw=False).x(0.5).sum()

    module = jax.export.export(jax.jit(jax.value_and_grad(loss)), platforms=["cuda"])(
        0.5
    ).mlir_module()
    assert not re.search(r"custom_call @\w*callback", module) and "xla_cpu_small_call" not in module


@pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")
def test_long_horizon_on_a_gpu():
    sol = lq.solve(descent(), knots=np.linspace(0, 1, 1001))
    assert {device.platform for device in sol.cost.devices()} == {"gpu"}
    assert sol.cost == near(least_cost(), rel=1e-6)
