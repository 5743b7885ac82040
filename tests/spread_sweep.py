"""One process of a sweep over four CPU devices. Arguments: processes, rank and port."""

import functools
import sys

import jax
import jax.numpy as jnp
import jaxlib._jax
import numpy as np

import lqrkhs_jax as lq

processes, rank, port = map(int, sys.argv[1:])
jax.config.update("jax_num_cpu_devices", 4 // processes)
if processes > 1:
    # JAX has no public way to keep the collectives on the loopback interface.
    collectives = jaxlib._jax.make_gloo_tcp_collectives
    jaxlib._jax.make_gloo_tcp_collectives = functools.partial(collectives, hostname="127.0.0.1")
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        processes,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
assert len(jax.devices()) == 4


def costs(starts):
    problems = lq.Problem(lq.System(0.0, 1.0, Q=1.0), t1=2.0, x0=starts[:, None])
    return lq.solve_batch(problems, in_axes=["x0"]).cost


starts = np.linspace(1, 2, 7)
np.testing.assert_allclose(costs(starts), np.tanh(2) * starts**2, rtol=1e-6)
if processes == 1:
    slopes = jax.jit(jax.grad(lambda starts: costs(starts).sum()))(jnp.asarray(starts))
    np.testing.assert_allclose(slopes, 2 * np.tanh(2) * starts, rtol=1e-6)
