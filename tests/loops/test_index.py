import hypothesis
import numpy as np
from hypothesis import strategies as st

from jaxgk.graph.merge_graph import MergeGraph
from jaxgk.loops import index as ix

AXES = ix.axes_of((6, 4, 10))
GRID = dict(zip(AXES, np.indices((6, 4, 10)), strict=True))
QUICK = hypothesis.settings(max_examples=300, derandomize=True, deadline=None, database=None)


def values(index):
    if index.op == "axis":
        return GRID[index]
    if index.op == "affine":
        return sum((values(atom) * factor for atom, factor in index.terms), np.full((6, 4, 10), index.shift))
    return (np.floor_divide if index.op == "quotient" else np.mod)(values(index.args[0]), index.attr)


def combined(parts):
    pair, number = st.tuples(parts, parts), st.integers(1, 24)
    return st.one_of(
        pair.map(lambda p: (p[0][0] + p[1][0], p[0][1] + p[1][1])),
        st.tuples(parts, st.integers(-40, 40)).map(lambda p: (p[0][0] * p[1], p[0][1] * p[1])),
        st.tuples(parts, st.integers(-40, 40)).map(lambda p: (p[0][0] + p[1], p[0][1] + p[1])),
        st.tuples(parts, number).map(lambda p: (p[0][0] // p[1], p[0][1] // p[1])),
        st.tuples(parts, number).map(lambda p: (p[0][0] % p[1], p[0][1] % p[1])),
    )


@QUICK
@hypothesis.given(
    st.recursive(
        st.sampled_from([*GRID.items(), (ix.flatten(AXES, (6, 4, 10)), np.arange(240).reshape(6, 4, 10))]), combined
    )
)
def test_simplification_keeps_values_and_bounds(pair):
    index, expected = pair
    np.testing.assert_array_equal(values(index), expected)
    assert index.low <= expected.min() and expected.max() <= index.high


def test_reshape_and_its_inverse_cancel():
    flat = ix.flatten(AXES, (6, 4, 10))
    assert ix.unflatten(flat, (6, 4, 10)) == AXES
    assert ix.flatten(ix.unflatten(flat, (5, 3, 16)), (5, 3, 16)) is flat


@QUICK
@hypothesis.given(st.integers(0, 2**32))
def test_contraction_refuses_exactly_the_merges_that_make_a_cycle(seed):
    rng, count = np.random.default_rng(seed), 12
    edges = np.tril(rng.random((count, count)) < 0.2, -1)
    graph = MergeGraph([np.flatnonzero(row).tolist() for row in edges])
    for first, second in rng.integers(0, count, (15, 2)).tolist():
        roots = [graph.find(node) for node in range(count)]
        member = np.eye(count)[[roots[first] if root == roots[second] else root for root in roots]]
        between = (member.T @ edges @ member > 0) & ~np.eye(count, dtype=bool)
        has_cycle = np.linalg.matrix_power(between.astype(float), count).any()
        assert (graph.merge(first, second) is None) == has_cycle
