"""From a file's bytes to text, whichever system or editor saved it."""

import codecs
import re

from topocomm.errors import TopologyError

# UTF-32's mark starts like UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_BINARY = {
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"PK\x03\x04": "a ZIP archive or an office document. Save it as plain text",
    b"\x89PNG": "a picture. Paste the text instead",
    b"\xff\xd8\xff": "a picture. Paste the text instead",
    b"%PDF": "a PDF. Paste the text instead",
}
_SNIFFED_BYTES = 4096


def decode(data: bytes) -> str:
    for magic, verdict in _BINARY.items():
        if data.startswith(magic):
            raise TopologyError(f"It is {verdict}.")
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None) or _unmarked_encoding(data)
    text = data.decode(encoding, errors="replace").replace("\ufeff", "").rstrip("\x1a\0")
    # A terminal that was logged ends its lines with two returns.
    return re.sub(r"\r+\n|\r", "\n", text) if "\r" in text else text


def _unmarked_encoding(data: bytes) -> str:
    start = data[:_SNIFFED_BYTES]
    for name, high_bytes in (("utf-16-le", start[1::2]), ("utf-16-be", start[::2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return name
    try:
        data.decode()
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def line_of(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
