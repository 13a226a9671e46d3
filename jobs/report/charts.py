"""The report's plots, each as an image that can stand inside a page."""

import base64
import io
import itertools
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from numpy.typing import NDArray

from vitrail.jobs.output import wording
from vitrail.jobs.report.naming import grouped
from vitrail.jobs.report.results import ComparedModel, Result
from vitrail.jobs.report.tables import scientific, short_number
from vitrail.jobs.stages import KINDS
from vitrail.model.families import FAMILIES

# Okabe and Ito's colours, which readers with colour blindness can tell apart, and three of Paul Tol's.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#222222", "#882255", "#999933", "#888888")
_MARKERS = "osD^vP*Xph"
_BEST: dict[str, Any] = {"marker": "*", "markersize": 11, "linestyle": "", "zorder": 3}
_MOST_POINTS = 300
_MOST_TILES = 7  # along a side: more are too small to read
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # names are text, dollar signs and all
    "svg.hashsalt": "vitrail",  # the same results give the same bytes
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.axisbelow": True,
    "grid.color": "#e8e8e8",
    "lines.linewidth": 1.4,
    "legend.frameon": False,
    "legend.fontsize": 8.5,
}


@dataclass(frozen=True)
class Picture:
    """A rendered plot and its caption."""

    caption: str
    source: str  # a data: URL


@dataclass(frozen=True)
class Curve:
    """One metric of one trial over its steps, with the step whose weights were kept."""

    points: Mapping[int, float]  # by step
    best_step: int | None = None


@contextmanager
def _canvas(height: float = 3.2, width: float = 5.0) -> Iterator[tuple[Figure, Axes]]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((width, height), layout="constrained")
        yield figure, figure.add_subplot()


def _picture(figure: Figure, caption: str) -> Picture:
    file = io.BytesIO()
    figure.savefig(file, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return Picture(caption, "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode())


def _legend(figure: Figure, entries: Mapping[str, Line2D]) -> None:
    """Put a legend below the axes, and make the figure taller to hold it."""
    labels = [textwrap.fill(label, 72, max_lines=2, placeholder=" \N{HORIZONTAL ELLIPSIS}") for label in entries]
    columns = max(1, min(len(labels), 76 // (8 + max(map(len, labels)))))
    text_lines = sum(1 + text.count("\n") for text in labels)
    figure.set_figheight(figure.get_figheight() + 0.19 * math.ceil(text_lines / columns))
    figure.legend(list(entries.values()), labels, loc="outside lower center", ncols=columns)


def curves(caption: str, by_label: Mapping[str, Sequence[Curve]], quantity: str) -> Picture:
    """Plot `quantity` against the step, with a colour for each label and a curve for each of its seeds."""
    with _canvas() as (figure, axes):
        lines, best_steps = {}, set()
        dashes = itertools.cycle(("-", "--", ":", "-.") if "%" in quantity else "-")  # scores often coincide
        for colour, dash, (label, seeds) in zip(COLOURS, dashes, by_label.items(), strict=False):
            for curve in seeds:
                parts = np.array_split(np.array(list(curve.points.items())), min(len(curve.points), _MOST_POINTS))
                steps, values = np.array([part.mean(0) for part in parts]).T
                line_format = f"{dash}o" if len(steps) < 20 else dash
                (lines[label],) = axes.plot(steps, values, line_format, color=colour, markersize=3)
                step = curve.best_step
                if step is not None and step in curve.points:
                    best_steps.add(step)
                    axes.plot(step, curve.points[step], color=colour, **_BEST)
        lines = {label: line for label, line in lines.items() if label}
        if best_steps:
            where = f"step {min(best_steps):,}" if len(best_steps) == 1 else "best step"
            lines[f"the weights kept ({where})"] = Line2D([], [], color="#222222", **_BEST)
        low, high = axes.dataLim.intervaly
        if "%" not in quantity and low > 0 and high > 30 * low:
            _log_scale(axes, "y", "{:g}".format)
        axes.xaxis.set_major_locator(MaxNLocator(7, integer=True, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: short_number(step)))
        axes.set(xlabel="Step", ylabel=quantity, xlim=(0, None))
        axes.grid()
        if lines:
            _legend(figure, lines)
        return _picture(figure, caption)


def _log_scale(axes: Axes, which: str, show: Callable[[float], str]) -> None:
    axes.set(**{f"{which}scale": "log"})
    axis, (low, high) = (axes.xaxis, axes.get_xlim()) if which == "x" else (axes.yaxis, axes.get_ylim())
    multiples: tuple[int, ...]
    if high > 2000 * low:
        multiples = (1,)
    elif high > 50 * low:
        multiples = (1, 3)
    else:
        multiples = (1, 2, 5)
    axis.set_major_locator(LogLocator(subs=multiples) if high > 6 * low else MaxNLocator(5, steps=[1, 2, 5, 10]))
    axis.set_major_formatter(FuncFormatter(lambda value, _: show(value)))
    axis.set_minor_formatter(NullFormatter())


@dataclass(frozen=True)
class CostAxis:
    """A measure of pretraining cost that accuracy is plotted against: `of` reads it and `show` formats it."""

    label: str
    of: Callable[[ComparedModel], float | None]
    show: Callable[[float], str]


IMAGES = CostAxis("Images in the pretraining set", lambda model: model.images, short_number)
FLOPS = CostAxis("Pretraining FLOPs", lambda model: model.flops, scientific)
HOURS = CostAxis("Pretraining device-hours", lambda model: model.device_hours, "{:g}".format)


def frontier(cost: CostAxis, results: Sequence[Result]) -> NDArray[np.float64]:
    """Return the cost and accuracy of the best result at each cost, as [points, 2].

    On the axis of hours, results are grouped by their FLOPs: equal FLOPs count as equal hours.
    """
    budget = FLOPS if cost is HOURS else cost
    best = (max(same_cost, key=lambda r: r.mean) for same_cost in grouped(results, lambda r: budget.of(r.model)))
    return np.array(sorted((cost.of(result.model) or 0, 100 * result.mean) for result in best))


def accuracy_against(cost: CostAxis, results: Sequence[Result], models: Sequence[ComparedModel]) -> Picture:
    """Plot one dataset's accuracies against the cost of pretraining.

    A colour is a family and a marker is a network. A line joins a network's best result at each cost.
    """
    markers = {
        network: _MARKERS[i % len(_MARKERS)]
        for family in grouped(models, lambda model: model.family)
        for i, network in enumerate(dict.fromkeys(model.network for model in family))
    }
    with _canvas() as (figure, axes):
        lines = {}
        for series in grouped((r for r in results if cost.of(r.model)), lambda result: result.model.network):
            model = series[0].model
            colour, marker = COLOURS[list(FAMILIES).index(model.family)], markers[model.network]
            x, y, spread = np.array([(cost.of(r.model), 100 * r.mean, 100 * (r.deviation or 0)) for r in series]).T
            axes.errorbar(x, y, spread if spread.any() else None, color=colour, marker=marker, linestyle="", capsize=2)
            axes.plot(*frontier(cost, series).T, color=colour)
            family = FAMILIES[model.family].title
            label = model.network if model.network.startswith(family) else f"{model.network} ({family})"
            lines[label] = Line2D([], [], color=colour, marker=marker)
        _log_scale(axes, "x", cost.show)
        first = results[0]
        axes.set(xlabel=cost.label, ylabel=f"{wording.title(first.metric).capitalize()} accuracy (%)")
        axes.grid()
        _legend(figure, lines)
        return _picture(figure, f"{first.dataset}: {KINDS[first.kind].title.lower()}, {wording.title(first.metric)}")


def _mosaic(tiles: NDArray[np.float32], fill: float) -> NDArray[np.float32]:
    """Join tiles [rows, columns, side, side, channels] into one image [height, width, channels], with gaps."""
    zoom = math.ceil(12 / tiles.shape[2])  # so that a gap of one pixel is thin
    tiles = tiles.repeat(zoom, 2).repeat(zoom, 3)
    padded = np.pad(tiles, [(0, 0), (0, 0), (0, 1), (0, 1), (0, 0)], constant_values=fill)
    rows, columns, high, wide, channels = padded.shape
    return padded.transpose(0, 2, 1, 3, 4).reshape(rows * high, columns * wide, channels)[:-1, :-1]


def position_grid(similarity: NDArray[np.float32]) -> Picture:
    """Plot the cosine similarities [rows, columns, rows, columns] between the patches' position embeddings."""
    rows, columns = (np.linspace(0, n - 1, min(n, _MOST_TILES)).round().astype(int) for n in similarity.shape[:2])
    with _canvas(3.1, 3.6) as (figure, axes):
        mosaic = _mosaic(similarity[rows][:, columns, ..., None], np.nan)[..., 0]
        edges = (0.5, len(columns) + 0.5, len(rows) + 0.5, 0.5)
        image = axes.imshow(mosaic, vmin=-1, vmax=1, extent=edges, interpolation="none")
        figure.colorbar(image, label="Cosine similarity", shrink=0.75, ticks=[-1, 0, 1])
        axes.set(xlabel="Patch column", ylabel="Patch row", frame_on=False)
        for axis, shown in ((axes.xaxis, columns), (axes.yaxis, rows)):
            axis.set_ticks(range(1, len(shown) + 1), [str(place + 1) for place in shown])
        return _picture(figure, "Position embeddings: each tile compares one patch's with every patch's")


def filter_grid(components: NDArray[np.float32]) -> Picture:
    """Plot the principal components [count, side, side, 3] of the patch embedding's filters."""
    count, columns = len(components), min(len(components), 6)
    tiles = np.ones((math.ceil(count / columns) * columns, *components.shape[1:]), np.float32)
    tiles[:count] = 0.5 + components / (2 * np.abs(components).max((1, 2, 3), keepdims=True))
    with _canvas(3.1, 3.6) as (figure, axes):
        axes.imshow(_mosaic(tiles.reshape(-1, columns, *tiles.shape[1:]), 1), interpolation="none")
        axes.set_axis_off()
        return _picture(figure, f"Patch filters: their first {count} principal components")


def attention_by_depth(distances: NDArray[np.float32], dataset: str, images: int) -> Picture:
    """Plot the mean attention distances [depth, heads], in pixels, against the block."""
    depth, heads = distances.shape
    with _canvas(3.1, 3.6) as (figure, axes):
        axes.scatter(np.arange(1, depth + 1).repeat(heads), distances.ravel(), 16, COLOURS[0], alpha=0.6, linewidths=0)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        axes.set(xlabel="Block", ylabel="Mean attention distance (pixels)", xlim=(0.5, depth + 0.5))
        axes.set_ylim(0, 1.1 * distances.max() or 1)
        axes.grid()
        return _picture(figure, f"Attention distance: a dot for each head, on {images} images of {dataset}")
