"""Float64 arithmetic for every caller, whether or not `jax_enable_x64` is set.

A `with jax.enable_x64()` block is not enough: JAX differentiates, batches and lowers a function
after the block has exited. So for float32 callers the work hides in one opaque primitive, whose
every rule re-enters the block. No float64 array may cross its boundary.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import equinox as eqx
import jax
import jax.extend.core as jex
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, PyTree, UInt32

Function = TypeVar("Function", bound=Callable[..., Any])


class Bits(eqx.Module):
    """A float64 array in transit between two `precise` calls of a float32 caller."""

    words: UInt32[Array, "... 2"]


def precise(fn: Function, *, keep_bits: bool = False) -> Function:
    """Compiles `fn` to run in float64, and to return results in the caller's precision.

    Positional arguments are pytrees of arrays, and keyword arguments are static. With `keep_bits`
    the results lose nothing, but only another `precise` function can read them, and they carry
    no derivative.
    """

    def run(static: tuple[tuple[str, Any], ...], *args: PyTree) -> PyTree:
        if jax.enable_x64.value:
            return fn(*_widen(args), **dict(static))
        leaves, structure = jax.tree.flatten(args)

        def body(*leaves: Array) -> PyTree:
            results = fn(*_widen(jax.tree.unflatten(structure, leaves)), **dict(static))
            return jax.tree.map(functools.partial(_narrow, keep_bits=keep_bits), results)

        with jax.enable_x64():
            jaxpr, shapes = jax.make_jaxpr(body, return_shape=True)(*leaves)
        return jax.tree.unflatten(jax.tree.structure(shapes), _wide.bind(*leaves, jaxpr=jaxpr))

    run.__name__ = fn.__name__
    compiled = jax.jit(run, static_argnums=0)

    @functools.wraps(fn)
    def call(*args: PyTree, **static: Any) -> PyTree:
        return compiled(tuple(sorted(static.items())), *args)

    return cast(Function, call)


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))  # pyright: ignore[reportAttributeAccessIssue]


def _widen(tree: PyTree) -> PyTree:
    def widen(leaf: Array | Bits) -> Array:
        if isinstance(leaf, Bits):
            return lax.bitcast_convert_type(leaf.words, jnp.float64)
        is_float = jnp.issubdtype(leaf.dtype, jnp.floating)
        return lax.convert_element_type(leaf, jnp.float64) if is_float else leaf

    return jax.tree.map(widen, tree, is_leaf=lambda node: isinstance(node, Bits))


def _narrow(leaf: Array, keep_bits: bool) -> Array | Bits:
    leaf = jnp.asarray(leaf)
    if leaf.dtype == jnp.float64 and keep_bits:
        return Bits(lax.bitcast_convert_type(lax.stop_gradient(leaf), jnp.uint32))
    narrow = {"float64": jnp.float32, "int64": jnp.int32}.get(leaf.dtype.name, leaf.dtype)
    return lax.convert_element_type(leaf, narrow)


def _bind(fn: Callable[..., Sequence[Array]], *args: Array) -> Sequence[Array]:
    with jax.enable_x64():
        jaxpr = jax.make_jaxpr(fn)(*args)
    return _wide.bind(*args, jaxpr=jaxpr)


def _evaluate(*args: Array, jaxpr: Any) -> Sequence[Array]:
    with jax.enable_x64():
        return jex.jaxpr_as_fun(jaxpr)(*args)


def _restrict(
    jaxpr: Any, args: Sequence[Array], inputs: Sequence[int], outputs: Sequence[int]
) -> Callable[..., list[Array]]:
    """The chosen outputs of `jaxpr` as a function of the chosen inputs."""

    def restricted(*varied: Array) -> list[Array]:
        replaced = dict(zip(inputs, varied, strict=True))
        results = _evaluate(*(replaced.get(i, arg) for i, arg in enumerate(args)), jaxpr=jaxpr)
        return [results[j] for j in outputs]

    return restricted


def _jvp(primals: Sequence[Array], tangents: Sequence[Any], *, jaxpr: Any) -> tuple[Any, Any]:
    count = len(primals)
    inputs = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    outputs = [
        j for j, out in enumerate(jaxpr.out_avals) if jnp.issubdtype(out.dtype, jnp.floating)
    ]

    def push(*args: Array) -> list[Array]:
        fn = _restrict(jaxpr, args[:count], inputs, outputs)
        return jax.jvp(fn, [args[i] for i in inputs], list(args[count:]))[1]

    pushed = dict(zip(outputs, _bind(push, *primals, *(tangents[i] for i in inputs)), strict=True))
    zeros = [ad.Zero(out.to_tangent_aval()) for out in jaxpr.out_avals]
    return _wide.bind(*primals, jaxpr=jaxpr), [pushed.get(j, zero) for j, zero in enumerate(zeros)]


def _transpose(cotangents: Sequence[Any], *args: Any, jaxpr: Any) -> list[Array | None]:
    count = len(args)
    inputs = [i for i, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    outputs = [j for j, cotangent in enumerate(cotangents) if not isinstance(cotangent, ad.Zero)]
    known = [ad.zeros_like_aval(arg.aval) if i in inputs else arg for i, arg in enumerate(args)]

    def pull(*args: Array) -> list[Array]:
        fn = _restrict(jaxpr, args[:count], inputs, outputs)
        return list(jax.vjp(fn, *(args[i] for i in inputs))[1](list(args[count:])))

    pulled = dict(zip(inputs, _bind(pull, *known, *(cotangents[j] for j in outputs)), strict=True))
    return [pulled.get(i) for i in range(count)]


def _batch(args: Sequence[Array], axes: Sequence[int | None], *, jaxpr: Any) -> tuple[Any, Any]:
    results = _bind(jax.vmap(functools.partial(_evaluate, jaxpr=jaxpr), tuple(axes)), *args)
    return results, [0] * len(results)


def _lower(context: Any, *args: Any, jaxpr: Any) -> Any:
    with jax.enable_x64():
        return mlir.lower_fun(_evaluate)(context, *args, jaxpr=jaxpr)


_wide = jex.Primitive("float64_call")
_wide.multiple_results = True
_wide.def_impl(_evaluate)
_wide.def_abstract_eval(lambda *_, jaxpr: jaxpr.out_avals)
mlir.register_lowering(_wide, _lower)
ad.primitive_jvps[_wide] = _jvp
ad.primitive_transposes[_wide] = _transpose
batching.primitive_batchers[_wide] = _batch
