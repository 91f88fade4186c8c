"""Predicted working memory along a program, with the buffers at its peak coloured by their source line."""

from collections import Counter
from typing import Any

import numpy as np
from matplotlib import pyplot

from jaxgk import compat
from jaxgk.graph import liveness
from jaxgk.graph.kernel import maker
from jaxgk.graph.liveness import Owned
from jaxgk.graph.program import Program, bodies
from jaxgk.ops.atoms import nbytes
from jaxgk.options import size_as_text as size
from jaxgk.report.plots import BLUE, GREEN, GREY, MIB, ORANGE, PINK, SKY
from jaxgk.report.tables import brief

LINES = 5  # that each panel names
_COLOURS = (BLUE, ORANGE, GREEN, PINK, SKY, "#d6c21a", "#d1452b", "#8a63d2", "#8fc96b", "#9c6b44")
Span = tuple[int, int, int, str]  # from one step up to another, the bytes, and where they are from


def _spans(program: Program, owned: Owned, start: int) -> tuple[list[Span], int]:
    """The temporaries, with each body once in the place of its equation, and the step after the last."""
    spans: list[Span] = []
    steps = [start]
    for eqn in program.eqns:
        step = steps[-1]
        for body in bodies(eqn):
            inner, step = _spans(body, liveness.carried(eqn, body), step)
            spans += inner
        spans.append((step, step + 1, liveness.workspace(eqn), "scratch"))
        steps.append(max(step, steps[-1] + 1))
    for var, eqn, first, last in liveness.temporaries(program, owned):
        line = brief([compat.source_line(maker(var, eqn))]) or "no source line"
        spans.append((steps[first], steps[last + 1], nbytes(var), line))
    return spans, steps[-1]


def _held(spans: list[Span], steps: int) -> np.ndarray:
    changes = np.zeros(steps + 2)
    for first, stop, count, _ in spans:
        changes[first] += count
        changes[stop] -= count
    return changes.cumsum()[:-1]


def _panel(axes: Any, title: str, program: Program, owned: Owned, colours: dict[str, str]) -> float:
    spans, steps = _spans(program, owned, 0)
    total, at_peak = _held(spans, steps), Counter[str]()
    peak = int(total.argmax())
    for first, stop, count, line in spans:
        at_peak[line] += count * (first <= peak < stop)
    largest = {line: count for line, count in at_peak.most_common(LINES) if count > total[peak] / 100}
    for line in largest:
        colours.setdefault(line, _COLOURS[len(colours)])
    layers = [_held([span for span in spans if span[3] == line], steps) for line in largest]
    areas = axes.stackplot(
        range(steps + 1),
        np.stack([*layers, total - sum(layers)]) / MIB,
        colors=[*map(colours.get, largest), GREY],
        step="post",
        linewidth=0,
    )
    axes.axvline(peak + 0.5, color=pyplot.rcParams["text.color"], linestyle=":", linewidth=1)
    labels = [*(f"{line}: {size(count)}" for line, count in largest.items()), "other lines"]
    legend = axes.legend(areas, labels, title="at the peak", frameon=False, loc="upper left", bbox_to_anchor=(1, 1.05))
    for text in legend.get_texts():
        text.set_parse_math(False)
    axes.set(xlim=(0, max(steps, 1)), ylim=(0, None), ylabel="predicted MiB")
    axes.set_title(f"{title}: predicted peak {size(int(total[peak]))}", loc="left", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    return total[peak] / MIB


def draw(name: str, before: Program, after: Program, owned: Owned, axes: Any) -> Any:
    if axes is None:
        axes = pyplot.figure(figsize=(9, 5.5), layout="constrained").subplots(2)
    colours: dict[str, str] = {}
    _panel(axes[0], f"{name} as written", before, {}, colours)
    rewritten = _panel(axes[1], "As rewritten", after, owned, colours)
    # The panels have scales of their own, and this line relates them.
    line = axes[0].axhline(rewritten, color=pyplot.rcParams["text.color"], linestyle="--", linewidth=1)
    backing = {"facecolor": axes[0].get_facecolor(), "alpha": 0.8, "linewidth": 0, "pad": 1}
    axes[0].annotate("peak as rewritten", (1, 1), (-4, 4), line, "offset points", ha="right", bbox=backing)
    axes[1].set_xlabel("equations, in order, with each loop's body once")
    return axes
