"""A plan as JSON, and back. Each entry of the list is a kind and its parts, and a part is an earlier entry's number."""

import dataclasses
import enum
import json
from typing import Any

import numpy as np

from jaxgk.loops import expr, index, plan, statement, tree
from jaxgk.loops.expr import Expr

# Reading makes objects of these kinds alone, so a file cannot run code.
_KINDS: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(kind for module in (expr, index, statement, plan, tree) for kind in vars(module).values()),
        *(tuple, list, frozenset, dict, bytes),
    )
    if isinstance(kind, type) and kind.__module__.startswith(("jaxgk.loops", "builtins"))
}


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Expr):
        return [value.op, value.dtype, value.args, value.attr]
    if isinstance(value, enum.Enum):
        return [value.value]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return list(value.items() if isinstance(value, dict) else value)


def _made(kind: Any, parts: list[Any]) -> Any:
    if issubclass(kind, Expr):
        return kind.make(*parts)
    has_fields = issubclass(kind, enum.Enum) or dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    return kind(*parts) if has_fields else kind(parts)


def dumps(root: plan.Plan) -> str:
    entries: list[list[Any]] = []
    numbers: dict[int, tuple[int, Any]] = {}  # by identity, with the value so that it stays alive
    stack: list[tuple[Any, list[Any] | None]] = [(root, None)]  # expressions are too deep for recursion
    while stack:
        value, parts = stack.pop()
        if id(value) in numbers:
            continue
        if isinstance(value, np.dtype):
            entry: list[Any] = ["dtype", value.name]
        elif type(value).__name__ not in _KINDS:
            entry = ["value", value.item() if isinstance(value, np.generic) else value]
        elif parts is None:
            parts = _parts(value)
            stack += [(value, parts), *((part, None) for part in parts)]
            continue
        else:
            entry = [type(value).__name__, *(numbers[id(part)][0] for part in parts)]
        numbers[id(value)] = len(entries), value
        entries.append(entry)
    return json.dumps(entries, separators=(",", ":"))


def loads(text: str) -> plan.Plan:
    values: list[Any] = []
    for kind, *parts in json.loads(text):
        if kind in ("dtype", "value"):
            values.append(np.dtype(parts[0]) if kind == "dtype" else parts[0])
        else:
            values.append(_made(_KINDS[kind], [values[part] for part in parts]))
    return values[-1]
