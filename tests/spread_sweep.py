"""One process of a sweep over four CPU devices. Arguments: processes, rank and port."""

import functools
import sys

import jax
import jax.numpy as jnp
import jaxlib._jax
import numpy as np

import lqrkhs_jax as lq
from lqrkhs_jax._precision import precise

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
if processes > 1:
    sys.exit()

starts, split = np.linspace(1, 2, 8), jax.P("batch")
explicit = jax.make_mesh((2, 2), ("batch", "other"))
automatic = jax.make_mesh((4,), ("batch",), (jax.sharding.AxisType.Auto,))
places = jax.devices()[1], jax.NamedSharding(explicit, split), jax.NamedSharding(automatic, split)
placed, sharded, _ = inputs = [jax.device_put(starts, place) for place in places]


def slopes(fn):
    return jax.jit(jax.grad(lambda x: fn(x).sum()))


def by_hand(fn):
    return jax.shard_map(fn, mesh=explicit, in_specs=split, out_specs=split)


sine = jax.vmap(precise(lambda x: jnp.sin(x + jnp.zeros(3)).mean(), fuse=True))
for fn, x in [(sine, x) for x in inputs] + [(by_hand(sine), sharded)]:
    np.testing.assert_allclose([fn(x), slopes(fn)(x)], [np.sin(starts), np.cos(starts)], atol=1e-6)

for fn, x in [(jax.jit(costs), placed), (jax.jit(by_hand(costs)), sharded)]:
    found = fn(x)
    assert found.devices() == x.devices()
    np.testing.assert_allclose(found, np.tanh(2) * starts**2, rtol=1e-6)
with jax.set_mesh(explicit):
    np.testing.assert_allclose(slopes(costs)(sharded), 2 * np.tanh(2) * starts, rtol=1e-6)
