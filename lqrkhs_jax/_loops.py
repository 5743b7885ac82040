"""Loops that are fast on the device at hand.

On a CPU, XLA dispatches each operation of a loop body separately, which costs several times the
arithmetic of a small block. `kernel` has it compile the whole loop as one function instead.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core as jex
import jax.numpy as jnp
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Array, Int, PyTree

from ._linalg import LARGEST_REDUCTION

# XLA hands other operations, and larger reductions, to libraries that one function cannot call.
_INLINE = frozenset(
    "abs add and broadcast_in_dim clamp concatenate cond convert_element_type copy div "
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
    jaxpr = closed.jaxpr

    def plain(*operands: Array) -> list[Array]:
        return jax.core.eval_jaxpr(jaxpr, operands)  # pyright: ignore[reportAttributeAccessIssue]

    @jax.custom_batching.custom_vmap
    def fused(*operands: Array) -> list[Array]:
        # Only what the call itself produces may be marked, not what it passes through.
        made = {var for eqn in jaxpr.eqns for var in eqn.outvars}
        return [
            set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")
            if isinstance(var, jex.Var) and var in made
            else result
            for result, var in zip(jax.jit(plain)(*operands), jaxpr.outvars, strict=True)
        ]

    @fused.def_vmap
    def _(size: int, batched: list[bool], *operands: Array) -> tuple[list[Array], list[bool]]:
        axes = [0 if is_batched else None for is_batched in batched]
        results = kernel(lambda: jax.vmap(plain, axes, axis_size=size)(*operands))
        return results, [True] * len(results)

    differentiable = jax.custom_jvp(fused.__call__)
    differentiable.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    run = differentiable if closed.consts and _is_inline(jaxpr) else plain
    return jax.tree.unflatten(jax.tree.structure(shapes), run(*closed.consts))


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
    """`scan` over the first `live` entries, so that padding costs nothing. Later outputs are zero.

    It has no reverse derivative, unless `live` is None, which stands for every entry.
    """
    if live is None:
        return scan(step, init, xs, reverse=reverse)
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

    def loop() -> PyTree:
        shapes = step.eval_shape(init, take(0))[1]
        blank = jax.tree.map(lambda y: jnp.zeros((length, *y.shape), y.dtype), shapes)
        return lax.fori_loop(0, live, body, (init, blank))

    return kernel(loop)


def map_live(fn: Callable[..., PyTree], live: Int[Array, ""] | None, *xs: PyTree) -> PyTree:
    """`fn` of each of the first `live` entries of `xs`, stacked. Later outputs are zero."""
    if len(jax.tree.leaves(xs)[0]) == 1:
        result = kernel(lambda: fn(*jax.tree.map(lambda x: x[0], xs)))
        return jax.tree.map(lambda y: y[None], result)
    return scan_live(lambda _, x: (None, fn(*x)), None, xs, live)[1]


def chunk_length(stages: int) -> int:
    """How many stages to treat at once: few enough for a CPU's cache, but all of them on a GPU."""
    if not on_cpu():
        return stages
    return 8 if stages % 8 == 0 else stages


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
