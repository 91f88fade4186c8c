"""The rewritten program, a step to a line, with an arc for each value that passes between two."""

import math
from typing import Any

from matplotlib import pyplot
from matplotlib.lines import Line2D
from matplotlib.patches import Arc, Rectangle

from jaxgk.graph.program import Program
from jaxgk.options import size_as_text as size
from jaxgk.report.outline import MAX_STEPS, outline
from jaxgk.report.plots import BLUE, GREEN, GREY, ORANGE, PINK

_LOOKS = {"kernel": ("s", BLUE, "our kernel"), "xla": ("o", GREY, "left to XLA"), "loop": ("D", PINK, "loop or branch")}
LINE_INCHES = 0.2
ARCS, INDENT, RESULT, SOURCE, NOTE, RIGHT = 14, 1.5, 42, 58, 71, 85  # across the page


def _key(axes: Any) -> None:
    handles = [Line2D([], [], marker=m, color=c, linestyle="", label=label) for m, c, label in _LOOKS.values()]
    handles += [
        Line2D([], [], marker="+", color=GREEN, linestyle="", markeredgewidth=2, label="accumulator"),
        Line2D([], [], color=GREY, linewidth=2, label="stored value, wider if larger"),
        Line2D([], [], color=ORANGE, linestyle="--", label="recomputed"),
    ]
    axes.legend(handles=handles, ncols=6, frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(0, 0))


def draw(name: str, program: Program, axes: Any) -> Any:
    found = outline(program)
    steps, edges = found.steps[:MAX_STEPS], {edge for edge in found.edges if edge.user < MAX_STEPS}
    axes = axes or pyplot.figure(figsize=(10, 1 + LINE_INCHES * (len(steps) + 1)), layout="constrained").subplots()
    largest = max((edge.bytes for edge in edges), default=0) or 1
    for source, user, count, is_recomputed in sorted(edges):
        reach = ARCS * math.tanh(math.sqrt(user - source) / 7) * (1.1 if is_recomputed else 1)
        look: dict[str, Any] = {"color": GREY, "alpha": 0.7, "linewidth": 0.5 + 2.5 * math.sqrt(count / largest)}
        look = {"color": ORANGE, "linestyle": "--", "linewidth": 1} if is_recomputed else look
        centre = INDENT * steps[user].depth, (source + user) / 2
        axes.add_patch(Arc(centre, 2 * reach, user - source, theta1=90, theta2=270, **look))

    def write(x: float, y: int, text: str, **look: Any) -> None:
        axes.text(x, y, text, fontsize=8, va="center", parse_math=False, clip_on=True, **look)

    for y, step in enumerate(steps):
        x, (marker, color, _) = INDENT * step.depth, _LOOKS[step.kind]
        inside = next((n for n, later in enumerate(steps[y + 1 :]) if later.depth <= step.depth), len(steps) - y - 1)
        if step.kind == "loop":
            axes.add_patch(Rectangle((x - 0.7, y - 0.45), RIGHT - x, inside + 0.9, color=PINK, alpha=0.12, linewidth=0))
        axes.plot(x, y, marker, color=color, markersize=6)
        write(x + 1.2, y, f"{y + 1}  {step.name[:54]}")
        write(RESULT, y, step.result)
        write(SOURCE, y, step.source[-22:])
        if step.accumulators:
            axes.plot(NOTE, y, "+", color=GREEN, markeredgewidth=2)
            write(NOTE + 1, y, str(step.accumulators), color=GREEN)
        if step.recomputed:
            write(NOTE + 4, y, f"recomputes {step.recomputed}", color=ORANGE)
    for x, heading in ((1.2, "step (equations in it)"), (RESULT, "largest result"), (SOURCE, "source")):
        write(x, -1, heading, fontweight="bold")
    title = f"{name} as rewritten"
    title += f", without the steps on arrays under {size(found.least)}" * found.has_hidden
    title += f", the first {len(steps)} of {len(found.steps)} steps" * (len(steps) < len(found.steps))
    axes.set_title(title, loc="left", parse_math=False)
    axes.set(xlim=(-1.15 * ARCS, RIGHT), ylim=(len(steps) - 0.3, -1.7))
    axes.set_axis_off()
    _key(axes)
    return axes
