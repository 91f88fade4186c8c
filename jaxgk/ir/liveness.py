"""How much working memory a program holds at each equation, if it runs in order. Arguments and results are free."""

import itertools
from typing import NamedTuple

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var

from jaxgk.ir.kernel import Kernel, is_kernel
from jaxgk.ir.program import Program, bodies, nbytes, variables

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
