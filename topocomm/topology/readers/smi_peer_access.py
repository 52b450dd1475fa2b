"""Finds peer access in a paste: in the tables of `nvidia-smi topo -p2p`, which look alike for every capability."""

import re
from collections.abc import Sequence

from topocomm.errors import TopologyError
from topocomm.topology.layout import Pair, pair
from topocomm.topology.readers.smi_text import MatrixRow, Paste

_COMMAND = re.compile(r"-p2p(?:status)? +([rwnap]+)\b")
_READS = "`nvidia-smi topo -p2p r`"


def read(paste: Paste, gpus: Sequence[int]) -> tuple[dict[Pair, bool], list[str]]:
    """Each pair's access, and warnings. `gpus` are in the order of the matrix's columns."""
    tables, commands = _tables(paste), list(_COMMAND.finditer(paste.text))
    asked = [next((each[1] for each in reversed(commands) if each.start() < table[0].start), None) for table in tables]
    if len(commands) == len(tables):
        asked = [each[1] for each in commands]
    if stated := [table for table, what in zip(tables, asked, strict=True) if what in ("r", "w", "rw")]:
        found = [_verdicts(table, gpus) for table in stated]
        return {two: all(each.get(two, True) for each in found) for table in found for two in table}, []
    if not (unnamed := [table for table, what in zip(tables, asked, strict=True) if what is None]):
        return {}, [
            f"Only {_READS} shows peer access, so the table of `-p2p {each}` is not used." for each in asked[:1]
        ]
    first = _verdicts(unnamed[0], gpus)
    if other := next((each for each in unnamed if _verdicts(each, gpus) != first), None):
        lines = f"lines {unnamed[0][0].line} and {other[0].line}"
        return {}, [f"The tables at {lines} differ and have no commands, so none is used. Keep that of {_READS}."]
    return first, [f"The table at line {unnamed[0][0].line} has no command, and is taken to be from {_READS}."]


def _tables(paste: Paste) -> list[list[MatrixRow]]:
    """A table ends where a GPU comes again. A log may repeat each row at once."""
    tables: list[dict[int, MatrixRow]] = []
    last = None
    for row in (each for each in paste.statuses if "X" in each.cells):
        if not tables or (row.gpu in tables[-1] and (row.gpu, row.cells) != last):
            tables.append({})
        tables[-1][row.gpu], last = row, (row.gpu, row.cells)
    return [list(each.values()) for each in tables]


def _verdicts(table: Sequence[MatrixRow], gpus: Sequence[int]) -> dict[Pair, bool]:
    if sorted(row.gpu for row in table) != sorted(gpus) or any(len(row.cells) != len(gpus) for row in table):
        raise TopologyError(
            f"The table of peer access at line {table[0].line} is cut off, or has other GPUs than the matrix. Paste "
            f"the whole output of {_READS}."
        )
    found: dict[Pair, bool] = {}
    for row in table:
        for gpu, cell in zip(gpus, row.cells, strict=True):
            if gpu != row.gpu and cell != "U":
                two = pair(gpu, row.gpu)
                found[two] = found.get(two, True) and cell == "OK"
    return found
