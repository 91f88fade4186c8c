"""The passes, in order."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend import core

from jaxgk.ir import compat
from jaxgk.ir.program import Program, map_bodies
from jaxgk.passes import dump
from jaxgk.passes.atomics import atomics
from jaxgk.passes.clears import clears
from jaxgk.passes.cluster import cluster
from jaxgk.passes.context import Context
from jaxgk.passes.recompute import recompute
from jaxgk.passes.simplify import simplify
from jaxgk.passes.sink import sink
from jaxgk.passes.split import split

Pass = Callable[[Program, Context], Program]
PASSES: tuple[Pass, ...] = (simplify, sink, cluster, split, recompute, atomics, clears)
MAX_EQUATIONS = 250_000


def _count(jaxpr: Any, known: dict[int, int]) -> int:
    """Equations once every call is inlined. Shared callees are visited once, so this is quick for any program."""
    if id(jaxpr) not in known:
        inner = (body for eqn in jaxpr.eqns for body in core.jaxprs_in_params(eqn.params))
        known[id(jaxpr)] = len(jaxpr.eqns) + sum(_count(body, known) for body in inner)
    return known[id(jaxpr)]


def _context_of_body(context: Context, body: Program, holder: core.JaxprEqn) -> Context:
    name, carries = holder.primitive.name, body.inputs[:0]
    if name == "scan":
        constants, count = compat.scan_counts(holder)
        carries = body.inputs[constants : constants + count]
    elif name == "while":
        carries = body.inputs[len(body.inputs) - len(holder.outvars) :]
    return dataclasses.replace(
        context, writable=frozenset(carries), in_loop=context.in_loop or name in ("scan", "while")
    )


def _everywhere(step: Pass, program: Program, context: Context) -> Program:
    def on_body(body: Program, holder: core.JaxprEqn) -> Program:
        if not compat.has_only_arrays(body.inputs, body.eqns):
            return body
        return _everywhere(step, body, _context_of_body(context, body, holder))

    return map_bodies(step(program, context), on_body)


def steps(program: Program, context: Context) -> Iterator[tuple[str, Program]]:
    """The program after each pass."""
    count = _count(program, {})
    if count > MAX_EQUATIONS:
        raise ValueError(
            f"The program has {count:,} equations with its calls inlined, and jaxgk accepts {MAX_EQUATIONS:,}. "
            "Roll repeated steps into jax.lax.scan, or optimize parts of it separately."
        )
    for step in PASSES:
        program = _everywhere(step, program, context)
        yield step.__name__, program


def rewrite(program: Program, context: Context, name: str) -> Program:
    folder = dump.new_folder(context.options.dump_dir, name) if context.options.dump_dir else None
    if folder:
        dump.write(folder, 0, "input", program)
    for number, (step, program) in enumerate(steps(program, context), 1):  # noqa: B020, PLR1704
        if folder:
            dump.write(folder, number, step, program)
    return program
