"""Loops that are fast on the device at hand.

On a CPU, XLA dispatches each operation of a loop body separately, which costs several times the
arithmetic of a small block. `kernel` has it compile the whole loop as one function instead.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from equinox.internal import unvmap_any
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters.partial_eval import dce_jaxpr_consts
from jaxtyping import Array, Int, PyTree

from ._linalg import LARGEST_REDUCTION
from ._precision import is_traced

CHUNK = 8

# XLA hands other operations, and larger reductions, to libraries that one function cannot call.
_INLINE = frozenset(
    "abs add add_any and optimization_barrier broadcast_in_dim clamp concatenate cond convert_element_type copy div "
    "dynamic_slice dynamic_update_slice eq exp ge gt integer_pow iota is_finite jit le log lt lt_to "
    "max min mul ne neg not or pad reshape rev rsqrt scan select_n sign slice split sqrt square "
    "squeeze stack stop_gradient sub transpose unstack while".split()
)
_REDUCTIONS = frozenset("reduce_and reduce_max reduce_min reduce_or reduce_sum".split())


def on_cpu() -> bool:
    """Whether code that is traced now will run on a CPU, unless it is moved."""
    device = jax.default_device.value
    return (getattr(device, "platform", device) or jax.default_backend()) == "cpu"


def kernel(fn: Callable[[], PyTree]) -> PyTree:
    """`fn()`, compiled as one CPU function if its operations allow that."""
    if not on_cpu():
        return fn()
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)()
    jaxpr, used, _ = dce_jaxpr_consts(closed.jaxpr, [True] * len(closed.jaxpr.outvars))
    constants = list(itertools.compress(closed.consts, used))
    known = {i: x for i, x in enumerate(constants) if not is_traced(x)}
    known |= {i: np.zeros(x.shape, x.dtype) for i, x in enumerate(constants) if x.size == 0}

    def plain(*operands: Array) -> list[Array]:
        given = iter(operands)
        filled = [known[i] if i in known else next(given) for i in range(len(jaxpr.constvars))]
        return jax.core.eval_jaxpr(jaxpr, filled)  # pyright: ignore[reportAttributeAccessIssue]

    def touching(*operands: Array) -> tuple[list[Array], Array]:
        # XLA aborts if it can optimise away every use of an argument, so each one is also read.
        return plain(*operands), sum(x[(0,) * x.ndim].astype(float) for x in operands)

    @jax.custom_batching.custom_vmap
    def fused(*operands: Array) -> list[Array]:
        results, touched = jax.jit(touching)(*lax.optimization_barrier(operands))
        touched = set_xla_metadata(touched, xla_cpu_small_call="true", inlineable="false")
        return lax.optimization_barrier((results, touched))[0]

    @fused.def_vmap
    def _(size: int, batched: list[bool], *operands: Array) -> tuple[list[Array], list[bool]]:
        axes = [0 if is_batched else None for is_batched in batched]
        results = kernel(lambda: jax.vmap(plain, axes, axis_size=size)(*operands))
        return results, [True] * len(results)

    differentiable = jax.custom_jvp(fused.__call__)
    # Under `vmap`, JAX assumes that a rule puts its batch axes where the function does.
    differentiable.defjvp(lambda xs, dxs: (differentiable(*xs), jax.jvp(plain, xs, dxs)[1]))
    operands = [x for i, x in enumerate(constants) if i not in known]
    run = differentiable if operands and _is_inline(jaxpr) else plain
    return jax.tree.unflatten(jax.tree.structure(shapes), run(*operands))


def _is_inline(jaxpr: Any) -> bool:
    def allowed(eqn: Any) -> bool:
        name = eqn.primitive.name
        if name in _REDUCTIONS:
            return math.prod(eqn.invars[0].aval.shape) <= LARGEST_REDUCTION
        return name in _INLINE and all(map(_is_inline, jex.jaxprs_in_params(eqn.params)))

    return all(map(allowed, jaxpr.eqns))


def scan(step: Callable[..., Any], init: PyTree, xs: PyTree, *, reverse: bool = False) -> PyTree:
    """`lax.scan` as a `kernel`."""
    return kernel(lambda: lax.scan(step, init, xs, reverse=reverse))


def scan_live(
    step: Callable[..., Any],
    init: PyTree,
    xs: PyTree,
    live: Int[Array, ""] | None,
    *,
    reverse: bool = False,
) -> PyTree:
    """`lax.scan` over the first `live` entries, so that padding costs nothing. Later outputs are zero.

    It has no reverse derivative, unless `live` is None, which stands for every entry.
    """
    if live is None:
        return lax.scan(step, init, xs, reverse=reverse)
    length = len(jax.tree.leaves(xs)[0])
    step = jax.jit(step, inline=True)  # so that it is traced once

    def take(index: Any) -> PyTree:
        options = {"keepdims": False, "allow_negative_indices": False}
        return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, **options), xs)

    def body(count: Array, state: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        index = live - 1 - count if reverse else count
        carry, y = step(state[0], take(index))

        def put(ys: Array, y: Array) -> Array:
            return lax.dynamic_update_index_in_dim(ys, y, index, 0, allow_negative_indices=False)

        return carry, jax.tree.map(put, state[1], y)

    shapes = step.eval_shape(init, take(0))[1]
    blank = jax.tree.map(lambda y: jnp.zeros((length, *y.shape), y.dtype), shapes)
    return lax.fori_loop(0, live, body, (init, blank))


def map_live(fn: Callable[..., PyTree], live: Int[Array, ""] | None, *xs: PyTree) -> PyTree:
    """`fn` of each of the first `live` entries of `xs`, stacked. Later outputs are zero."""
    if len(jax.tree.leaves(xs)[0]) == 1:
        result = kernel(lambda: fn(*jax.tree.map(lambda x: x[0], xs)))
        return jax.tree.map(lambda y: y[None], result)
    return kernel(lambda: scan_live(lambda _, x: (None, fn(*x)), None, xs, live)[1])


def padded_length(stages: int) -> int:
    """The least count, from `stages` up, that `chunk_length` cuts evenly."""
    return stages + -stages % CHUNK if stages > CHUNK else stages


def chunk_length(stages: int) -> int:
    """How many stages to treat at once: few enough for a CPU's cache, but all of them on a GPU."""
    return CHUNK if on_cpu() and stages % CHUNK == 0 else stages


def chunked(tree: PyTree, length: int) -> PyTree:
    return jax.tree.map(lambda x: x.reshape(len(x) // length, length, *x.shape[1:]), tree)


def unchunked(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def map_stages(fn: Callable[..., PyTree], live: Int[Array, ""] | None, *xs: PyTree) -> PyTree:
    """`fn(*xs)` for an `fn` that treats entries independently, skipping most of those past `live`."""
    if live is None:
        return fn(*xs)
    length = chunk_length(len(jax.tree.leaves(xs)[0]))
    return unchunked(map_live(fn, -(-live // length), *chunked(xs, length)))


def select(condition: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def either(
    condition: Array, general: Callable[[], PyTree], special: Callable[[], PyTree]
) -> PyTree:
    """`general()` if `condition` holds for any member of a batch, and otherwise `special()`."""
    # Without the checkpoint, a derivative would fill in the general branch's residuals regardless.
    return lax.cond(unvmap_any(condition), jax.checkpoint(general), special)


def sequential_batches(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`fn`, which on a CPU meets `vmap` by treating the members in turn, in one loop for each core.

    A CPU gains little from the batch axis, and this way no member waits for a slower one. It has
    no derivative.
    """
    if not on_cpu():
        return fn
    mapped = jax.custom_batching.custom_vmap(fn)

    @mapped.def_vmap
    def _(size: int, batched: PyTree, *args: PyTree) -> tuple[PyTree, PyTree]:
        varying, shared = eqx.partition(args, tuple(batched))

        def one(member: PyTree) -> PyTree:
            return mapped(*eqx.combine(member, shared))

        results = lax.map(one, varying)
        return results, jax.tree.map(lambda _: True, results)

    return mapped
