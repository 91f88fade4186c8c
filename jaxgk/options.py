"""The keywords of `jaxgk.optimize`, and what each accepts."""

import dataclasses
import difflib
import functools
import inspect
import math
import operator
import os
from collections.abc import Collection, Iterable
from typing import Any

import humanfriendly
import jax
from jax.extend import core

from jaxgk.ops import registry
from jaxgk.planning.targets import TARGETS

BACKENDS = ("auto", "kernels", "xla")
DETERMINISM_FLAGS = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")
_JIT_KEYWORDS = tuple(name for name in inspect.signature(jax.jit).parameters if name != "fun")
_NAME_LISTS = ("enable_cluster_ops", "disable_cluster_ops", "enable_cluster_ops_only")
_SIZES = ("memory_limit", "recompute_increment_threshold", "recompute_peak_threshold")


@dataclasses.dataclass(frozen=True, repr=False)
class Options:
    """See `docs/api.md`."""

    memory_limit: int | None = None
    backend: str = "auto"
    deterministic: bool = False
    target: str | None = None
    interpret: bool = False
    fusion_ops_level: int = 1
    enable_cluster_ops: frozenset[str] = frozenset()
    disable_cluster_ops: frozenset[str] = frozenset()
    enable_cluster_ops_only: frozenset[str] = frozenset()
    recompute_increment_threshold: int | None = None
    recompute_peak_threshold: int | None = None
    enable_csr_fusion: bool | None = None
    dump_dir: str | None = None

    @property
    def has_thresholds(self) -> bool:
        return self.recompute_increment_threshold is not None or self.recompute_peak_threshold is not None

    @property
    def _changed(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in dataclasses.fields(self) if getattr(self, f.name) != f.default}

    def overridden_by(self, inner: "Options") -> "Options":
        return dataclasses.replace(self, **inner._changed)

    def __repr__(self) -> str:
        return f"Options({', '.join(f'{name}={value!r}' for name, value in self._changed.items())})"


def _suggestion(word: Any, allowed: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(word).lower(), list(allowed), 1)
    return f" Did you mean {close[0]!r}?" if close else ""


def one_of(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(
            f"{name} must be one of {', '.join(map(repr, allowed))}, not {value!r}.{_suggestion(value, allowed)}"
        )
    return value


@functools.cache
def _jax_primitives() -> frozenset[str]:
    values = (*vars(jax.lax).values(), *vars(core.primitives).values())
    return frozenset({value.name for value in values if isinstance(value, core.Primitive)} | {*TARGETS["cpu"].levels})


def _primitive_names(name: str, value: Any) -> frozenset[str]:
    if isinstance(value, str):
        value = value.replace(",", " ").split()
    elif not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list of primitives' names, such as ['exp', 'reduce_sum'], not {value!r}.")
    known = _jax_primitives() | {primitive.name for primitive in registry.EXPANSIONS}
    names = [item.name if isinstance(item, core.Primitive) else item for item in value]
    for item in names:
        if not isinstance(item, str) or item not in known:
            hint = f" Did you mean 'reduce_{item}'?" if f"reduce_{item}" in known else _suggestion(item, known)
            raise ValueError(f"{name}: {item!r} is not a primitive.{hint} Names are those that jax.make_jaxpr prints.")
    return frozenset(names)


def _count(name: str, value: Any, meaning: str, most: float = float("inf")) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be {meaning}, not {value!r}.")
    if not 0 <= value <= most:
        raise ValueError(f"{name} must be {meaning}, not {value!r}.")
    return operator.index(value)


def size_as_text(count: int) -> str:
    return humanfriendly.format_size(count, binary=True)


def size_in_bytes(name: str, value: Any) -> int:
    meaning = 'a number of bytes, or a size such as "2GiB" or "500 MB"' + (
        "" if name == "memory_limit" else ", or 0 for off"
    )
    if isinstance(value, float) and math.isfinite(value):
        value = math.floor(value)
    elif isinstance(value, str):
        try:
            value = humanfriendly.parse_size(value)
        except humanfriendly.InvalidSize:
            raise ValueError(f"{name} must be {meaning}, not {value!r}.") from None
    return _count(name, value, meaning)


def _checked(name: str, value: Any) -> Any:
    if name == "backend":
        return one_of(name, value, BACKENDS)
    if name in _NAME_LISTS:
        return _primitive_names(name, () if value is None else value)
    if name == "fusion_ops_level":
        return _count(name, value, "0 or 1", 1)
    if value is None and name not in ("deterministic", "interpret"):
        return None
    if name == "target":
        return one_of(name, value, TARGETS)
    if name in _SIZES:
        return size_in_bytes(name, value)
    if name == "dump_dir":
        if not isinstance(value, (str, os.PathLike)):
            raise TypeError(f"dump_dir must be the path of a directory, not {value!r}.")
        return os.path.abspath(os.path.expanduser(value))
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value


def parse(keywords: dict[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Separates our options, checked, from the keywords of `jax.jit`."""
    ours = [field.name for field in dataclasses.fields(Options)]
    options, for_jit = {}, {}
    for name, value in keywords.items():
        # jit has a `backend` of its own, which names a platform.
        if name in _JIT_KEYWORDS and (name != "backend" or value in (None, *TARGETS)):
            for_jit[name] = value
        elif name in ours:
            options[name] = _checked(name, value)
        else:
            raise TypeError(
                f"Unknown option {name!r}.{_suggestion(name, [*ours, *_JIT_KEYWORDS])} "
                f"The options are {', '.join(ours)}, and the keywords of jax.jit."
            )
    if options.get("interpret") and options.get("target") not in ("gpu", "tpu"):
        raise ValueError('interpret=True runs the kernels of another device, so it needs target="gpu" or target="tpu".')
    if any((for_jit.get("compiler_options") or {}).get(flag) for flag in DETERMINISM_FLAGS):
        options["deterministic"] = True
    return Options(**options), for_jit
