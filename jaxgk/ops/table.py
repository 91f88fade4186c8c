"""What each primitive is. Passes ask here, and keep no lists of their own."""

import enum

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxgk.ops import accumulations, elementwise, rules


class Trait(enum.Flag):
    INDEXED = enum.auto()  # has an index rule, so kernels can hold it
    ELEMENTWISE = enum.auto()
    VIEW = enum.auto()  # computes nothing, and so is repeated wherever it is needed
    RESHAPE = enum.auto()  # keeps every element where it is in memory
    MOVE = enum.auto()  # each element of its result is an operand's, whatever their values
    SELECTION = enum.auto()  # each element of its result is an operand's, at most with another sign, type or rounding
    COMPARISON = enum.auto()
    EXACT = enum.auto()  # gives the same bits on every back end and in any order, for floats too
    REDUCTION = enum.auto()
    SCATTER = enum.auto()
    PRODUCT = enum.auto()  # a matrix product or a convolution
    CUMULATIVE = enum.auto()
    WINDOW = enum.auto()
    LAZY_IN_XLA = enum.auto()  # XLA folds it into what reads it, or reads through it at no cost
    FUSED_BY_XLA = enum.auto()  # XLA puts it in one loop with the elementwise work around it
    BY_COLUMNS = enum.auto()  # LAPACK takes it, after a transposition that XLA fuses with the work around
    CALLED_BY_XLA = enum.auto()  # XLA leaves it to a routine of its runtime, or to Python
    PLUMBING = enum.auto()  # ours, and computes nothing


_MOVES = {*rules.VIEWS - {"iota"}, "gather", "pad", "concatenate", "stack", "dynamic_slice"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_SELECTIONS = {
    *_MOVES,
    *(f"{kind}{how}" for kind in ("", "reduce_", "cum", "scatter-", "reduce_window_") for how in ("max", "min")),
    *("select_n", "clamp", "sort", "top_k", "scatter", "dynamic_update_slice", "after", "keep", "copy"),
    *("convert_element_type", "neg", "abs", "floor", "ceil", "round", "optimization_barrier"),
}
_CUMULATIVE = {"cumsum", "cumprod", "cummax", "cummin"}
_LAPACK = {"cholesky", "lu", "triangular_solve", "eig", "eigh", "svd", "geqrf", "householder_product", "schur"}
_HAVING = {
    Trait.INDEXED: {*rules.RULES, *accumulations.REDUCTIONS, *accumulations.SCATTERS},
    Trait.ELEMENTWISE: {*elementwise.ELEMENTWISE, *rules.ON_COMPLEX},
    Trait.VIEW: rules.VIEWS,
    Trait.RESHAPE: {"reshape", "squeeze"},
    Trait.MOVE: _MOVES,
    Trait.SELECTION: _SELECTIONS,
    Trait.COMPARISON: _COMPARISONS,
    Trait.EXACT: {
        *_SELECTIONS,
        "real",
        "imag",
        "complex",
        "conj",
        "iota",
        "sign",
        "bitcast_convert_type",
        "clear",
        "unfilled",
    },
    Trait.REDUCTION: accumulations.REDUCTIONS,
    Trait.SCATTER: accumulations.SCATTERS,
    Trait.PRODUCT: {"dot_general", "conv_general_dilated"},
    Trait.CUMULATIVE: {*_CUMULATIVE, "cumlogsumexp"},
    Trait.WINDOW: {
        *(f"reduce_window_{how}" for how in ("sum", "max", "min")),
        *("select_and_scatter_add", "select_and_gather_add"),
    },
    Trait.LAZY_IN_XLA: {"reshape", "squeeze", "broadcast_in_dim", "transpose", "iota"},
    Trait.FUSED_BY_XLA: {
        *(*rules.RULES, *elementwise.WITHOUT_EXPRESSION, *_CUMULATIVE),
        *("random_bits", "dynamic_update_slice", "reduce_window_sum"),
    },
    Trait.BY_COLUMNS: _LAPACK,
    Trait.CALLED_BY_XLA: {
        *_LAPACK,
        *(
            "qr",
            "ormqr",
            "tridiagonal_solve",
            "fft",
            "sort",
            "top_k",
            "ffi_call",
            "pure_callback",
            "conv_general_dilated",
        ),
    },
    Trait.PLUMBING: {"after", "unfilled", "clear"},
}


def named(traits: Trait) -> frozenset[str]:
    """The primitives that have any of some traits."""
    return frozenset().union(*(_HAVING[trait] for trait in traits))


INDEXED, ELEMENTWISE, VIEWS, RESHAPES = map(named, (Trait.INDEXED, Trait.ELEMENTWISE, Trait.VIEW, Trait.RESHAPE))
MOVES, SELECTIONS, COMPARISONS, EXACT = map(named, (Trait.MOVE, Trait.SELECTION, Trait.COMPARISON, Trait.EXACT))
PRODUCTS, CUMULATIVE, WINDOWS, PLUMBING = map(named, (Trait.PRODUCT, Trait.CUMULATIVE, Trait.WINDOW, Trait.PLUMBING))
LAZY_IN_XLA, FUSED_BY_XLA = map(named, (Trait.LAZY_IN_XLA, Trait.FUSED_BY_XLA))
CONTROL = frozenset({"scan", "while", "cond"})
BY_COLUMNS, CALLED_BY_XLA = map(named, (Trait.BY_COLUMNS, Trait.CALLED_BY_XLA))
ACCUMULATIONS = named(Trait.REDUCTION | Trait.SCATTER)


def is_inexact(dtype: np.dtype) -> bool:
    return jax.dtypes.issubdtype(dtype, np.inexact)


def rounds(eqn: JaxprEqn) -> bool:
    """Whether two ways of computing an equation can give different bits."""
    return eqn.primitive.name not in EXACT and any(is_inexact(var.aval.dtype) for var in eqn.outvars)
