"""How much working memory a program holds at each equation, if it runs in order. Arguments and results are free."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection
from typing import NamedTuple

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.kernel import Kernel, is_kernel
from jaxgk.graph.program import Program, bodies, carries, producers
from jaxgk.ops.accumulations import SCATTERS
from jaxgk.ops.atoms import Atom, nbytes, shape, variables
from jaxgk.ops.table import RESHAPES

# XLA reads these through their operand instead of storing them.
_FREE = (*RESHAPES, "broadcast_in_dim", "iota", "after", "unfilled", "stop_gradient")
MAX_WORKSPACE = 8 * 2**20
# The inputs that a program may overwrite, each with the number of the output that must end in its buffer, if one must.
Owned = dict[Var, int | None]


class Temporary(NamedTuple):
    var: Var
    eqn: JaxprEqn
    first: int
    last: int


def carried(holder: JaxprEqn, body: Program) -> Owned:
    return {var: number for number, var in enumerate(carries(holder, body))}


def ends(program: Program, owned: Owned) -> dict[Var, Var]:
    """The value that must end in each input's buffer."""
    outputs = {var: program.outputs[number] for var, number in owned.items() if number is not None}
    return {var: atom for var, atom in outputs.items() if isinstance(atom, Var)}


class Buffers:
    """Which variables of a program are views of one buffer, and which equations read each buffer."""

    def __init__(self, program: Program, owned: Owned) -> None:
        self._ends, self._roots, self._own = ends(program, owned), dict[Var, Var](), set(owned)
        self.readers: defaultdict[Var, list[int]] = defaultdict(list)
        for position, eqn in enumerate(program.eqns):
            name, sources = eqn.primitive.name, variables(eqn.invars[:1])
            if name in _FREE and name != "unfilled":
                self._roots.update((result, self.root(source)) for result in eqn.outvars for source in sources)
                self._own.update(eqn.outvars if name != "broadcast_in_dim" and self._own.intersection(sources) else ())
                continue
            self._own.update(eqn.outvars)
            for var in variables(eqn.invars):
                self.readers[self.root(var)].append(position)
        for var in variables(program.outputs):
            self.readers[self.root(var)].append(len(program.eqns))

    def root(self, var: Var) -> Var:
        return self._roots.get(var, var)

    def is_last_read(self, var: Var, position: int) -> bool:
        """Whether an operand's buffer is the program's to overwrite, and nothing else reads it from there on."""
        readers = self.readers[self.root(var)]
        return var in self._own and readers[-1:] == [position] and readers[-2:-1] != [position]

    def destination(self, var: Var) -> Var | None:
        """The value that must end in a variable's buffer."""
        end = self._ends.get(self.root(var))
        return end and self.root(end)

    def handed_to(self, call: JaxprEqn, position: int, body: Program) -> Owned:
        """What the body of a call or a branch owns, which takes the last of its operands."""
        results, owned = {var: number for number, var in enumerate(call.outvars)}, Owned()
        for inner, atom in zip(reversed(body.inputs), reversed(call.invars), strict=False):
            if isinstance(atom, Var) and self.is_last_read(atom, position):
                output = results.get(self.destination(atom))
                if output is not None or len(self.readers[self.root(atom)]) == 1:
                    owned[inner] = output
        return owned


def _in_place(eqn: JaxprEqn, computed: Collection[Var | None]) -> dict[Var, Atom]:
    """The results that are in an operand's buffer."""
    if eqn.primitive.name in (*_FREE, "dynamic_update_slice") and eqn.primitive.name != "unfilled":
        return dict(zip(eqn.outvars, eqn.invars, strict=False))
    if not is_kernel(eqn):
        return {}
    kernel = Kernel.of(eqn)
    made = producers(kernel.eqns)
    # Until they have accumulators, scatters into what the program has computed are taken to be in place.
    scatters = (made[var] for var in kernel.outputs if made[var].primitive.name in SCATTERS)
    return {
        s.outvars[0]: s.invars[0] for s in scatters if any(var in computed for var in variables(s.invars[:1]))
    } | kernel.aliases


def temporaries(program: Program, owned: Owned | None = None) -> list[Temporary]:
    """A result counts too if it must end in the buffer of an input that is still being read when it is made."""
    owner: dict[Var, Var | None] = {}  # whose buffer each variable is in
    spans: dict[Var | None, Temporary] = {}
    last_read = Counter[Var | None]()
    for position, eqn in enumerate(program.eqns):
        for var in variables(eqn.invars):
            last_read[owner.get(var, var)] = position
        for result, operand in _in_place(eqn, spans).items():
            owner[result] = owner.get(operand, operand) if isinstance(operand, Var) else None
        arrays = (var for var in eqn.outvars if var not in owner and isinstance(var.aval, ShapedArray))
        spans.update({var: Temporary(var, eqn, position, position) for var in arrays if eqn.primitive.name != "iota"})
    results = {owner.get(var, var) for var in variables(program.outputs)}
    for source, end in ends(program, owned or {}).items():
        span = spans.get(owner.get(end, end))
        if span and last_read[source] >= span.first + _may_share(span.eqn):
            results.discard(span.var)
            last_read[span.var] = max(last_read[span.var], last_read[source])
    return [span._replace(last=max(span.last, last_read[var])) for var, span in spans.items() if var not in results]


def _may_share(eqn: JaxprEqn) -> bool:
    """Whether it is XLA that decides if an equation's result goes where its operand was."""
    return not (is_kernel(eqn) and Kernel.of(eqn).plan)


def own_profile(program: Program, owned: Owned | None = None) -> list[int]:
    """The bytes held during each equation, apart from those inside its bodies."""
    changes = [0] * (len(program.eqns) + 1)
    for var, _, first, last in temporaries(program, owned):
        changes[first] += nbytes(var)
        changes[last + 1] -= nbytes(var)
    return list(itertools.accumulate(changes))[:-1]


def workspace(eqn: JaxprEqn) -> int:
    """What an equation holds beside its operands and results."""
    plan = Kernel.of(eqn).plan if is_kernel(eqn) else None
    return plan.scratch_bytes if plan else library_bytes(eqn)


def library_bytes(eqn: JaxprEqn) -> int:
    """XLA's libraries repack the operands of a product or convolution."""
    if eqn.primitive.name not in ("dot_general", "conv_general_dilated"):
        return 0
    is_transposed = (
        eqn.primitive.name == "dot_general"
        and len(shape(eqn.invars[0])) - 1 not in eqn.params["dimension_numbers"][0][0]
    )
    return min(nbytes(eqn.invars[1]) + nbytes(eqn.invars[0]) * is_transposed, MAX_WORKSPACE)


def _inner_peaks(eqn: JaxprEqn) -> list[tuple[int, Program, Owned]]:
    return [(peak(body, owned := carried(eqn, body)), body, owned) for body in bodies(eqn)]


def profile(program: Program, owned: Owned | None = None) -> list[int]:
    held = zip(program.eqns, own_profile(program, owned), strict=True)
    return [total + max((inner[0] for inner in _inner_peaks(eqn)), default=workspace(eqn)) for eqn, total in held]


def peak(program: Program, owned: Owned | None = None) -> int:
    return max(profile(program, owned), default=0)


def at_peak(program: Program, owned: Owned | None = None) -> list[Temporary]:
    """The temporaries that make up the peak, in bodies too."""
    if not program.eqns:
        return []
    held = profile(program, owned)
    position = held.index(max(held))
    inner = max(_inner_peaks(program.eqns[position]), key=lambda entry: entry[0], default=None)
    own = [span for span in temporaries(program, owned) if span.first <= position <= span.last]
    return own + (at_peak(*inner[1:]) if inner else [])
