"""Reads `--gradients`: the bytes of each tensor, typed as a list or saved in a file."""

import os
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import pairwise

from topocomm.documents import read_text
from topocomm.errors import ArgumentError
from topocomm.text import parse_size

_HEADING = re.compile(r"(?:size[ _(]*(?:in )?)?n?bytes\)?|sizes?", re.IGNORECASE)
_UNIT = r"(?: ?[KMGT]I?B?| ?B)?"
# A cell in quotes, or else what lies between separators. A comma between digits may not be one.
_CELL = re.compile(rf""""([^"]*)"|((?:[^\s,;"\[\]|]|(?<=\d),(?=\d))+{_UNIT}(?![^\s,;\[\]|]))|"(.*)""", re.IGNORECASE)
_GROUPED = re.compile(r"\d{1,3}(?:[,'\u2019\s_]\d{3})+(?:\.0+)?")
_GROUPED_WITH_UNIT = re.compile(_GROUPED.pattern + _UNIT, re.IGNORECASE)
# Such as #REF! and #N/A, which are no comments.
_SPREADSHEET_ERROR = re.compile(r"#(?:[A-Z/0]+[!?]|N/A)(?![^\s,;\"])")
_DECIMAL_COMMA = re.compile(r"\d{1,3},\d{1,3} ?[KMGT]I?B?", re.IGNORECASE)
_PLAIN = "Write each tensor's bytes as plain digits or with a unit, as in 4194304 or 4M."


def read(given: str) -> list[int]:
    is_typed = re.fullmatch(r"[\d\s,;.KMGTIB]+", given, re.IGNORECASE) is not None
    where = "--gradients" if is_typed else f"{given}, line {{}}"
    rows: dict[int, list[int]] = {}
    for number, line in enumerate((given if is_typed else _text_of(given)).split("\n"), 1):
        try:
            if (rows or not _HEADING.fullmatch(line.strip(' \t,;"'))) and (sizes := list(_sizes(line))):
                rows[number] = sizes
        except ArgumentError as error:
            raise ArgumentError(f"{where.replace('{}', str(number))}: {error}") from None
    firsts = [each[0] for each in rows.values() if len(each) > 1]
    if len(firsts) > 1 and firsts[0] < 100 and all(0 < b - a < 100 for a, b in pairwise(firsts)):
        problem = "the first column counts the rows. Keep only the column of bytes."
        raise ArgumentError(f"{where.replace('{}', str(min(each for each in rows if len(rows[each]) > 1)))}: {problem}")
    if not any(found := [size for each in rows.values() for size in each]):
        raise ArgumentError("--gradients holds no bytes. List each tensor's size, as in 4M,16K,100M.")
    return found


def _text_of(path: str) -> str:
    if not os.path.exists(os.path.expanduser(path)):
        raise ArgumentError(f"--gradients is neither sizes such as 4M,16K nor a file: {path[:200]!r}.")
    return read_text(path, ArgumentError)


def _sizes(line: str) -> Iterator[int]:
    line, mark, comment = line.partition("#")
    if error := _SPREADSHEET_ERROR.match(mark + comment):
        raise ArgumentError(f"{error[0]} is a spreadsheet's error. {_PLAIN}")
    if spaced := next(
        filter(_GROUPED_WITH_UNIT.fullmatch, (each.strip() for each in re.split(r"[\t;]|,\s|,$", line))), None
    ):
        raise ArgumentError(f"{spaced!r} may be one size or several. {_PLAIN}")
    for quoted, bare, unclosed in _CELL.findall(line):
        if _GROUPED.fullmatch(text := (quoted + bare + unclosed).strip()) and quoted:
            yield int(re.sub(r"\.0+$|\D", "", text))
        elif _is_ambiguous(text, bool(quoted)):
            raise ArgumentError(f"{text[:40]!r} may be one size or several. {_PLAIN}")
        else:
            yield from map(_size, filter(None, text.split(",")))


def _is_ambiguous(text: str, is_quoted: bool) -> bool:
    """Whether its commas may separate thousands, or decimals."""
    has_groups = re.fullmatch(rf"\d{{1,3}}(?:,\d{{1,3}})*,\d{{3}}(?:\.\d+)?{_UNIT}", text, re.IGNORECASE)
    return bool(
        has_groups or _DECIMAL_COMMA.fullmatch(text) or re.search(r",0(?!\.)", text) or (is_quoted and "," in text)
    )


def _size(text: str) -> int:
    if re.fullmatch(r"\d\.\d{1,30}E\+?\d\d?", text, re.IGNORECASE):
        # Only if it has all its digits.
        number = Decimal(text)
        if number == int(number) and int(number.as_tuple().exponent) <= 0:
            return int(number)
    if re.fullmatch(r"\d+\.(?:\d{3}|\d*[1-9]\d*)|.*\dE[+-]?\d+|(?:\d+\.){2,}\d+", text, re.IGNORECASE):
        raise ArgumentError(f"{text[:40]!r} is not a whole number of bytes, or has been rounded. {_PLAIN}")
    return parse_size(text[:60])
