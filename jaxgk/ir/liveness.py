"""How much working memory a program holds at each equation, if it runs in order. Arguments and results are free."""

import itertools
from typing import NamedTuple

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk.ir.kernel import Kernel, is_kernel
from jaxgk.ir.program import Atom, Program, bodies, nbytes, producers, shape, users, variables

# XLA reads these through their operand instead of storing them.
_FREE = ("reshape", "squeeze", "broadcast_in_dim", "iota")


class Temporary(NamedTuple):
    var: Var
    eqn: JaxprEqn
    first: int
    last: int


def temporaries(program: Program) -> list[Temporary]:
    owner: dict[Var, Var] = {}  # whose buffer each variable is in
    spans: dict[Var, Temporary] = {}
    for position, eqn in enumerate(program.eqns):
        for var in variables(eqn.invars):
            if (buffer := owner.get(var, var)) in spans:
                spans[buffer] = spans[buffer]._replace(last=position)
        if eqn.primitive.name in _FREE:
            owner.update({eqn.outvars[0]: owner.get(var, var) for var in variables(eqn.invars)})
            continue
        for operand, result, _ in Kernel.of(eqn).accumulators if is_kernel(eqn) else ():
            owner[result] = owner.get(operand, operand)
        arrays = (var for var in eqn.outvars if var not in owner and isinstance(var.aval, ShapedArray))
        spans.update({var: Temporary(var, eqn, position, position) for var in arrays})
    results = {owner.get(var, var) for var in variables(program.outputs)}
    return [span for var, span in spans.items() if var not in results]


def reusable(program: Program, carried: dict[Var, Atom]) -> list[list[tuple[Var, Var]]]:
    """For each equation, the operands whose buffers are certainly free afterwards, with results that would fit them.

    XLA orders equations by their data alone, so any other reader has to be one that this equation waits for.
    """
    made, readers, results = producers(program.eqns), users(program.eqns), set(variables(program.outputs))

    def is_own(var: Var) -> bool:
        while var in made and made[var].primitive.name in ("reshape", "squeeze"):
            var = made[var].invars[0]
            if isinstance(var, Literal) or len(readers[var]) > 1 or var in results:
                return False
        return var in carried or (var in made and made[var].primitive.name not in _FREE)

    def pairs(eqn: JaxprEqn) -> list[tuple[Var, Var]]:
        near = [made[var] for var in variables(eqn.invars) if var in made]
        earlier = {id(e) for e in (eqn, *near, *(made[v] for e in near for v in variables(e.invars) if v in made))}
        free = [
            v
            for v in variables(eqn.invars)
            if v not in results and is_own(v) and all(id(e) in earlier for e in readers[v])
        ]
        fitting = [(a, b) for a in free for b in eqn.outvars if (shape(a), a.aval.dtype) == (shape(b), b.aval.dtype)]
        return sorted(fitting, key=lambda pair: carried.get(pair[0]) is not pair[1])

    return [pairs(eqn) if is_kernel(eqn) else [] for eqn in program.eqns]


def profile(program: Program) -> list[int]:
    """The bytes held during each equation, with those inside its bodies."""
    changes = [0] * (len(program.eqns) + 1)
    for var, _, first, last in temporaries(program):
        changes[first] += nbytes(var)
        changes[last + 1] -= nbytes(var)
    held = itertools.accumulate(changes)
    return [total + max(map(peak, bodies(eqn)), default=0) for eqn, total in zip(program.eqns, held, strict=False)]


def peak(program: Program) -> int:
    return max(profile(program), default=0)
