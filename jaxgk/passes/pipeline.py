"""The passes, in order."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jax.extend import core

from jaxgk.graph import compat
from jaxgk.graph.program import Program, carries, map_bodies
from jaxgk.passes import dump
from jaxgk.passes.canonical.complex import split_complex
from jaxgk.passes.canonical.simplify import simplify
from jaxgk.passes.context import Context, log
from jaxgk.passes.control.hoist import hoist
from jaxgk.passes.control.scan_outputs import stacks
from jaxgk.passes.control.sink import sink
from jaxgk.passes.fusion.atomics import atomics
from jaxgk.passes.fusion.clears import clears
from jaxgk.passes.fusion.cluster import cluster
from jaxgk.passes.fusion.matmul import multiply
from jaxgk.passes.fusion.recompute import recompute
from jaxgk.passes.fusion.split import split
from jaxgk.passes.memory.plan import save_memory, within_limit
from jaxgk.passes.memory.tile_loops import is_tile_loop

Pass = Callable[[Program, Context], Program]


def planes(program: Program, context: Context) -> Program:
    real = split_complex(program, context)
    return program if real is program else simplify(real, context)


FUSING: tuple[Pass, ...] = (simplify, planes, hoist, sink, cluster, split, recompute, multiply)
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
        context,
        carries=carries(holder, body),
        donated=frozenset(),
        holder=holder,
        in_loop=in_loop,
        tile_depth=context.tile_depth + is_tile_loop(holder),
    )


def _everywhere(step: Pass, program: Program, context: Context) -> Program:
    def on_body(body: Program, holder: core.JaxprEqn) -> Program:
        if not compat.has_only_arrays(body.inputs, body.eqns):
            return body
        return _everywhere(step, body, _context_of_body(context, body, holder))

    return map_bodies(step(program, context), on_body)


def _in_turn(steps: tuple[Pass, ...], program: Program, context: Context) -> list[Program]:
    return [program := _everywhere(step, program, context) for step in steps]


def tile(program: Program, context: Context) -> Program:
    """Only what is still large after fusion is tiled, and the new loops' bodies are fused in their turn."""
    return save_memory(lambda changed: _in_turn(FUSING, changed, context)[-1], program, context)


FINISHING: tuple[Pass, ...] = (tile, atomics, clears, stacks)
PASSES = FUSING + FINISHING


def run(program: Program, context: Context, name: str) -> list[Program]:
    """The program after each pass."""
    count = _count(program, {})
    if count > MAX_EQUATIONS:
        raise ValueError(
            f"The program has {count:,} equations with its calls inlined, and jaxgk accepts {MAX_EQUATIONS:,}. "
            "Roll repeated steps into jax.lax.scan, or optimize parts of it separately."
        )
    log.debug("Planning %s for %s: %d equations, %s", name, context.target.name, count, context.options)
    fused = _in_turn(FUSING, program, context)
    programs = fused + within_limit(functools.partial(_in_turn, FINISHING, fused[-1]), context)
    if context.options.dump_dir:
        steps = ["input", *(step.__name__ for step in PASSES)]
        dump.write(context.options.dump_dir, name, dict(zip(steps, [program, *programs], strict=True)))
    return programs
