"""How much working memory a program holds at each equation, if it runs in order. Arguments and results are free."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

from jaxgk.graph.kernel import Kernel, is_kernel
from jaxgk.graph.program import Atom, Program, bodies, nbytes, producers, shape, users, variables

# XLA reads these through their operand instead of storing them.
_FREE = ("reshape", "squeeze", "broadcast_in_dim", "iota", "after", "unfilled")
MAX_WORKSPACE = 8 * 2**20


class Temporary(NamedTuple):
    var: Var
    eqn: JaxprEqn
    first: int
    last: int


def _in_place(eqn: JaxprEqn, free: list[Var]) -> dict[Var, Atom]:
    """The results that are in an operand's buffer."""
    name = eqn.primitive.name
    if name in _FREE or name == "dynamic_update_slice":
        return dict(zip(eqn.outvars, eqn.invars, strict=False))
    if not is_kernel(eqn):
        return {}
    found = {result: operand for operand, result, _ in Kernel.of(eqn).accumulators}
    for operand, result in reusable(eqn, free, {}):
        if (operand, result) in Kernel.of(eqn).in_place and operand not in found.values():
            found.setdefault(result, operand)
    return found


def temporaries(program: Program) -> list[Temporary]:
    owner: dict[Var, Var | None] = {}  # whose buffer each variable is in
    spans: dict[Var | None, Temporary] = {}
    for position, (eqn, free) in enumerate(zip(program.eqns, dying(program, ()), strict=True)):
        for var in variables(eqn.invars):
            if (buffer := owner.get(var, var)) in spans:
                spans[buffer] = spans[buffer]._replace(last=position)
        for result, operand in _in_place(eqn, free).items():
            owner[result] = owner.get(operand, operand) if isinstance(operand, Var) else None
        arrays = (var for var in eqn.outvars if var not in owner and isinstance(var.aval, ShapedArray))
        spans.update({var: Temporary(var, eqn, position, position) for var in arrays if eqn.primitive.name != "iota"})
    results = {owner.get(var, var) for var in variables(program.outputs)}
    return [span for var, span in spans.items() if var not in results]


def dying(program: Program, owned: Collection[Var]) -> list[list[Var]]:
    """For each kernel and conditional, the operands whose buffers are certainly free afterwards.

    Of the program's inputs, only the `owned` can be.
    XLA orders equations by their data alone, so any other reader has to be one that this equation waits for.
    """
    made, readers, results = producers(program.eqns), users(program.eqns), set(variables(program.outputs))

    def is_own(var: Var) -> bool:
        while var in made and made[var].primitive.name in ("reshape", "squeeze"):
            var = made[var].invars[0]
            if isinstance(var, Literal) or len(readers[var]) > 1 or var in results:
                return False
        return var in owned or (var in made and made[var].primitive.name not in _FREE)

    def free(eqn: JaxprEqn) -> list[Var]:
        near = [made[var] for var in variables(eqn.invars) if var in made]
        earlier = {id(e) for e in (eqn, *near, *(made[v] for e in near for v in variables(e.invars) if v in made))}
        return [
            v
            for v in variables(eqn.invars)
            if v not in results and is_own(v) and all(id(e) in earlier for e in readers[v])
        ]

    return [free(eqn) if is_kernel(eqn) or eqn.primitive.name == "cond" else [] for eqn in program.eqns]


def reusable(eqn: JaxprEqn, free: list[Var], carried: dict[Var, Atom]) -> list[tuple[Var, Var]]:
    """Free operands with the results that would fit them. A carry comes first with its own next value."""
    fitting = [(a, b) for a in free for b in eqn.outvars if (shape(a), a.aval.dtype) == (shape(b), b.aval.dtype)]
    return sorted(fitting, key=lambda pair: carried.get(pair[0]) is not pair[1])


def own_profile(program: Program) -> list[int]:
    """The bytes held during each equation, apart from those inside its bodies."""
    changes = [0] * (len(program.eqns) + 1)
    for var, _, first, last in temporaries(program):
        changes[first] += nbytes(var)
        changes[last + 1] -= nbytes(var)
    return list(itertools.accumulate(changes))[:-1]


def workspace(eqn: JaxprEqn) -> int:
    """XLA's libraries repack the operands of a product or convolution."""
    if eqn.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0
    is_transposed = (
        eqn.primitive.name == "dot_general"
        and len(shape(eqn.invars[0])) - 1 not in eqn.params["dimension_numbers"][0][0]
    )
    return min(nbytes(eqn.invars[1]) + nbytes(eqn.invars[0]) * is_transposed, MAX_WORKSPACE)


def profile(program: Program) -> list[int]:
    held = zip(program.eqns, own_profile(program), strict=True)
    return [total + max(map(peak, bodies(eqn)), default=workspace(eqn)) for eqn, total in held]


def peak(program: Program) -> int:
    return max(profile(program), default=0)


def at_peak(program: Program) -> list[Temporary]:
    """The temporaries that make up the peak, in bodies too."""
    if not program.eqns:
        return []
    held = profile(program)
    position = held.index(max(held))
    inner = max(bodies(program.eqns[position]), key=peak, default=None)
    own = [span for span in temporaries(program) if span.first <= position <= span.last]
    return own + (at_peak(inner) if inner else [])
