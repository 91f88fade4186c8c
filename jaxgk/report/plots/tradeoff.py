"""Measured time against measured memory."""

from typing import Any

from matplotlib import pyplot, ticker

from jaxgk.report.plots import BLUE, GREEN, GREY, MIB, ORANGE, PINK, SKY

_MARKERS = "s^vDP<>X"


def draw(name: str, measurements: dict[str, Any], axes: Any) -> Any:
    axes = axes or pyplot.figure(figsize=(7, 4), layout="constrained").subplots()
    points = {label: (max(m.peak_bytes / MIB, 1), m.seconds * 1e3) for label, m in measurements.items()}
    ours = sorted(point for label, point in points.items() if label != "jax.jit")
    axes.plot(*zip(*ours, strict=True), color=GREY, linewidth=1)
    for number, (label, point) in enumerate(points.items()):
        color = {"jax.jit": ORANGE, "jaxgk": BLUE}.get(label) or (GREEN, PINK, SKY)[number % 3]
        marker = "o" if label in ("jax.jit", "jaxgk") else _MARKERS[number % len(_MARKERS)]
        axes.plot(*point, marker, color=color, markersize=9, alpha=0.85, label=label)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    memories, times = zip(*points.values(), strict=True)
    axes.set(xlim=(min(memories) / 2, max(memories) * 2), ylim=(0, max(times) * 1.15))
    axes.set(xlabel="measured working memory, MiB (at least 1)", ylabel="measured time, ms")
    axes.set_title(name, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
    return axes
