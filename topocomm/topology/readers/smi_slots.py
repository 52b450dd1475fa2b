"""Finds the GPUs' PCIe slots in a paste: in the rows of `nvidia-smi --query-gpu`, or in `nvidia-smi -q`."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile, islice, pairwise, takewhile

from topocomm.errors import TopologyError
from topocomm.text import counted, plural
from topocomm.topology import hardware
from topocomm.topology.readers.pci import Port

QUERY = "nvidia-smi --query-gpu=index,name,pcie.link.gen.max,pcie.link.width.current --format=csv"

_PCIE_FIELD = re.compile(r"pcie[._]link[._]((?:gen|width)[._][a-z]+)", re.IGNORECASE)
_COMMAND = re.compile(r"""--query-gpu[= ]["']?([\w.]+(?:, ?[\w.]+)*)""")
_NUMBER = re.compile(r"(?:.*[]:>]\s*|[-\d:./ ]+\s)?x?(\d{1,4})(?:\.0+)?x?", re.IGNORECASE | re.ASCII)
_NO_ANSWER = re.compile(r"\[?(?:N/A|Not Supported|Unknown Error|GPU is lost)\]?", re.IGNORECASE)
_BARE_ROW = re.compile(
    r"^(\d{1,2})(?:, ?(?:NVIDIA|Tesla|GeForce|Quadro) [^,\n]{1,60})?(?:, ?(?:[1-68]|16)){1,4} *$",
    re.MULTILINE | re.ASCII,
)
_IDENTITIES = ("index", "pci.bus_id", "uuid", "gpu_bus_id", "gpu_uuid")
_SECTION = re.compile(r"GPU [0-9A-F]{4,8}:[0-9A-F]{2}:[0-9A-F]{2}\.\d\s+Product Name +: ([^\n]{1,60})")
_IN_SECTION = {
    "gen.max": re.compile(r"PCIe Generation\s+Max +: (\S+)"),
    "width.current": re.compile(r"Link Width\s+Max +: \S+\s+Current +: (\S+)"),
}
_MOST_HEADERS, _MOST_ROW_CHARACTERS = 256, 30_000
# A link drops to one of the older generations while its GPU is idle.
_LEAST_BUSY_GENERATION = 3


@dataclass(frozen=True)
class _Row:
    line: int
    # By nvidia-smi's names for the fields, without `pcie.link.`.
    cells: dict[str, str]

    def number(self, name: str) -> int | None:
        if name not in self.cells or _NO_ANSWER.fullmatch(text := self.cells[name]):
            return None
        choices = hardware.PCIE_WIDTHS if name.startswith("width") else hardware.PCIE_GIGATRANSFERS
        if not (match := _NUMBER.fullmatch(text)) or (name != "index" and int(match[1]) not in choices):
            raise TopologyError(f"Line {self.line}: {text[:20]!r} is not a valid {name} of nvidia-smi's query.")
        return int(match[1])


@dataclass
class Slots:
    """What a paste says about each GPU, by index."""

    ports: dict[int, Port] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def read(text: str, gpus: Sequence[int]) -> Slots:
    found, rows = Slots(), dict[int, _Row]()
    sections = list(_sections(text))
    for table in (*_queries(text), sections * (len(sections) == len(gpus))):
        if table and "index" not in table[0].cells and len(table) != len(gpus):
            raise TopologyError(
                f"Line {table[0].line}: the query has {counted(len(table), 'row')} for {len(gpus)} GPUs, and no "
                f"index. Paste the whole output of `{QUERY}`."
            )
        for position, row in enumerate(table):
            gpu = gpus[position] if (index := row.number("index")) is None and position < len(gpus) else index
            if gpu is None or gpu not in gpus:
                raise TopologyError(f"Line {row.line} has the slot of GPU {gpu}, for which the matrix has no row.")
            rows[gpu] = _merged(rows.get(gpu, row), row, gpu)
    if rows and (missing := [gpu for gpu in gpus if gpu not in rows]):
        raise TopologyError(f"The query has no whole row for {plural('GPU', missing)}. Paste all of `{QUERY}`.")
    if not rows:
        _refuse_bare_rows(text, gpus)
    for gpu, row in rows.items():
        found.ports[gpu] = Port(None, _generation(row, found.warnings), _lanes(row, found.warnings))
        found.names |= {gpu: row.cells["name"]} if "name" in row.cells else {}
    found.warnings = list(dict.fromkeys(found.warnings))
    return found


def _refuse_bare_rows(text: str, gpus: Sequence[int]) -> None:
    rows = list(islice(_BARE_ROW.finditer(text), len(gpus)))
    if [int(each[1]) for each in rows] == list(gpus) and not re.search(r"\bindex\b", text[: rows[0].start()][-300:]):
        line = text.count("\n", 0, rows[0].start()) + 1
        raise TopologyError(f"Line {line} may have a slot's figures, but no header says which. Paste all of `{QUERY}`.")


def _merged(earlier: _Row, row: _Row, gpu: int) -> _Row:
    for name in ("width.current", "gen.max"):
        if len({earlier.number(name), row.number(name)} - {None}) > 1:
            raise TopologyError(f"Lines {earlier.line} and {row.line} differ in the {name} of GPU {gpu}. Keep one.")
    return _Row(row.line, earlier.cells | row.cells)


def _lanes(row: _Row, warnings: list[str]) -> int | None:
    if "width.max" in row.cells and "width.current" not in row.cells:
        warnings.append("pcie.link.width.max does not show a narrow slot. Query pcie.link.width.current.")
    most = row.number("width.max")
    return row.number("width.current") or (None if most == hardware.PCIE_FULL_WIDTH else most)


def _generation(row: _Row, warnings: list[str]) -> int | None:
    most = min(filter(None, map(row.number, ("gen.max", "gen.hostmax"))), default=None)
    now = row.number("gen.current") or row.number("gen.gpucurrent")
    if now and now >= _LEAST_BUSY_GENERATION:
        return now
    if now and not most:
        warnings.append("pcie.link.gen.current drops while a GPU is idle, so it is not used. Query pcie.link.gen.max.")
    return most and min(most, row.number("gen.gpumax") or most)


def _queries(text: str) -> Iterator[list[_Row]]:
    """The rows below each header, or below the command if that has left the header out."""
    starts = dict.fromkeys(text.rfind("\n", 0, each.start()) + 1 for each in islice(_PCIE_FIELD.finditer(text), 4096))
    if len(starts) > _MOST_HEADERS:
        raise TopologyError(f"It has more than {_MOST_HEADERS} queries of nvidia-smi. Keep one.")
    bare_headers, has_rows = [], False
    for start, end in pairwise([*starts, len(text)]):
        header, *lines = text[start : min(end, start + _MOST_ROW_CHARACTERS)].split("\n")
        command, number = _COMMAND.search(header), text.count("\n", 0, start) + 1
        gaps = r"[,;\t|]" if command or re.search(r"[,;\t|]", header.strip()) else r" {2,}"
        names = [_field(each) for each in _cells(command[1] if command else header, gaps)]
        if not any(map(_is_figure, set(names) - {"index"})):
            continue
        cells = ((at, _cells(each, gaps)) for at, each in enumerate(lines, number + 1) if re.search(r"\w", each))
        rows = (_Row(at, dict(zip(names, each, strict=True)) if len(each) == len(names) else {}) for at, each in cells)
        # Other output may stand between a command and its own.
        if table := _first_sample(dropwhile(lambda row: not _has_figures(row), rows) if command else rows):
            has_rows = True
            yield table
        elif not command:
            bare_headers.append(number)
    if bare_headers and not has_rows:
        raise TopologyError(f"Line {bare_headers[0]} names PCIe fields, but no such rows follow. Paste `{QUERY}`.")


def _first_sample(rows: Iterable[_Row]) -> list[_Row]:
    """The rows up to any other text. A GPU's later ones are a log's repeats, or further samples."""
    found: dict[str, _Row] = {}
    for row in takewhile(_has_figures, rows):
        identity = next((row.cells[each] for each in _IDENTITIES if each in row.cells), str(row.line))
        found.setdefault(identity.rpartition(" ")[2], row)
    return list(found.values())


def _cells(line: str, gaps: str) -> list[str]:
    return [each.strip(" \"'`*") for each in re.split(gaps, line.strip(" \t,;|"))]


def _field(heading: str) -> str:
    """The first heading may have a log's prefix."""
    if (pcie := _PCIE_FIELD.search(heading)) and pcie.end() == len(heading):
        return pcie[1].lower().replace("_", ".")
    return heading.lower().rpartition(" ")[2].replace("gpu_name", "name") if "[" not in heading[-8:] else heading


def _is_figure(name: str) -> bool:
    return name == "index" or name.startswith(("gen.", "width."))


def _has_figures(row: _Row) -> bool:
    """Whether it is the query's, and not some other line with as many cells."""
    first = next((text for name, text in row.cells.items() if _is_figure(name)), "")
    is_matrix = any(re.search(r"\bX\b", each) for each in row.cells.values())
    return not is_matrix and bool(_NUMBER.fullmatch(first) or _NO_ANSWER.fullmatch(first))


def _sections(text: str) -> Iterator[_Row]:
    for section in islice(_SECTION.finditer(text), _MOST_HEADERS):
        own = text[section.end() : section.end() + _MOST_ROW_CHARACTERS].partition("Product Name")[0]
        cells = {name: match[1] for name, pattern in _IN_SECTION.items() if (match := pattern.search(own))}
        yield _Row(text.count("\n", 0, section.start()) + 1, cells | {"name": section[1].strip()})
