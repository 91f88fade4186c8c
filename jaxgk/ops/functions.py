"""The functions that a CPU kernel writes out in basic operations."""

from collections.abc import Callable, Iterable

from jaxgk.loops.expr import Expr, rewrite
from jaxgk.ops import elementary, gamma

EXPANSIONS: dict[str, Callable[..., Expr]] = elementary.EXPANSIONS | {"lgamma": gamma.lgamma, "digamma": gamma.digamma}
# What a `rarely` computes. Its other names are the C library's.
RARE_PATHS = {"lgamma": gamma.reflected_lgamma, "digamma": gamma.reflected_digamma}


def expand(roots: Iterable[Expr]) -> list[Expr]:
    """The same expressions with every such function written out."""
    return rewrite(roots, lambda node: EXPANSIONS[node.op](*node.args) if node.op in EXPANSIONS else node)
