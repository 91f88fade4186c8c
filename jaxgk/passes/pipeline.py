"""The passes, in order."""

import dataclasses
from collections.abc import Callable
from typing import Any

from jax.extend import core

from jaxgk.ir import compat
from jaxgk.ir.program import Program, carries, map_bodies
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
    in_loop = context.in_loop or holder.primitive.name in ("scan", "while")
    return dataclasses.replace(
        context, carries=carries(holder, body), donated=frozenset(), holder=holder, in_loop=in_loop
    )


def _everywhere(step: Pass, program: Program, context: Context) -> Program:
    def on_body(body: Program, holder: core.JaxprEqn) -> Program:
        if not compat.has_only_arrays(body.inputs, body.eqns):
            return body
        return _everywhere(step, body, _context_of_body(context, body, holder))

    return map_bodies(step(program, context), on_body)


def run(program: Program, context: Context, name: str) -> list[Program]:
    """The program after each pass."""
    count = _count(program, {})
    if count > MAX_EQUATIONS:
        raise ValueError(
            f"The program has {count:,} equations with its calls inlined, and jaxgk accepts {MAX_EQUATIONS:,}. "
            "Roll repeated steps into jax.lax.scan, or optimize parts of it separately."
        )
    folder = dump.new_folder(context.options.dump_dir, name) if context.options.dump_dir else None
    if folder:
        dump.write(folder, 0, "input", program)
    programs = []
    for number, step in enumerate(PASSES, 1):
        programs.append(program := _everywhere(step, program, context))
        if folder:
            dump.write(folder, number, step.__name__, program)
    return programs
