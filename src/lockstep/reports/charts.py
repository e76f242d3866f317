"""Charts, drawn by matplotlib as SVG that stands inside the page."""

import io
import re
import uuid
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from markupsafe import Markup
from matplotlib import style, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from rich.cells import cell_len

from lockstep.controlling import printable
from lockstep.reports.curves import drawable
from lockstep.reports.page import Chart

COLOURS = ("#3b7ddd", "#ee8420", "#22a07a", "#9467d6", "#e0609a", "#1fb0c9", "#a8a020", "#9c6b4e")
GREY, RED, GOLD = "#98a2b3", "#e0443e", "#eab000"
_WIDTH, _HEIGHT, _FONT_SIZE = 380, 220, 10
_MOST_TICKS, _SLANT = 20, 50
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": _FONT_SIZE,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.xmargin": 0.03,
    "axes.ymargin": 0.08,
    "grid.color": GREY,
    "grid.alpha": 0.25,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "xtick.major.pad": 5,
    # The curves are thinned already, in a way that keeps their spikes.
    "path.simplify": False,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
}


class Line(NamedTuple):
    """It shows its `name` under the pointer, and leads to `anchor` on a click. With no colour it is background."""

    x: np.ndarray
    y: np.ndarray
    colour: str | None
    name: str
    anchor: str = ""
    trend: np.ndarray | None = None


class Point(NamedTuple):
    """A trial. Its `kind` is "best", "finished" or "partial", and its `y` is NaN if it has failed."""

    x: float
    y: float
    kind: str
    name: str
    anchor: str


class Scale(NamedTuple):
    """Of a field. With `labels`, x is an index into them."""

    is_log: bool = False
    labels: Sequence[str] = ()


def lines(title: str, given: Sequence[Line], x_name: str, marks: Sequence[tuple[int, int]] = ()) -> Chart:
    """`marks` are ranges of x to shade; one with no width is a dashed line."""
    links: dict[str, Line | Point] = {}
    with _axes() as axes:
        background = [line for line in given if not line.colour]
        traces = [np.column_stack([line.x, np.where(drawable(line.y), line.y, np.nan)]) for line in background]
        urls = [_link(links, line) for line in background]
        axes.add_collection(LineCollection(traces, colors=GREY, alpha=0.45, linewidths=0.8, urls=urls))
        for line in reversed(given):
            good, url = drawable(line.y), _link(links, line)
            if line.colour:
                y = np.where(good, line.y, np.nan)
                if line.trend is not None:
                    axes.plot(line.x, y, color=line.colour, linewidth=1, alpha=0.4, zorder=1.9, url=url)
                    y = line.trend
                axes.plot(line.x, y, color=line.colour, linewidth=1.5 if len(y) < 200 else 1.1, url=url)
            around = np.pad(good, 1)
            dots = good if line.colour and len(good) <= 30 else good & ~around[:-2] & ~around[2:]
            if dots.any():
                look: dict[str, Any] = {"color": line.colour or GREY, "markersize": 3.5, "markeredgewidth": 0}
                axes.plot(line.x[dots], line.y[dots], "o", url=url, **look)
        for first, last in marks:
            if first == last:
                axes.axvline(first, color=GREY, linestyle=(0, (3, 3)), linewidth=1, zorder=1)
            else:
                axes.axvspan(first, last, color=RED, alpha=0.1, linewidth=0)
        remarks = _mark_undrawable(axes, np.unique(np.concatenate([line.x[~drawable(line.y)] for line in given])))
        remarks += _scale_y(axes, np.concatenate([line.y for line in given]))
        remarks += ["mean and extremes"] * any(line.colour and line.trend is not None for line in given)
        _number(axes.xaxis, False, is_whole=x_name == "step")
        axes.set_xlabel(x_name)
        return Chart(title, _svg(axes, title, links), ", ".join(remarks))


def scatter(title: str, points: Sequence[Point], scale: Scale, is_higher_better: bool) -> Chart:
    """The monitored metric against one field. Failed trials lie along the worse edge."""
    links: dict[str, Line | Point] = {}
    x, y = np.array([point.x for point in points], float), np.array([point.y for point in points], float)
    places = np.unique(x)
    if scale.labels:  # Spread out, so that trials of one category do not hide each other.
        x += 0.4 * ((np.arange(len(x)) * 0.618 + 0.5) % 1 - 0.5) * (len(x) > len(places))
    size = 30 if len(points) < 100 else 14
    looks: dict[str, dict[str, Any]] = {
        "partial": {"s": size, "color": GREY, "alpha": 0.7},
        "finished": {"s": size, "color": COLOURS[0], "alpha": 0.85},
        "best": {"s": 150, "color": GOLD, "marker": "*"},
    }
    with _axes() as axes:
        for kind, look in looks.items():
            rows = [i for i, point in enumerate(points) if point.kind == kind and drawable(y[i])]
            axes.scatter(x[rows], y[rows], linewidths=0, urls=[_link(links, points[i]) for i in rows], **look)
        urls = [_link(links, point) for point, good in zip(points, drawable(y), strict=True) if not good]
        remarks = _mark_undrawable(axes, x[~drawable(y)], "failed", urls, at_top=not is_higher_better)
        remarks += _scale_y(axes, y)
        if scale.labels:
            _categories(axes, scale.labels)
        else:
            axes.set_xscale("log" if scale.is_log else "linear")
            axes.margins(x=0.06)
            _number(axes.xaxis, scale.is_log, is_whole=bool(np.all(places % 1 == 0)))
            gaps = np.diff(np.log(places) if scale.is_log else places)
            if len(places) <= 6 and np.all(gaps > gaps.sum() / 8) and all(len(_tick(p)) <= 7 for p in places):
                axes.set_xticks(places)
            axes.set_xlabel("log scale" * scale.is_log)
        return Chart(title, _svg(axes, title, links), ", ".join(remarks))


@contextmanager
def _axes() -> Iterator[Axes]:
    """The user's own settings are set aside: `text.usetex` would hand names to TeX. Ids differ between charts."""
    with style.context(["default", {**_STYLE, "svg.hashsalt": uuid.uuid4().hex}]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not")  # The browser draws text.
        yield Figure((_WIDTH / 72, _HEIGHT / 72), dpi=72).add_axes((0, 0, 1, 1))


def _link(links: dict[str, Line | Point], target: Line | Point) -> str:
    links[url := f"#{len(links)}"] = target
    return url


def _mark_undrawable(
    axes: Axes, x: np.ndarray, what: str = "not finite", urls: Sequence[str] = (), at_top: bool = True
) -> list[str]:
    """Crosses along an edge."""
    if not len(x):
        return []
    edge = axes.get_xaxis_transform()
    axes.scatter(
        x,
        np.full(len(x), float(at_top)),
        22,
        RED,
        marker="x",
        linewidths=1.2,
        transform=edge,
        clip_on=False,
        urls=urls or None,
    )
    axes.update_datalim(np.column_stack([x, x]), updatey=False)
    return [f"\N{MULTIPLICATION SIGN} {what}"]


def _scale_y(axes: Axes, values: np.ndarray) -> list[str]:
    """Logarithmic where the highest values would otherwise flatten a quarter of all against the bottom."""
    values = values[drawable(values)]
    if not len(values):
        axes.set_yticks([])
        return []
    low, high = values.min(), values.max()
    is_log = bool(low > 1e-100 and high > 25 * np.quantile(values, 0.25, method="lower"))
    axes.set_yscale("log" if is_log else "linear")
    if high - low <= 1e-9 * abs(high):  # Rounding alone must not fill the chart.
        axes.set_ylim(low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1))
    _number(axes.yaxis, is_log)
    return ["log scale"] * is_log


def _number(axis: Axis, is_log: bool, is_whole: bool = False) -> None:
    assert axis.axes
    axis.axes.autoscale_view()
    low, high = axis.get_view_interval()
    bins = 8 if axis is axis.axes.yaxis else 6
    if is_log and high > 5 * low:
        axis.set_major_locator(ticker.LogLocator(subs=(1,) if high > 300 * low else (1, 3), numticks=6))
    else:
        axis.set_major_locator(ticker.MaxNLocator(bins, steps=[1, 2, 5, 10], integer=is_whole, min_n_ticks=1))
    axis.set_major_formatter(ticker.FuncFormatter(lambda value, _: _tick(value)))
    axis.set_minor_locator(ticker.NullLocator())


def _tick(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if max(size, 1e4) <= abs(value) < 1e12:
            return f"{value / size:.10g}{suffix}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value + 0:.10g}")


def _categories(axes: Axes, labels: Sequence[str]) -> None:
    places = range(0, len(labels), -(-len(labels) // _MOST_TICKS))
    texts = [printable(labels[place]).replace("\n", " ") for place in places]
    texts = [text if len(text) <= 22 else f"{text[:9]}\N{HORIZONTAL ELLIPSIS}{text[-12:]}" for text in texts]
    is_slanted = (max(map(_length, texts)) + 6) * len(texts) > _WIDTH - 60
    slant: dict[str, Any] = {"rotation": _SLANT, "ha": "right", "rotation_mode": "anchor"} if is_slanted else {}
    axes.set_xticks(places, texts, **slant)
    axes.set_xlim(-0.6, len(labels) - 0.4)


def _length(text: str) -> float:
    """In matplotlib's own font, which is wider than most but lacks the wide characters of East Asia."""
    measured, _, _ = text_to_path.get_text_width_height_descent(text, FontProperties(size=_FONT_SIZE), ismath=False)
    return max(measured, cell_len(text) * _FONT_SIZE * 0.55)


def _svg(axes: Axes, title: str, links: Mapping[str, Line | Point]) -> Markup:
    """The margins follow from the labels' lengths, since a layout engine would draw everything twice."""
    slanted = [_length(label.get_text()) for label in axes.get_xticklabels() if label.get_rotation()]
    left = 12 + max([20, *(_length(_tick(value)) for value in axes.get_yticks())])
    left = max([left, *(length * np.cos(np.radians(_SLANT)) - 12 * i for i, length in enumerate(slanted))])
    below = max([0, *(length * np.sin(np.radians(_SLANT)) - 20 for length in slanted)])
    bottom, height = 38 + below, _HEIGHT + below
    figure = axes.get_figure(root=True)
    assert figure
    figure.set_size_inches(_WIDTH / 72, height / 72)
    axes.set_position((left / _WIDTH, bottom / height, 1 - (left + 16) / _WIDTH, 1 - (bottom + 10) / height))
    figure.savefig(drawn := io.StringIO(), format="svg", transparent=True)

    root = ElementTree.fromstring(drawn.getvalue())
    root.attrib = {"viewBox": root.attrib["viewBox"], "role": "img", "aria-label": printable(title)}
    for element in list(root.iter()):
        element.tag, element.tail = element.tag.rpartition("}")[2], None
        element.attrib = {name.rpartition("}")[2]: value for name, value in element.attrib.items()}
        element[:] = [child for child in element if not child.tag.endswith(("}metadata", "}style"))]
        if element.tag != "text":
            element.text = None
        if element.tag == "g":
            element.attrib.pop("id", None)
        for name in element.attrib.keys() & {"d", "x", "y"}:
            element.set(name, " ".join(re.sub(r"(\.\d)\d+", r"\1", element.attrib[name]).split()))
        if element.tag == "a":
            target = links[element.attrib["href"]]
            element.attrib = {"href": f"#{target.anchor}"} if target.anchor else {}
            ElementTree.SubElement(element, "title").text = printable(target.name)
    return Markup(ElementTree.tostring(root, encoding="unicode"))
