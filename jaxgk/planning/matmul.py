"""A matrix product or convolution with the elementwise work after it, in terms of the index rules."""

import math
from collections.abc import Generator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph import origins
from jaxgk.loops import index as ix
from jaxgk.loops.expr import TRUE, Expr, convert, held_as, select, substitute, walk
from jaxgk.loops.index import LANES, Buffer, Index, points
from jaxgk.loops.nest import joined
from jaxgk.loops.plan import Product
from jaxgk.loops.statement import Statement
from jaxgk.ops import accumulations, rules
from jaxgk.ops.atoms import shape
from jaxgk.ops.rules import Indices, Read
from jaxgk.ops.table import PRODUCTS
from jaxgk.planning.statements import Definer, factored
from jaxgk.planning.targets import Target

MAX_SPLITS = 32
LEAST_SPLIT = 2048  # terms; writing a partial result and reading it again costs about a hundred
TASK_RESULTS = 96 * 16  # that repay a task's copies of its operands


class _Factors(NamedTuple):
    result: Indices
    terms: Indices
    left: Expr
    right: Expr


def _axes(name: str, extents: Sequence[int]) -> Indices:
    return tuple(ix.axis(f"{name}{number}", extent) for number, extent in enumerate(extents))


def _of_dot(eqn: JaxprEqn) -> Generator[Read, Expr, _Factors]:
    space, (left, right) = accumulations.domain(eqn), eqn.invars
    at = ix.axes_of(space.shape)
    first = yield Read(left, tuple(at[place] for place in space.operands[0]))
    second = yield Read(right, tuple(at[place] for place in space.operands[1]))
    return _Factors(tuple(at[place] for place in space.kept), tuple(at[p] for p in space.reduced), first, second)


def groups(eqn: JaxprEqn) -> int:
    """Of a convolution. It may have groups of features or of samples, but not both."""
    return eqn.params["feature_group_count"] * eqn.params["batch_group_count"]


def _of_convolution(eqn: JaxprEqn) -> Generator[Read, Expr, _Factors]:
    params, (image, weights) = eqn.params, eqn.invars
    of_image, of_weights, of_result = params["dimension_numbers"]
    samples, features, *extents = (shape(eqn.outvars[0])[dimension] for dimension in of_result)
    group = ix.axis("group", groups(eqn))
    (sample, *places), (feature,) = _axes("place", [samples, *extents]), _axes("feature", [features // group.extent])
    feature += group * feature.extent
    channel, *taps = terms = list(_axes("term", [shape(weights)[dimension] for dimension in of_weights[1:]]))
    source = [sample, channel]
    source[params["feature_group_count"] > 1] += group * source[params["feature_group_count"] > 1].extent
    dims, is_weight, inside, positions = shape(image), TRUE, TRUE, []
    for d, dimension in enumerate(of_image[2:]):
        stride, spacing, gap = (params[name][d] for name in ("window_strides", "rhs_dilation", "lhs_dilation"))
        low, count = params["padding"][d][0], taps[d].extent
        if gap > 1 and stride == spacing == 1 and extents[d] % gap == 0:
            # Each phase of the result meets real pixels at its own few taps, and so is a product of its own.
            phase, terms[d + 1] = ix.axis(f"phase{d}", gap), ix.axis(f"term{d + 1}", -(-count // gap))
            places[d] = ix.axis(f"place{d + 1}", extents[d] // gap) * gap + phase
            taps[d] = terms[d + 1] * gap + (low - phase) % gap
            is_weight &= ix.within(taps[d], count)
        position, is_real = rules.unpadded(places[d] * stride + taps[d] * spacing, dims[dimension], low, gap - 1)
        if gap == 1 and dimension == len(dims) - 2 and len(dims) - 1 in of_image[:2] and dims[-1] < LANES:
            # The same condition, in a form that lets a few channels join the axis before them in one vector.
            last = source[of_image.index(len(dims) - 1)]
            is_real = ix.within(position * dims[-1] + last, dims[dimension] * dims[-1])
        positions.append(position)
        inside &= is_real
    inside &= is_weight
    pixel = yield Read(image, tuple(rules.unpermute([*source, *positions], of_image)), inside)
    weight = yield Read(weights, tuple(rules.unpermute([feature, channel, *taps], of_weights)), is_weight)
    result = tuple(rules.unpermute([sample, feature, *places], of_result))
    return _Factors(result, tuple(terms), select(inside, pixel, 0), select(is_weight, weight, 0))


def sides(eqn: JaxprEqn) -> tuple[int, int, int]:
    """The rows, the columns and the terms."""
    if eqn.primitive.name == "dot_general":
        return accumulations.sides(eqn)
    weights = shape(eqn.invars[1])
    features = weights[eqn.params["dimension_numbers"].rhs_spec[0]]
    return math.prod(shape(eqn.outvars[0])) // features, features // groups(eqn), math.prod(weights) // features


def is_full(eqn: JaxprEqn) -> bool:
    """Whether an equation is a product with no thin side."""
    return eqn.primitive.name in PRODUCTS and min(sides(eqn)) > accumulations.THIN


def refusal(eqn: JaxprEqn) -> str | None:
    """Why an equation of `PRODUCTS` cannot be a `Product`."""
    if reason := rules.refusal(eqn) or accumulations.product_refusal(eqn):
        return reason
    if held_as(eqn.outvars[0].aval.dtype).kind != "f":
        return "multiplies integers or complex numbers"
    return None


def _inverse(offset: Index, domain: Indices, wanted: Index) -> dict[Index, Index] | None:
    """The point of a domain at which `offset` is `wanted`, if each point has an offset of its own with no gaps."""
    stride, point = 1, {}
    for atom, factor in reversed(offset.terms):
        if atom not in domain or factor != stride:
            return None
        point[atom], stride = wanted // stride % atom.extent, stride * atom.extent
    return point if len(point) == len(domain) and not offset.shift and stride == wanted.extent else None


def _stores(statements: list[Statement], result: Buffer, offset: Index, total: Expr) -> list[Expr] | None:
    """Each statement's offset and value, at the point where it reads `offset` of the product's `result`.

    Those that read the result must come first.
    """
    points: dict[Indices, dict[Index, Index]] = {}
    roots: list[Expr] = []
    for statement in statements:
        reads = [node for node in statement.loads if node.attr == result]
        point = _inverse(reads[0].args[0], statement.axes, offset) if reads else points.get(statement.axes)
        if point is None or len(reads) > 1 or statement.combine:
            return None
        points[statement.axes] = point
        roots += substitute([statement.offset, statement.value], point | dict.fromkeys(reads, total))
    return roots


def _slowest_first(axes: list[Index], offsets: list[Index]) -> Indices:
    def strides(axis: Index) -> list[int]:
        return [-abs(offset.stride(axis) or 0) for offset in offsets]

    return tuple(sorted(axes, key=strides))


def _by_role(domain: Indices, left: Expr, right: Expr, offset: Index) -> list[list[Index]]:
    """The axes of the batch, those of the left operand's side and of the right one's, and the terms."""
    kept = [axis for axis in domain if axis in offset.axes]
    return [
        [axis for axis in kept if axis in left.axes and axis in right.axes],
        [axis for axis in kept if axis not in right.axes],
        [axis for axis in kept if axis in right.axes and axis not in left.axes],
        [axis for axis in domain if axis not in kept],
    ]


def of(eqns: Sequence[JaxprEqn], outputs: Sequence[Var]) -> tuple[Product, Definer] | None:
    """The product among some equations. None unless every output is a map over its elements."""
    (eqn,) = (eqn for eqn in eqns if eqn.primitive.name in PRODUCTS)
    product = defined(eqn, outputs, definer := Definer(eqns, set(eqn.outvars)))
    return (product, definer) if product else None


def defined(eqn: JaxprEqn, outputs: Sequence[Var], definer: Definer) -> Product | None:
    (result,) = eqn.outvars
    factors = definer.answer((_of_dot if eqn.primitive.name == "dot_general" else _of_convolution)(eqn))
    held, buffer = held_as(result.aval.dtype), definer.buffer(result)
    total, at = Expr.make("total", held), ix.axis("element", buffer.size)
    itself = Statement(buffer, tuple(at.axes), at, ix.load(buffer, at))
    statements = [itself if var is result else definer.define(var) for var in outputs]
    statements.sort(key=lambda statement: buffer not in statement.reads)
    stored = _stores(statements, buffer, definer.offset(result, factors.result), convert(total, result.aval.dtype))
    if stored is None:
        return None
    domain = tuple(axis for index in (*factors.result, *factors.terms) for axis, _ in index.terms)
    domain, roots = factored(domain, [convert(factors.left, held), convert(factors.right, held), *stored])
    loads = sorted((node for node in walk(roots[:2]) if node.op == "load"), key=lambda node: -node.attr.size)
    roles, names = _by_role(domain, *roots[:3]), ["left", "right"]
    if any(roots[2].stride(axis) == 1 for axis in roles[1]):  # the columns are where the result is contiguous
        roles[1:3], roots[:2], names = roles[2:0:-1], roots[1::-1], names[::-1]
    groups = []
    for group in roles:
        order = [node.args[0] for node in loads] if group is roles[-1] else [roots[2]]
        axes, roots = joined(_slowest_first(group, order), roots)
        groups.append(axes)
    batch, rows, columns, terms = groups
    axes = (*batch, *rows, *columns)
    stores = tuple(Statement(s.buffer, axes, *roots[2 * n + 2 : 2 * n + 4]) for n, s in enumerate(statements))
    zeros_in = None if (operand := origins.stamp(eqn).zeros_in) is None else names[operand]
    return Product(batch, rows, columns, terms, roots[0], roots[1], total, stores, zeros_in)


def splits(product: Product, target: Target) -> int:
    """A small result cannot fill the threads, so its terms are shared out too."""
    results = product.outputs[0]
    wanted = min(target.max_tasks * TASK_RESULTS // results.size, product.multiplications // (2 * target.task))
    most = min(MAX_SPLITS, points(product.terms) // LEAST_SPLIT, wanted, target.scratch_bytes / results.nbytes)
    return 1 << int(math.log2(max(most, 1)))
