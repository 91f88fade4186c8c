"""A matrix product or convolution with the elementwise work after it, in terms of the index rules."""

import functools
import math
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxgk.graph.program import shape
from jaxgk.loops import index as ix
from jaxgk.loops.expr import TRUE, Expr, convert, held_as, select, substitute, walk
from jaxgk.loops.index import Buffer, Index
from jaxgk.loops.nest import Statement, joined
from jaxgk.ops import accumulations, rules
from jaxgk.ops.rules import Indices, Read
from jaxgk.planning import cost
from jaxgk.planning.definitions import Definer, Definition, factored

PRODUCTS = ("dot_general", "conv_general_dilated")


class Product(NamedTuple):
    """`total` is the sum over `terms` of `left * right`, and the `stores` are made from it."""

    batch: Indices
    rows: Indices  # `right` does not depend on these
    columns: Indices  # nor `left` on these. The first store is contiguous along the last.
    terms: Indices
    left: Expr
    right: Expr
    total: Expr
    stores: list[Statement]

    @property
    def inputs(self) -> list[Buffer]:
        nodes = walk([self.left, self.right, *(store.value for store in self.stores)])
        return list(dict.fromkeys(node.attr for node in nodes if node.op == "load"))

    def can_overwrite(self, source: Buffer, result: Buffer) -> bool:
        """Whether each element of an input is read only to make the same element of the results."""
        if any(node.op == "load" and node.attr == source for node in walk([self.left, self.right])):
            return False
        loads = (node for node in walk(store.value for store in self.stores) if node.op == "load")
        offsets = {node.args[0] for node in loads if node.attr == source}
        return any(store.buffer == result and offsets == {store.offset} for store in self.stores)


class _Factors(NamedTuple):
    result: Indices
    terms: Indices
    left: Expr
    right: Expr


def _axes(role: str, extents: Sequence[int]) -> Indices:
    """An axis's role is the first letter of its name: batch, left, right or term."""
    return tuple(ix.axis(f"{role}{number}", extent) for number, extent in enumerate(extents))


def _of_dot(eqn: JaxprEqn) -> Generator[Read, Expr, _Factors]:
    space, (left, right) = accumulations.domain(eqn), eqn.invars
    at = []
    for place, extent in enumerate(space.shape):
        on_left, on_right = (place in places for places in space.operands)
        role = "t" if place not in space.kept else "b" if on_left and on_right else "l" if on_left else "r"
        at.append(ix.axis(f"{role}{place}", extent))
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
    group = ix.axis("b", groups(eqn))
    (sample, *places), (feature,) = _axes("l", [samples, *extents]), _axes("r", [features // group.extent])
    feature += group * feature.extent
    channel, *taps = terms = list(_axes("t", [shape(weights)[dimension] for dimension in of_weights[1:]]))
    source = [sample, channel]
    source[params["feature_group_count"] > 1] += group * source[params["feature_group_count"] > 1].extent
    dims, is_weight, inside, positions = shape(image), TRUE, TRUE, []
    for d, dimension in enumerate(of_image[2:]):
        stride, spacing, gap = (params[name][d] for name in ("window_strides", "rhs_dilation", "lhs_dilation"))
        low, count = params["padding"][d][0], taps[d].extent
        if gap > 1 and stride == spacing == 1 and extents[d] % gap == 0:
            # Each phase of the result meets real pixels at its own few taps, and so is a product of its own.
            phase, terms[d + 1] = ix.axis(f"b{d}", gap), ix.axis(f"t{d + 1}", -(-count // gap))
            places[d] = ix.axis(f"l{d + 1}", extents[d] // gap) * gap + phase
            taps[d] = terms[d + 1] * gap + (low - phase) % gap
            is_weight &= ix.within(taps[d], count)
        position, is_real = rules.unpadded(places[d] * stride + taps[d] * spacing, dims[dimension], low, gap - 1)
        if gap == 1 and dimension == len(dims) - 2 and len(dims) - 1 in of_image[:2] and dims[-1] < cost.LANES:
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


def refusal(eqn: JaxprEqn) -> str | None:
    """Why an equation of `PRODUCTS` cannot be a `Product`."""
    if reason := rules.refusal(eqn) or accumulations.product_refusal(eqn):
        return reason
    if held_as(eqn.outvars[0].aval.dtype).kind != "f":
        return "multiplies integers"
    return None


def _inverse(offset: Index, domain: Indices, wanted: Index) -> dict[Index, Index] | None:
    """The point of a domain at which `offset` is `wanted`, if each point has an offset of its own with no gaps."""
    stride, point = 1, {}
    for atom, factor in reversed(offset.terms):
        if atom not in domain or factor != stride:
            return None
        point[atom], stride = wanted // stride % atom.extent, stride * atom.extent
    return point if len(point) == len(domain) and not offset.shift and stride == wanted.extent else None


def _stores(definitions: list[Definition], result: Buffer, offset: Index, total: Expr) -> list[Expr] | None:
    """Each definition's offset and value, at the point where it reads `offset` of the product's `result`.

    Those that read the result must come first.
    """
    points: dict[Indices, dict[Index, Index]] = {}
    roots: list[Expr] = []
    for definition in definitions:
        reads = [node for node in definition.loads if node.attr == result]
        point = _inverse(reads[0].args[0], definition.domain, offset) if reads else points.get(definition.domain)
        if point is None or len(reads) > 1 or definition.combine:
            return None
        points[definition.domain] = point
        roots += substitute([definition.offset, definition.value], point | dict.fromkeys(reads, total))
    return roots


def _slowest_first(axes: list[Index], offsets: list[Index]) -> Indices:
    def strides(axis: Index) -> list[int]:
        return [-abs(offset.stride(axis) or 0) for offset in offsets]

    return tuple(sorted(axes, key=strides))


def of(eqns: Sequence[JaxprEqn], outputs: Sequence[Var]) -> tuple[Product, Callable[[Var], Buffer]] | None:
    """The product among some equations, and the buffer of each variable.

    None unless every output is a map over the product's elements.
    """
    (eqn,) = (eqn for eqn in eqns if eqn.primitive.name in PRODUCTS)
    (result,), definer = eqn.outvars, Definer(eqns, set(eqn.outvars))
    factors = definer.answer((_of_dot if eqn.primitive.name == "dot_general" else _of_convolution)(eqn))
    held, buffer, dims = held_as(result.aval.dtype), definer.buffer(result), shape(result)
    total, at = Expr.make("total", held), ix.axis("element", buffer.size)
    itself = Definition(buffer, tuple(at.axes), at, ix.load(buffer, at))
    definitions = [itself if var is result else definer.define(var) for var in outputs]
    definitions.sort(key=lambda definition: buffer not in definition.reads)
    stored = _stores(definitions, buffer, ix.flatten(factors.result, dims), convert(total, result.aval.dtype))
    if stored is None:
        return None
    domain = tuple(axis for index in (*factors.result, *factors.terms) for axis, _ in index.terms)
    domain, roots = factored(domain, [convert(factors.left, held), convert(factors.right, held), *stored])
    loads = sorted((node for node in walk(roots[:2]) if node.op == "load"), key=lambda node: -node.attr.size)
    is_swapped = any(axis.name[0] == "l" and roots[2].stride(axis) == 1 for axis in domain)
    groups = []
    for role in "brlt" if is_swapped else "blrt":
        order = [node.args[0] for node in loads] if role == "t" else [roots[2]]
        axes, roots = joined(_slowest_first([axis for axis in domain if axis.name[0] == role], order), roots)
        groups.append(axes)
    batch, rows, columns, terms = groups
    left, right = roots[1::-1] if is_swapped else roots[:2]
    statement = functools.partial(Statement, axes=(*batch, *rows, *columns))
    stores = [statement(d.buffer, offset=roots[2 * n + 2], value=roots[2 * n + 3]) for n, d in enumerate(definitions)]
    return Product(batch, rows, columns, terms, left, right, total, stores), definer.buffer
