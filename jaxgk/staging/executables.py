"""What a compiled program allocates."""

import math
import re
from typing import Any

_COMPUTATION = re.compile(r"^%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_LIBRARY_CALL = re.compile(r"kind=kCustom, calls=%?([\w.-]+)")
_INSTRUCTION = re.compile(r"^\s+%?[\w.-]+ = [a-z]+(\d*)\w*\[([\d,]*)\]\S* ([\w-]+)\(", re.M)  # but not the root
_NOT_STORED = ("parameter", "constant", "broadcast", "bitcast", "reshape", "iota")


def _inside_libraries(text: str) -> int:
    """XLA's figure leaves out what its CPU libraries allocate: at worst two of a fusion's values at a time."""
    fused, most = set(_LIBRARY_CALL.findall(text)), 0
    for body in (body for name, body in _COMPUTATION.findall(text) if name in fused):
        values = [(bits, dims) for bits, dims, op in _INSTRUCTION.findall(body) if op not in _NOT_STORED]
        sizes = [math.prod(map(int, filter(None, dims.split(",")))) * int(bits or 8) // 8 for bits, dims in values]
        most = max(most, sum(sorted(sizes)[-2:]))
    return most


def is_on_cpu(compiled: Any) -> bool:
    """What is compiled for devices that are not at hand has no client."""
    client = getattr(compiled.runtime_executable(), "client", None)
    return client is not None and "cpu" in client.platform


def working_bytes(compiled: Any) -> int:
    """At most, on one device, apart from arguments and results."""
    hidden = _inside_libraries(compiled.as_text()) if is_on_cpu(compiled) else 0
    return compiled.memory_analysis().temp_size_in_bytes + hidden
