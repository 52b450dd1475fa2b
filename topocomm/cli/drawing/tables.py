"""Tables and lists, which rich lays out."""

import re
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, ConsoleOptions, RenderableType
from rich.measure import Measurement
from rich.table import Column, Table
from rich.text import Text

_FIGURE = re.compile(r"[-+]?\d[\d.,]*(?:x +\d+%|[x%]| [um]?s| (?:[KMGT]i)?B| GB/s| to [\d.]+)?|-?")
_GAP = 2
# Text is hard to read in a narrower column. A longer word is split, rather than given a block of its own.
_LEAST_TEXT_WIDTH, _LONGEST_WHOLE_WORD = 14, 28


class Blocks:
    """A table that continues below if it is too wide, where rich would cut figures. Its first column names the rows."""

    def __init__(self, headings: Sequence[str], rows: Iterable[Sequence[str | Text]], right: bool = False) -> None:
        self._headings, self._rows = headings, [[Text.assemble(cell) for cell in row] for row in rows]
        self._is_figures = [
            (right and at > 0) or all(_FIGURE.fullmatch(row[at].plain) for row in self._rows)
            for at in range(len(headings))
        ]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        least = [self._least_width(at, console, options) for at in range(len(self._headings))]
        blocks = [[0]]
        for at in range(1, len(least)):
            if blocks[-1][1:] and sum(least[each] + _GAP for each in blocks[-1]) + least[at] > options.max_width:
                blocks.append([0])
            blocks[-1].append(at)
        for block in blocks:
            yield from [""] * (block is not blocks[0])
            table = Table(*(self._column(at) for at in block), box=None, pad_edge=False)
            for row in self._rows:
                table.add_row(*(row[at] for at in block))
            yield table

    def _least_width(self, at: int, console: Console, options: ConsoleOptions) -> int:
        cells = [Measurement.get(console, options, row[at]) for row in self._rows]
        word, whole = map(max, zip((0, 0), *cells, strict=True))
        if not self._is_figures[at]:
            whole = min(whole, max(word, _LEAST_TEXT_WIDTH), _LONGEST_WHOLE_WORD)
        return max(whole, len(self._headings[at]))

    def _column(self, at: int) -> Column:
        heading, is_figures = Text(self._headings[at]), self._is_figures[at]
        return Column(heading, justify="right" if is_figures else "left", overflow="fold", no_wrap=is_figures)


def bullets(lines: Iterable[str], mark: str = "  - ") -> Table:
    table = Table.grid(Column(no_wrap=True), Column(overflow="fold"))
    for line in lines:
        table.add_row(Text(mark), Text(line))
    return table
