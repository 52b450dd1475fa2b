"""Finds the rows of nvidia-smi's matrices in text, however it was pasted.

A row is a GPU's name and a run of labels, so nothing depends on headers, columns or what surrounds the matrix.
"""

import re
from dataclasses import dataclass, field

from topocomm.errors import TopologyError
from topocomm.topology.builder import check_gpu_count

_LINK = r"NV\d{1,3}|PIX|PXB|PHB|NODE|SYS|SOC|C2C"
_STATUS = r"OK|[CGT]?NS|DR|U"
_CELL = re.compile(rf"X|{_LINK}|{_STATUS}", re.IGNORECASE | re.ASCII)
_GAP = r"[\s|,;:\"'*`]"
# A legend defines the same labels, each followed by an equals sign.
_ROW = re.compile(
    rf"GPU ?(\d{{1,4}})((?:{_GAP}{{0,200}}+(?:{_CELL.pattern})(?![ \t]*=)){{1,400}})(?![a-z])", re.IGNORECASE | re.ASCII
)
_HEADER = re.compile(rf"(?:GPU ?\d{{1,4}}{_GAP}*+){{2,}}", re.IGNORECASE | re.ASCII)
_NIC_ROW = re.compile(rf"(?:{_GAP}+(?:{_LINK})){{2}}|(?:NIC|mlx\w+?)\d+{_GAP}+(?:{_LINK})", re.IGNORECASE | re.ASCII)
_TABLE_RULE = re.compile(r"--:? ?\| ?:?--")

# Colour escapes survive as they are, spelled out, or with their first byte lost.
_COLOUR = re.compile(r"\[[0-9;]{0,20}m")
_ESCAPE_SPELLINGS = ("\x1b", "^[", r"\x1b", r"\033", r"\u001b", "#033", "\u241b")
_BLANKS = (r"\t", "#011", "^I", "&nbsp;", "&#9;", *"Â\xa0\u2002\u2003\u2007\u2009\u202f\u3000│┃║→·“”\ufffd")
_INVISIBLE = "\u200b\u200e\u200f\u2060\xad"
_TAG = re.compile(r"</?(?:t[dhr]|b|i|u|br|span|code|strong)\b[^<>\n]{0,200}>", re.IGNORECASE)

# Every rank of a job may log the matrix again. This bounds the work on text that is nothing but rows.
_MAX_ROWS = 8192
_CONTEXT = 4000


@dataclass(frozen=True)
class MatrixRow:
    gpu: int
    cells: tuple[str, ...]
    line: int
    start: int
    end: int

    @property
    def is_status(self) -> bool:
        return any(re.fullmatch(_STATUS, cell) for cell in self.cells)


@dataclass
class Paste:
    text: str
    links: dict[int, MatrixRow] = field(default_factory=dict)
    # Of `nvidia-smi topo -p2p`.
    statuses: list[MatrixRow] = field(default_factory=list)
    # Rows that end before their X.
    fragments: list[MatrixRow] = field(default_factory=list)

    def before(self, row: MatrixRow) -> str:
        return self.text[max(0, row.start - _CONTEXT) : row.start]

    def after(self, row: MatrixRow) -> str:
        return self.text[row.end : row.end + _CONTEXT]

    @property
    def header(self) -> str:
        """The end of the first row's line, and the line above it."""
        *above, own = self.before(min(self.links.values(), key=lambda row: row.start)).split("\n")
        worded = [line for line in above if re.search(r"\w", line) and not _TABLE_RULE.search(line)]
        return "\n".join([*worded[-1:], own])

    @property
    def header_gpus(self) -> list[int]:
        runs = _HEADER.findall(self.header)
        return [int(number) for number in re.findall(r"\d+", runs[-1])] if runs else []

    @property
    def goes_on(self) -> bool:
        """Whether something that nvidia-smi prints below the GPUs' rows follows them."""
        below = self.after(max(self.links.values(), key=lambda row: row.start)).partition("\n")[2]
        return bool(_NIC_ROW.search(below) or re.search(r"Legend|= *Self", below))


def scan(text: str) -> Paste:
    paste = Paste(_cleaned(text))
    line, counted_to, lone = 1, 0, None
    for number, match in enumerate(_ROW.finditer(paste.text)):
        if number > _MAX_ROWS:
            raise TopologyError(f"It has more than {_MAX_ROWS} rows of labels. Keep one matrix.")
        line, counted_to = line + paste.text.count("\n", counted_to, match.start()), match.start()
        cells = tuple(cell.upper().replace("SOC", "SYS") for cell in _CELL.findall(match[2]))
        row = MatrixRow(int(match[1]), cells, line, *match.span())
        if row.is_status:
            paste.statuses.append(row)
        elif cells == ("X",):
            lone = lone or (row if "X" in match[2] else None)
        elif "X" in cells:
            _add(paste.links, row)
        else:
            paste.fragments.append(row)
    if lone and not paste.links and not paste.statuses:
        paste.links[lone.gpu] = lone
    return paste


def _cleaned(text: str) -> str:
    for spelling in _ESCAPE_SPELLINGS:
        text = text.replace(spelling + "[", "[")
    text = _TAG.sub(" ", _COLOUR.sub("", text))
    for blank in _BLANKS:
        text = text.replace(blank, " ")
    for character in _INVISIBLE:
        text = text.replace(character, "")
    # A logged string has its line breaks spelled out.
    return text.replace(r"\r\n", "\n").replace(r"\n", "\n") if r"\nGPU" in text else text


def _add(rows: dict[int, MatrixRow], row: MatrixRow) -> None:
    """Adds a row, which may be repeated: whole by a log, or in part by prose."""
    earlier = rows.setdefault(row.gpu, row)
    check_gpu_count(len(rows))
    if any(ours != theirs for ours, theirs in zip(row.cells, earlier.cells, strict=False)):
        raise TopologyError(
            f"Lines {earlier.line} and {row.line} are different rows for GPU{row.gpu}. Keep one machine's matrix."
        )
    if len(row.cells) > len(earlier.cells):
        rows[row.gpu] = row
