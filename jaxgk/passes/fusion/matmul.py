"""Makes a kernel of each full matrix product and convolution, with the views before it and the map after it."""

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.kernel import Kernel, is_kernel, pruned
from jaxgk.graph.program import Program, needed_for, producers, size, users, variables
from jaxgk.loops.expr import BF16
from jaxgk.ops import accumulations
from jaxgk.ops.elementwise import ELEMENTWISE
from jaxgk.ops.rules import VIEWS
from jaxgk.passes.context import Context, log
from jaxgk.planning import cost, matmul

SMALLEST, SMALLEST_IN_A_LOOP = 2**20, 2**16  # multiplications
MOST_SUMS = 1024  # that a sweep can add to, term after term, in the first cache
LIBRARY_SIDE = 512  # with every side this long, copies and maps are lost beside the multiplications
MAX_EQUATIONS = 48  # of the map
_MOVES = VIEWS | {"dynamic_slice", "convert_element_type"}
_MAPS = _MOVES | ELEMENTWISE


def refusal(eqn: JaxprEqn, context: Context) -> str | None:
    """Why XLA keeps an equation of `PRODUCTS` that is in no cluster."""
    if context.target.name != "cpu":
        return context.refusal(eqn)
    if reason := context.no_kernels or context.table_refusal(eqn.primitive.name, "dot_general") or matmul.refusal(eqn):
        return reason
    rows, columns, terms = sides = matmul.sides(eqn)
    # XLA's library takes neither of these, and its own loops are a hundred times slower.
    is_slow_in_xla = eqn.primitive.name != "dot_general" and (context.in_loop or matmul.groups(eqn) > 1)
    multiplications = size(eqn.outvars[0]) * terms
    if context.options.backend == "kernels" or (is_slow_in_xla and multiplications >= SMALLEST_IN_A_LOOP):
        return None
    if multiplications < (SMALLEST_IN_A_LOOP if context.in_loop else SMALLEST) or min(rows, columns) <= cost.SHORT:
        return "is too small a product to gain from a kernel"
    if min(sides) >= LIBRARY_SIDE:
        return "is a large product, which XLA's library runs at the processor's peak"
    if eqn.primitive.name == "dot_general" and all(atom.aval.dtype == BF16 for atom in eqn.invars):
        return "multiplies bfloat16, for which XLA's library may have faster instructions"
    return None


def needs_blocking(eqn: JaxprEqn, made: dict[Var, JaxprEqn], context: Context) -> bool:
    """Whether a thin product is better out of its cluster: a few rows times a wide matrix that is stored anyway."""
    if eqn.primitive.name != "dot_general" or context.target.name != "cpu" or context.options.backend != "auto":
        return False
    (rows, columns, terms), space = matmul.sides(eqn), accumulations.domain(eqn)
    large, places = max(zip(eqn.invars, space.operands, strict=True), key=lambda operand: size(operand[0]))
    if min(rows, columns) <= cost.SHORT or terms <= accumulations.THIN or rows * columns < MOST_SUMS:
        return False
    is_computed = large in made and made[large].primitive.name not in _MOVES and not context.refusal(made[large])
    return places[-1] in space.kept and not is_computed


def _moves(program: Program, context: Context) -> dict[Var, JaxprEqn]:
    """The equations that only move or convert elements, and are not fused with other work."""
    moves: dict[Var, JaxprEqn] = {}
    for eqn in program.eqns:
        inner = Kernel.of(eqn).eqns if is_kernel(eqn) else [eqn]
        if all(e.primitive.name in _MOVES and not context.refusal(e) for e in inner):
            moves.update(producers(inner))
    return moves


def _planned(kernel: Kernel) -> Kernel | None:
    found = matmul.of(kernel.eqns, kernel.outputs)
    if found is None:
        return None
    product, buffer = found
    pairs = ((a, b) for a in kernel.inputs for b in kernel.outputs if product.can_overwrite(buffer(a), buffer(b)))
    return kernel.replace(is_product=True, in_place=frozenset(pairs))


def _kernel(eqns: list[JaxprEqn], outputs: list[Var], context: Context) -> Kernel | None:
    kernel = Kernel(needed_for(outputs, producers(eqns), lambda _: False), outputs, "cpu")
    key = "product", kernel.structure()
    if key not in context.plans:
        context.plans[key] = kernel.variables, _planned(kernel)
    theirs, model = context.plans[key]
    return model and kernel.like(model, dict(zip(theirs, kernel.variables, strict=True)))


def _is_map(eqn: JaxprEqn) -> bool:
    if not is_kernel(eqn) or (kernel := Kernel.of(eqn)).backend != "cpu" or kernel.is_product:
        return False
    return len(kernel.eqns) <= MAX_EQUATIONS and _MAPS.issuperset(kernel.primitives)


def multiply(program: Program, context: Context) -> Program:
    chosen = []
    for eqn in (eqn for eqn in program.eqns if eqn.primitive.name in matmul.PRODUCTS):
        reason = refusal(eqn, context)
        log.debug("%s %s", eqn.primitive.name, f"goes to XLA, since it {reason}" if reason else "is a kernel")
        chosen += [] if reason else [eqn]
    if not chosen:
        return program
    moves, readers, results = _moves(program, context), users(program.eqns), set(variables(program.outputs))
    replaced: dict[int, list[JaxprEqn]] = {}
    for eqn in chosen:
        own, (result,) = [*needed_for(eqn.invars, moves, lambda _: False), eqn], eqn.outvars
        first, *others = readers[result] or [eqn]
        # Results that XLA would have to transpose are written that way at once.
        is_view = first.primitive.name == "transpose" and not context.refusal(first)
        after = Kernel([first], first.outvars) if is_view else Kernel.of(first) if _is_map(first) else None
        if after and id(first) not in replaced:
            outputs = [*after.outputs, *([result] if others or result in results else [])]
            if kernel := _kernel([*own, *after.eqns], outputs, context):
                replaced[id(eqn)], replaced[id(first)] = [], [kernel.replace(recomputed=after.recomputed).equation()]
                for var in outputs:
                    moves.pop(var, None)
                continue
        if kernel := _kernel(own, [result], context):
            replaced[id(eqn)] = [kernel.equation()]
    return pruned(program.with_eqns(new for eqn in program.eqns for new in replaced.get(id(eqn), [eqn])))
