"""Pickles what `pickle` alone cannot: jaxprs, and Equinox modules without leaking them.

A pickled jaxpr can be read by the same version of JAX only.
"""

import functools
import importlib
import io
import pickle
import sys
from typing import Any, NoReturn

import equinox as eqx
import jax.extend.core as jex
import numpy as np
from jax.extend import linear_util, source_info_util


def reduced(item: Any) -> tuple[Any, ...]:
    """What `__reduce__` returns to have `item` restored."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer).dump(item)
    except (AttributeError, TypeError) as error:
        raise pickle.PicklingError(
            f"A function of the problem holds Python code that cannot be pickled ({error}). "
            "Give it as `Samples`, or save arrays such as `sol.x(ts)`."
        ) from error
    return pickle.loads, (buffer.getvalue(),)


def _lost_rule(*args: Any) -> NoReturn:
    """Stands for a custom derivative, which is Python code. Values do not need it."""
    raise TypeError(
        "A function's custom derivative is lost in pickling. Solve the problem again to "
        "differentiate through it."
    )


def _wrapped_lost_rule(debug_info: Any) -> Any:
    return linear_util.wrap_init(_lost_rule, debug_info=debug_info)


class _Pickler(pickle.Pickler):
    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, eqx.Module):
            # Equinox holds on for ever to a module that its `__new__` makes without `__init__`.
            return object.__new__, (type(item),), vars(item)
        if isinstance(item, jex.Primitive) and item in self.homes:
            return _imported, self.homes[item]
        if isinstance(item, np.ndarray) and hasattr(item, "aval"):
            return np.asarray, (np.array(item),)  # JAX restores its own subclass wrongly
        if isinstance(item, source_info_util.SourceInfo):
            return source_info_util.new_source_info, ()
        if isinstance(item, linear_util.WrappedFun):
            return _wrapped_lost_rule, (item.debug_info,)
        if isinstance(item, jex.JaxprEqn) and "out_trees" in item.params:
            return item.replace(params=item.params | {"out_trees": _lost_rule}).__reduce_ex__(2)
        return NotImplemented

    @functools.cached_property
    def homes(self) -> dict[jex.Primitive, tuple[str, str]]:
        """A module that holds each primitive, and its name there. They compare by identity."""
        return {
            value: (home, name)
            for home, module in sorted(sys.modules.items(), key=lambda x: x[0].startswith("jax."))
            for name, value in list(getattr(module, "__dict__", {}).items())
            if issubclass(type(value), jex.Primitive)
        }


def _imported(home: str, name: str) -> Any:
    return getattr(importlib.import_module(home), name)
