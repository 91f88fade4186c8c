"""The processor that kernels are compiled for."""

import functools
import os
import pathlib
import re
import sys
from typing import NamedTuple

import jax
import llvmlite.binding as llvm

FFI_MAJOR = 0  # XLA only adds to its interface within a major version


class Host(NamedTuple):
    triple: str
    cpu: str
    features: str
    cores: int = 8

    def has(self, feature: str) -> bool:
        return f"+{feature}," in f"{self.features},"

    def masks_loads(self, itemsize: int) -> bool:
        return self.has("avx512bw") or (self.is_x86 and itemsize >= 4)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512bw") else 32 if self.has("avx2") else 16

    @property
    def matrix_types(self) -> frozenset[str]:
        """Those that it may multiply with instructions that XLA's library uses, and kernels do not."""
        if re.match(r"apple-m[4-9]", self.cpu):  # which have SME
            return frozenset({"bfloat16", "float16", "float32"})
        return frozenset({"bfloat16"} if not self.is_x86 or self.has("avx512bf16") else ())

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has("avx512bw") else 32


@functools.cache
def current() -> Host:
    triple = llvm.get_process_triple()
    # LLVM cannot list the features of every Arm host, and kernels need none beyond NEON there.
    features = llvm.get_host_cpu_features().flatten() if triple.startswith("x86_64") else ""
    features = features.replace("+sse4a", "-sse4a")  # LLVM takes its `extrq` for a quick shuffle
    return Host(triple, llvm.get_host_cpu_name(), features, os.cpu_count() or 1)


@functools.cache
def _ffi_major() -> int | None:
    header = pathlib.Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    found = re.search(r"#define XLA_FFI_API_MAJOR (\d+)", header.read_text()) if header.exists() else None
    return int(found[1]) if found else None


def refusal() -> str | None:
    """Why this process cannot run generated kernels, or None if it can."""
    host = current()
    if sys.platform not in ("linux", "darwin"):
        return f"kernels are not generated for {sys.platform}"
    if not (host.triple.startswith(("aarch64", "arm64")) or (host.is_x86 and host.has("fma") and host.has("f16c"))):
        return f"kernels are not generated for this processor ({host.cpu})"
    if _ffi_major() != FFI_MAJOR:
        return f"XLA's foreign function interface has the unknown version {_ffi_major()}"
    return None
