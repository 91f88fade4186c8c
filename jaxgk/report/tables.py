"""A report as plain text or as HTML. Whatever it holds stays text in both."""

import html
import pathlib
import sys
from collections.abc import Iterable
from typing import NamedTuple

from tabulate import tabulate

from jaxgk.options import size_as_text as size

ROWS_PRINTED = 12
ROWS_IN_HTML = 500
# No colours of its own, so that it suits any theme.
_STYLE = """<style>
.jaxgk table { border-collapse: collapse; table-layout: auto; margin: 0.5em 0; color: inherit; font: inherit }
.jaxgk th, .jaxgk td { padding: 0.2em 0.8em; text-align: left !important; border-bottom: 1px solid #8884 }
.jaxgk .rows { max-height: 24em; overflow: auto }
.jaxgk meter { width: 20em; max-width: 40vw }
</style>"""


class Table(NamedTuple):
    headers: tuple[str, ...]
    rows: list[tuple]

    def rendered(self, form: str, most: int) -> str:
        more = f"\n... and {len(self.rows) - most} more" if len(self.rows) > most else ""
        return tabulate(self.rows[:most], self.headers, form, disable_numparse=True) + more


def _place(line: str) -> str:
    file, _, number = line.rpartition(":")
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    cell = shell and shell.compile.format_code_name(file)
    return f"{cell[1] if cell else pathlib.PurePath(file).name}:{number}"


def brief(lines: Iterable[str | None]) -> str:
    """Some source lines, without their folders. A notebook's cell goes by its number."""
    places = [_place(line) for line in lines if line]
    return ", ".join(places[:2]) + (f" and {len(places) - 2} more" if len(places) > 2 else "")


def as_text(parts: Iterable[str | Table]) -> str:
    shown = (part for part in parts if isinstance(part, str) or part.rows)
    return "\n\n".join(part if isinstance(part, str) else part.rendered("simple", ROWS_PRINTED) for part in shown)


def as_html(parts: Iterable[str | Table], bars: dict[str, int]) -> str:
    """`bars` are sizes to draw to one scale, after the first part."""
    first, *rest = (
        f"<p>{html.escape(part)}</p>"
        if isinstance(part, str)
        else f'<div class="rows">{part.rendered("html", ROWS_IN_HTML)}</div>'
        for part in parts
        if isinstance(part, str) or part.rows
    )
    drawn = "".join(
        f'<div><meter value="{count}" max="{max(*bars.values(), 1)}"></meter> {size(count)} {html.escape(label)}</div>'
        for label, count in bars.items()
    )
    return f'<div class="jaxgk">{_STYLE}{first}{drawn}{"".join(rest)}</div>'
