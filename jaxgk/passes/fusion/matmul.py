"""Makes a kernel of each full matrix product and convolution, with the views before it and the map after it."""

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph import origins
from jaxgk.graph.kernel import Kernel, contents, is_straight
from jaxgk.graph.program import Program, needed_for, producers, users
from jaxgk.loops.expr import F32
from jaxgk.loops.index import SHORT
from jaxgk.ops import accumulations
from jaxgk.ops.atoms import nbytes, size, variables
from jaxgk.ops.table import ELEMENTWISE, PRODUCTS, VIEWS
from jaxgk.passes.context import Context, log
from jaxgk.passes.fusion.split import planned_again, product_kernel
from jaxgk.planning import masks, matmul

SMALLEST, SMALLEST_IN_A_LOOP = 2**20, 2**16  # multiplications
MOST_SUMS = 1024  # that a sweep can add to, term after term, in the first cache
LIBRARY_SIDE = 512  # with every side this long, copies and maps are lost beside the multiplications
MAX_EQUATIONS = 48  # of the map
_MOVES = VIEWS | {"dynamic_slice", "convert_element_type"}
_MAPS = _MOVES | ELEMENTWISE


def is_long(eqn: JaxprEqn, context: Context) -> bool:
    """Whether a full product takes so long that it could share itself among threads that were asleep."""
    return matmul.is_full(eqn) and size(eqn.outvars[0]) * matmul.sides(eqn)[2] >= 2 * context.target.task


def refusal(eqn: JaxprEqn, context: Context, saves_a_pass: bool = False) -> str | None:
    """Why XLA keeps an equation of `PRODUCTS` that is in no cluster."""
    if not context.target.has_product_kernels:
        return context.refusal(eqn)
    if reason := context.no_kernels or context.table_refusal(eqn.primitive.name, "dot_general") or matmul.refusal(eqn):
        return reason
    rows, columns, terms = matmul.sides(eqn)
    # XLA's library takes neither of these, and its own loops are a hundred times slower.
    is_slow_in_xla = eqn.primitive.name != "dot_general" and (context.in_loop or matmul.groups(eqn) > 1)
    multiplications = size(eqn.outvars[0]) * terms
    if context.options.backend == "kernels" or (is_slow_in_xla and multiplications >= SMALLEST_IN_A_LOOP):
        return None
    if multiplications < (context.call_cost / 3 if context.in_loop else SMALLEST) or min(rows, columns) <= SHORT:
        return "is too small a product to gain from a kernel"
    if eqn.primitive.name != "dot_general":
        return None
    if all(atom.aval.dtype.name in context.matrix_types for atom in eqn.invars):
        return f"multiplies {eqn.invars[0].aval.dtype}, for which XLA's library has this processor's own instructions"
    if min(rows, columns, terms) >= LIBRARY_SIDE and eqn.invars[0].aval.dtype == F32 and not saves_a_pass:
        return "is a large product, which XLA's library runs at the processor's peak"
    return None


def needs_blocking(eqn: JaxprEqn, made: dict[Var, JaxprEqn], context: Context) -> bool:
    """Whether a thin product is better out of its cluster: a few rows times a wide matrix that is stored anyway."""
    if (
        eqn.primitive.name != "dot_general"
        or not context.target.has_product_kernels
        or context.options.backend != "auto"
    ):
        return False
    (rows, columns, terms), space = matmul.sides(eqn), accumulations.domain(eqn)
    large, places = max(zip(eqn.invars, space.operands, strict=True), key=lambda operand: size(operand[0]))
    if min(rows, columns) <= SHORT or terms <= accumulations.THIN or rows * columns < MOST_SUMS:
        return False
    is_computed = large in made and made[large].primitive.name not in _MOVES and not context.refusal(made[large])
    return places[-1] in space.kept and not is_computed


def with_masks_apart(program: Program, context: Context) -> tuple[Program, list[JaxprEqn]]:
    """Each mask of a product as a cluster of its own. The product's kernel takes it, and skips what it hides."""
    maps = {}
    for product, eqns in masks.hidden(program.eqns, variables(program.outputs)).items():
        is_ours = context.refusal(product) and not refusal(product, context, True)
        if is_ours and len(eqns) <= MAX_EQUATIONS and not any(map(context.refusal, eqns)):
            maps[eqns[-1]] = Kernel([*eqns[:-1], origins.stamped(eqns[-1], hides=True)], eqns[-1].outvars).equation()
    changed = program.with_eqns(maps.get(eqn, eqn) for eqn in program.eqns).pruned() if maps else program
    return changed, [*maps.values()]


def _dequantises(eqn: JaxprEqn, readers: dict[Var, list[JaxprEqn]]) -> bool:
    """Whether a map makes the operand of products out of far fewer bytes of integers."""
    if not _is_map(eqn, _MAPS | {"stack", "concatenate"}) or len(eqn.outvars) > 1:
        return False
    largest, (result,) = max(eqn.invars, key=nbytes, default=None), eqn.outvars
    if largest is None or largest.aval.dtype.kind not in "iu" or 2 * nbytes(largest) > nbytes(result):
        return False
    return all(e.primitive.name in (*PRODUCTS, *VIEWS) for reader in readers[result] for e in contents(reader))


def _moves(
    program: Program, readers: dict[Var, list[JaxprEqn]], context: Context
) -> tuple[dict[Var, JaxprEqn], set[Var]]:
    """The equations that products do as they read, and are not fused with other work. And what those dequantise."""
    moves, widened = dict[Var, JaxprEqn](), set[Var]()
    for eqn in program.eqns:
        inner = contents(eqn)
        widened.update(eqn.outvars if _dequantises(eqn, readers) else ())
        if widened.intersection(eqn.outvars) or all(
            e.primitive.name in _MOVES and not context.refusal(e) for e in inner
        ):
            moves.update(producers(inner))
    return moves, widened


def _kernel(eqns: list[JaxprEqn], outputs: list[Var], context: Context) -> Kernel | None:
    return product_kernel(
        Kernel(needed_for(outputs, producers(eqns), lambda _: False), outputs, is_product=True), context
    )


def _is_map(eqn: JaxprEqn, allowed: frozenset[str] = _MAPS) -> bool:
    if not is_straight(eqn) or not (kernel := Kernel.of(eqn)).plan or kernel.is_product:
        return False
    return len(kernel.eqns) <= MAX_EQUATIONS and allowed.issuperset(kernel.primitives)


def multiply(program: Program, context: Context) -> Program:
    products, chosen = [eqn for eqn in program.eqns if eqn.primitive.name in PRODUCTS], []
    if not products:
        return program
    readers, results = users(program.eqns), set(variables(program.outputs))
    moves, widened = _moves(program, readers, context)
    for eqn in products:
        dequantises = not widened.isdisjoint(producers(needed_for(eqn.invars, moves, lambda _: False)))
        reason = refusal(eqn, context, dequantises or [*map(_is_map, readers[eqn.outvars[0]])] == [True])
        log.debug("%s %s", eqn.primitive.name, f"goes to XLA, since it {reason}" if reason else "is a kernel")
        chosen += [] if reason else [eqn]
    if not chosen:
        return program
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
    return planned_again(program.with_eqns(new for e in program.eqns for new in replaced.get(id(e), [e])), context)
