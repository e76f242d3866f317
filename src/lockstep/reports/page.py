"""The blocks that a page is made of, and the HTML for them. All text is escaped here, and nowhere before."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from lockstep.controlling import printable

MARK = '<meta name="generator" content="Lockstep report">'


@dataclass
class Label:
    """The name of a run or of a line."""

    text: str
    colour: str | None = None


@dataclass
class Cell:
    """An entry of a table that is more than plain text."""

    text: str
    style: str
    """A class of page.html."""
    more: str = ""
    """Shown on a click."""


@dataclass
class Shares:
    """A bar whose parts are named by the classes of page.html, in percent."""

    parts: dict[str, float]


@dataclass
class Table:
    """With `anchors`, each row is the target of a link."""

    header: Sequence[str | Cell]
    rows: Sequence[Sequence[str | Label | Cell | Shares]]
    anchors: Sequence[str] = ()


@dataclass
class Chart:
    """A drawing under a title."""

    title: str
    svg: Markup
    remark: str = ""


@dataclass
class Charts:
    """Side by side, below one legend."""

    charts: Sequence[Chart]
    legend: Sequence[Label] = ()


@dataclass
class Tiles:
    """The headline figures, by name."""

    figures: dict[str, str]


@dataclass
class Note:
    """A paragraph. Its `style` is a class of page.html."""

    text: str
    style: str = "note"


@dataclass
class Folded:
    """A table that opens on a click."""

    title: str
    table: Table


Block = Table | Charts | Tiles | Note | Folded


@dataclass
class Part:
    """What a page says about some runs, or about one sweep."""

    title: str
    subtitle: str
    lead: list[Block]
    sections: dict[str, list[Block]] = field(default_factory=dict)


def render(parts: Sequence[Part]) -> str:
    """The whole page."""
    environment = jinja2.Environment(
        autoescape=True, finalize=_visible, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["kind"] = lambda value: type(value).__name__
    template = environment.from_string((resources.files("lockstep.reports") / "page.html").read_text("utf-8"))
    return template.render(parts=parts, mark=Markup(MARK), written=moment(time.time()))


def moment(seconds: float) -> str:
    """A Unix time, for readers in any zone."""
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))


def _visible(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
