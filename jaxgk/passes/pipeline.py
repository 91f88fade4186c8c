"""The passes, in order."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.extend import core

from jaxgk import compat
from jaxgk.graph import verify
from jaxgk.graph.liveness import Buffers, carried
from jaxgk.graph.program import Program, map_bodies
from jaxgk.passes.canonical.algebra import algebra
from jaxgk.passes.canonical.expansions import inline
from jaxgk.passes.canonical.precision import widen
from jaxgk.passes.canonical.simplify import simplify
from jaxgk.passes.context import Context, Strategy, log
from jaxgk.passes.control.hoist import hoist
from jaxgk.passes.control.scan_outputs import scan_outputs
from jaxgk.passes.control.sink import sink
from jaxgk.passes.duplicate import identify, reconcile
from jaxgk.passes.fusion.atomics import atomics
from jaxgk.passes.fusion.clears import clears
from jaxgk.passes.fusion.cluster import cluster
from jaxgk.passes.fusion.loops import fuse_loops
from jaxgk.passes.fusion.matmul import multiply
from jaxgk.passes.fusion.recompute import recompute
from jaxgk.passes.fusion.split import split
from jaxgk.passes.memory.in_place import in_place
from jaxgk.passes.memory.strategies import save_memory
from jaxgk.passes.memory.tile_loops import is_tile_loop
from jaxgk.planning import work

Pass = Callable[[Program, Context], Program]
Steps = dict[str, Program]  # the program after each pass
MAX_EQUATIONS = 250_000


def _then_simplify(step: Pass) -> Pass:
    @functools.wraps(step)
    def both(program: Program, context: Context) -> Program:
        changed = step(program, context)
        return program if changed is program else simplify(changed, context)

    return both


def tile(program: Program, context: Context) -> Program:
    """Only what is still large after fusion is tiled, and the new loops' bodies are fused in their turn."""

    def fuse(changed: Program) -> Program:
        return functools.reduce(lambda body, step: _everywhere(step, body, context), (simplify, *FUSING), changed)

    return save_memory(fuse, program, context)


CANONICAL: tuple[Pass, ...] = (
    inline,
    algebra,
    simplify,
    _then_simplify(widen),
    identify,
)
FUSING: tuple[Pass, ...] = (_then_simplify(hoist), sink, fuse_loops, cluster, split, recompute, multiply)
FINISHING: tuple[Pass, ...] = (tile, reconcile, atomics, clears, scan_outputs, in_place)
_OF_WHOLE_PROGRAMS = (identify, reconcile)  # the others see one body at a time


def _count(jaxpr: Any, known: dict[int, int]) -> int:
    """Equations once every call is inlined. Shared callees are visited once, so this is quick for any program."""
    if id(jaxpr) not in known:
        inner = (body for eqn in jaxpr.eqns for body in core.jaxprs_in_params(eqn.params))
        known[id(jaxpr)] = len(jaxpr.eqns) + sum(_count(body, known) for body in inner)
    return known[id(jaxpr)]


def _everywhere(step: Pass, program: Program, context: Context) -> Program:
    program = step(program, context)
    buffers = functools.cache(lambda: Buffers(program, context.owned))
    positions = functools.cache(lambda: {id(eqn): position for position, eqn in enumerate(program.eqns)})

    def on_body(body: Program, holder: core.JaxprEqn) -> Program:
        if not compat.has_only_arrays(body.inputs, body.eqns):
            return body
        is_loop = holder.primitive.name in ("scan", "while")
        owned = carried(holder, body) if is_loop else buffers().handed_to(holder, positions()[id(holder)], body)
        depth = context.tile_depth + is_tile_loop(holder)
        inner = context.replace(owned=owned, holder=holder, in_loop=context.in_loop or is_loop, tile_depth=depth)
        lost = work.disruption(holder, context.target) if is_loop else 0
        return _everywhere(step, body, inner.replace(disruption=max(lost, context.disruption)))

    return map_bodies(program, on_body)


def is_verifying() -> bool:
    return jax.config.jax_enable_checks


def _in_turn(passes: Iterable[Pass], before: Steps, context: Context) -> Steps:
    steps, program = dict(before), [*before.values()][-1]
    for step in passes:
        given = program.eqns, program.outputs
        program = step(program, context) if step in _OF_WHOLE_PROGRAMS else _everywhere(step, program, context)
        steps[step.__name__] = program
        if is_verifying() and ((program.eqns, program.outputs) != given or step is reconcile):
            verify.structure(program)
            if reconcile.__name__ in steps:
                verify.copies(program)
    return steps


def planner(program: Program, context: Context) -> Callable[[Strategy], Steps]:
    """A function that runs the passes under any strategy for saving memory. What those share is done once."""
    count = _count(program, {})
    if count > MAX_EQUATIONS:
        raise ValueError(
            f"The program has {count:,} equations with its calls inlined, and jaxgk accepts {MAX_EQUATIONS:,}. "
            "Roll repeated steps into jax.lax.scan, or optimize parts of it separately."
        )
    log.debug("Planning %d equations for %s, %s", count, context.target.name, context.options)
    canonical = _in_turn(CANONICAL, {"input": program}, context)

    @functools.cache
    def fused(scratch_bytes: int | None) -> tuple[Steps, Context]:
        sparing = (
            context.replace(target=context.target.replace(scratch_bytes=scratch_bytes)) if scratch_bytes else context
        )
        return _in_turn(FUSING, canonical, sparing), sparing

    @functools.cache
    def planned(strategy: Strategy) -> Steps:
        steps, sparing = fused(strategy.tile_bytes)
        return _in_turn(FINISHING, steps, sparing.replace(strategy=strategy))

    return planned
