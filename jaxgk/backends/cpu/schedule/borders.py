"""`u.at[1:-1, 1:-1].set(f(u))` starts from a copy of `u`, of which only the border lasts."""

from jaxgk.loops import index as ix
from jaxgk.loops.expr import TRUE
from jaxgk.loops.index import Index, points
from jaxgk.loops.plan import Plan, Sweep
from jaxgk.loops.statement import Statement
from jaxgk.loops.tree import Block, Copy, Node

LEAST_BYTES = 8192  # a shorter copy is quicker than its pieces


def _gaps(box: Index, size: int) -> list[Index] | None:
    """The offsets in a buffer that an offset leaves out, if that goes through nested ranges."""
    gaps, span, terms = [], 1, box.terms
    for level, (axis, stride) in reversed(list(enumerate(terms))):
        if stride < span or (span == 1 < stride):
            return None
        if stride > span:
            between = ix.axis("between", axis.extent - 1) * stride + ix.axis("gap", stride - span)
            gaps.append(ix.affine(terms[:level], box.shift + span) + between)
        span += stride * (axis.extent - 1)
    ends = (0, box.shift), (box.shift + span, size)
    return gaps + [ix.axis("gap", stop - start) + start for start, stop in ends if stop > start]


def still_needed(copy: Copy, following: Node) -> list[Node] | None:
    """The parts of a copy that the next node does not overwrite, if those are few."""
    is_sweep = isinstance(following, Plan) and isinstance(following.body, Sweep)
    statements = following.body.statements if is_sweep else following.stage if isinstance(following, Block) else ()
    writers = [statement for statement in statements if statement.buffer == copy.to]
    if len(writers) != 1 or copy.to.nbytes < LEAST_BYTES or any(copy.to in s.reads for s in statements):
        return None
    (update,), box = writers, writers[0].offset
    is_box = {atom for atom, _ in box.terms} == set(update.axes) and 4 * points(update.axes) >= 3 * copy.to.size
    gaps = _gaps(box, copy.to.size) if is_box and update.combine == "set" and update.guard is TRUE else None
    if gaps is None:
        return None
    return [Block([Statement(copy.to, tuple(a for a, _ in at.terms), at, ix.load(copy.source, at))]) for at in gaps]
