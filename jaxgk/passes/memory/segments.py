"""Runs a long scan and its gradient in segments, so that only one segment's residuals exist at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk import compat
from jaxgk.graph.program import Program, call, splice, trace, users
from jaxgk.ops.atoms import Atom, nbytes, variables
from jaxgk.passes.context import Context, log
from jaxgk.passes.memory.graph import Graph
from jaxgk.planning import work


def _parts(scan: JaxprEqn) -> tuple[Sequence[Atom], Sequence[Atom], Sequence[Atom]]:
    constants, carried = compat.scan_counts(scan)
    return scan.invars[:constants], scan.invars[constants : constants + carried], scan.invars[constants + carried :]


def _scanned(
    scan: JaxprEqn, constants: list, carry: list, xs: list, length: int, wanted: Sequence[Var]
) -> tuple[list, list]:
    """Some steps of a scan, with those of its stacked results that are `wanted`."""

    def step(carry: list, xs: list) -> tuple[list, list]:
        results = call(scan.params["jaxpr"], *constants, *carry, *xs)
        return results[: len(carry)], [results[scan.outvars.index(var)] for var in wanted]

    return lax.scan(step, carry, xs, length, scan.params["reverse"], scan.params["unroll"])


def _in_segments(run: Callable[..., Any], scan: JaxprEqn, length: int, carry: list, xs: list, given: Any) -> tuple:
    """Calls `run(length, carry, xs, given)` on each segment in the scan's direction, a shorter last one included.

    It returns the carry, its stacked results and a checkpoint. `given` has checkpoints in the form returned here.
    """
    count, rest = divmod(scan.params["length"], length)

    def whole(carry: list) -> tuple:
        def step(carry: list, inputs: tuple) -> tuple:
            carry, ys, checkpoint = run(length, carry, *inputs)
            return carry, (ys, checkpoint)

        stacked = [x[: count * length].reshape(count, length, *x.shape[1:]) for x in xs]
        results: tuple = lax.scan(step, carry, (stacked, given[0]), count, scan.params["reverse"])
        carry, (ys, checkpoints) = results
        return carry, [y.reshape(count * length, *y.shape[2:]) for y in ys], checkpoints

    def last(carry: list) -> tuple:
        return run(rest, carry, [x[count * length :] for x in xs], given[1]) if rest else (carry, None, None)

    done = {}
    for part in (last, whole) if scan.params["reverse"] else (whole, last):
        carry, *done[part] = part(carry)
    (ys, checkpoints), (last_ys, last_checkpoint) = done[whole], done[last]
    ys = [jnp.concatenate(pair) for pair in zip(ys, last_ys, strict=True)] if rest else ys
    return carry, ys, (checkpoints, last_checkpoint)


def _rewritten(forward: JaxprEqn, backward: JaxprEqn, residuals: list[Var], length: int) -> list[list[JaxprEqn]]:
    (constants, carry, xs), (back_constants, back_carry, back_xs) = _parts(forward), _parts(backward)
    kept = [var for var in forward.outvars[len(carry) :] if var not in residuals]
    other_xs = [var for var in back_xs if var not in residuals]

    def reader(inputs: list[Var], arrays: Sequence[Any]) -> Callable[[Sequence[Atom]], list]:
        values = dict(zip(inputs, arrays, strict=False))
        return lambda atoms: [jnp.asarray(a.val, a.aval.dtype) if isinstance(a, Literal) else values[a] for a in atoms]

    forward_inputs, structure = list(dict.fromkeys(variables(forward.invars))), []

    def run_forward(*arrays: Any) -> list:
        read = reader(forward_inputs, arrays)

        def segment(steps: int, state: list, inputs: list, _: None) -> tuple:
            return *_scanned(forward, read(constants), state, inputs, steps, kept), state

        final, ys, checkpoints = _in_segments(segment, forward, length, read(carry), read(xs), (None, None))
        structure.append(jax.tree.structure(checkpoints))
        return [*final, *ys, *jax.tree.leaves(checkpoints)]

    first = trace(run_forward, (var.aval for var in forward_inputs), (var.aval for var in forward.outvars))
    results = [*forward.outvars[: len(carry)], *kept]
    saved = [Var(atom.aval) for atom in first.outputs[len(results) :]]
    backward_inputs = list(dict.fromkeys(variables([*constants, *xs, *back_constants, *back_carry, *other_xs, *saved])))

    def run_backward(*arrays: Any) -> list:
        read = reader(backward_inputs, arrays)

        def segment(steps: int, state: list, inputs: list, checkpoint: list) -> tuple:
            _, again = _scanned(forward, read(constants), checkpoint, inputs[: len(xs)], steps, residuals)
            stacked = dict(zip((*residuals, *other_xs), (*again, *inputs[len(xs) :]), strict=True))
            wanted = backward.outvars[len(back_carry) :]
            return *_scanned(backward, read(back_constants), state, [stacked[x] for x in back_xs], steps, wanted), None

        checkpoints = jax.tree.unflatten(structure[0], read(saved))
        final, ys, _ = _in_segments(segment, backward, length, read(back_carry), read([*xs, *other_xs]), checkpoints)
        return [*final, *ys]

    second = trace(run_backward, (var.aval for var in backward_inputs), (var.aval for var in backward.outvars))
    return [
        splice(first, forward_inputs, [*results, *saved], forward),
        splice(second, backward_inputs, backward.outvars, backward),
    ]


def _runs_back(forward: JaxprEqn, reader: JaxprEqn, residuals: list[Var]) -> bool:
    """Whether an equation is a scan that takes the residuals one at a time, last first."""
    if reader.primitive.name != "scan" or reader.effects or reader.params["reverse"] == forward.params["reverse"]:
        return False
    constants, carry, _ = _parts(reader)
    return set(residuals).isdisjoint(variables([*constants, *carry]))


def _is_matched_with_first_run(forward: JaxprEqn, residuals: list[Var], graph: Graph) -> bool:
    """Whether the residuals are compared with elements of themselves that the scan also gives, such as a maximum."""
    others = set(forward.outvars).difference(residuals)
    return any(not (group.isdisjoint(residuals) or group.isdisjoint(others)) for group in graph.matches.values())


def _length(steps: int, best: float) -> int:
    """A segment length near the best, by preference one that leaves no remainder."""
    even = [
        length for length in range(max(int(best / 2), 1), int(best * 2) + 1) if steps % length == 0 and length < steps
    ]
    return min(even, key=lambda length: abs(math.log(length / best)), default=min(max(round(best), 1), steps // 2))


def segments(program: Program, context: Context) -> Program:
    readers, results, replaced = users(program.eqns), set(variables(program.outputs)), dict[int, list[JaxprEqn]]()
    graph = functools.cache(lambda: Graph(program, context.target))
    wanted = context.strategy.tile_bytes or context.target.tile_bytes
    costs = context.target.inside_a_kernel if context.target.runs_loops else context.target
    for forward in (eqn for eqn in program.eqns if eqn.primitive.name == "scan" and not eqn.effects):
        steps, carry = forward.params["length"], _parts(forward)[1]
        by_reader: dict[int, list[Var]] = {}
        for var in forward.outvars[len(carry) :]:
            if var not in results and len({id(reader) for reader in readers[var]}) == 1:
                by_reader.setdefault(id(readers[var][0]), []).append(var)
        residuals = max(by_reader.values(), key=lambda values: sum(map(nbytes, values)), default=[])
        total = sum(map(nbytes, residuals))
        if total <= 2 * wanted or steps < 4 or not _runs_back(forward, backward := readers[residuals[0]][0], residuals):
            continue
        length = _length(steps, steps * math.sqrt(max(sum(map(nbytes, carry)), 1) / total))
        after = steps // length * sum(map(nbytes, carry)) + total * length / steps
        is_free = total >= costs.fresh_bytes and work.of_equation(forward, costs) < costs.keeping(total)
        if (
            after < 0.75 * total
            and (is_free or context.strategy.recomputes)
            and not _is_matched_with_first_run(forward, residuals, graph())
            and replaced.keys().isdisjoint(map(id, (forward, backward)))
        ):
            log.debug("A scan of %d steps runs in segments of %d", steps, length)
            replaced[id(forward)], replaced[id(backward)] = _rewritten(forward, backward, residuals, length)
    return (
        program.with_eqns(part for eqn in program.eqns for part in replaced.get(id(eqn), [eqn]))
        if replaced
        else program
    )
