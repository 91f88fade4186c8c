"""The primitives that users have given a meaning with `jaxgk.register`."""

from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive

EXPANSIONS: dict[Primitive, Callable[..., Any]] = {}
