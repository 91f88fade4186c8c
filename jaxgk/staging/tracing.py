"""The function that jit is given in place of the user's."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import jax

from jaxgk import compat
from jaxgk.options import Options
from jaxgk.staging import primitive

# While it is true, optimized functions are traced as jitted ones are. It is part of JAX's cache keys.
as_plain_jit = jax.make_user_context(False)
# JAX's caches go by the function, so optimizing one twice must give the same. Nothing here keeps the user's alive.
_known: dict[int, dict[Any, Callable[..., Any]]] = {}


def name_of(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__name__", "function")


def _through_a_jit(function: Callable[..., Any], static: dict[str, Any], args: Any, kwargs: Any) -> Any:
    """That gives the function the same arguments, and its errors the same words. Its cache miss is not explained."""
    explains = jax.config.jax_explain_cache_misses

    def explaining(*args: Any, **kwargs: Any) -> Any:
        with jax.explain_cache_misses(explains):
            return function(*args, **kwargs)

    with jax.explain_cache_misses(False):
        return jax.jit(_named_as(function, explaining), **static)(*args, **kwargs)


def _named_as(function: Any, wrapper: Any) -> Any:
    """With the name, the signature and the source line of a function, but no reference to it."""
    functools.update_wrapper(wrapper, function, updated=())
    wrapper.__name__, wrapper.__wrapped__ = name_of(function), weakref.proxy(function)
    with contextlib.suppress(TypeError, ValueError):  # built-in functions have none
        wrapper.__signature__ = inspect.signature(function)
    return wrapper


def staging_function(function: Callable[..., Any], options: Options, static: tuple) -> Callable[..., Any]:
    """It is good for as long as `function` lives. `static` has jit's keywords for static arguments, in pairs."""
    if id(function) not in _known:
        weakref.finalize(function, _known.pop, id(function), None).atexit = False
    reference, name = weakref.ref(function), name_of(function)

    def outer(*args: Any, **kwargs: Any) -> Any:
        original: Any = reference()
        # It is not being traced when debug_nans runs it again.
        if jax.config.jax_disable_jit or as_plain_jit.value or not compat.is_tracing():
            return original(*args, **kwargs)
        return primitive.staged(lambda: _through_a_jit(original, dict(static), args, kwargs), options, name)

    return _known.setdefault(id(function), {}).setdefault((options, static), _named_as(function, outer))
