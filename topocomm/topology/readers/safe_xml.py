"""Parses XML from anywhere, within limits."""

import re
from collections.abc import Callable
from xml.etree.ElementTree import Element, ParseError, TreeBuilder

from defusedxml.common import DefusedXmlException
from defusedxml.ElementTree import DefusedXMLParser

from topocomm.errors import TopologyError
from topocomm.topology.builder import check_gpu_count

MAX_DEPTH = 64
# hwloc describes the largest servers in about 10,000.
MAX_ELEMENTS = 100_000


class _Finished(Exception):
    """The root element has ended. What follows it is prose."""


class _LimitedBuilder(TreeBuilder):
    def __init__(self, is_gpu: Callable[[Element], bool]) -> None:
        super().__init__()
        self._is_gpu = is_gpu
        self._depth = self._elements = self._gpus = 0

    def start(self, tag: str, attributes: dict[str, str], /) -> Element:
        self._depth += 1
        self._elements += 1
        if self._depth > MAX_DEPTH:
            raise TopologyError(f"The XML is nested more than {MAX_DEPTH} deep, which is the limit.")
        if self._elements > MAX_ELEMENTS:
            raise TopologyError(f"The XML has more than {MAX_ELEMENTS} elements, which is the limit.")
        element = super().start(_local(tag), {_local(name): value.strip() for name, value in attributes.items()})
        self._gpus += self._is_gpu(element)
        check_gpu_count(self._gpus)
        return element

    def end(self, tag: str, /) -> Element:
        element = super().end(_local(tag))
        self._depth -= 1
        if not self._depth:
            raise _Finished(element)
        return element


def _local(name: str) -> str:
    return name.rpartition("}")[2]


def parse(text: str, start: int, is_gpu: Callable[[Element], bool]) -> Element:
    """The element that begins at `start`. The text is decoded already, so its XML declaration is skipped."""
    if entity := re.search(r"<!ENTITY", text):
        raise TopologyError(f"Line {_line_of(text, entity.start())} declares an XML entity, which is not allowed.")
    parser = DefusedXMLParser(target=_LimitedBuilder(is_gpu), forbid_dtd=True)
    try:
        parser.feed(text[start:])
        parser.close()
    except _Finished as finished:
        root: Element = finished.args[0]
        return root
    except ParseError as error:
        line, cause = _line_of(text, start) + error.position[0] - 1, str(error).partition(":")[0]
        cut_off = cause in ("no element found", "unclosed token")
        raise TopologyError(f"Line {line}: the XML is {'cut off' if cut_off else f'damaged ({cause})'}.") from None
    except DefusedXmlException:
        raise TopologyError("The XML has a document type or an entity inside it, which is not allowed.") from None
    raise TopologyError("The XML is cut off.")


def integer(element: Element, name: str, least: int, most: int, base: int = 10) -> int | None:
    """An attribute's value, or None if it is absent or blank."""
    if not (text := element.get(name)):
        return None
    try:
        value = int(text[:40], base)
    except ValueError:
        value = least - 1
    if not least <= value <= most:
        raise TopologyError(f"A <{element.tag}> has {name}={text[:40]!r}. It must be a number from {least} to {most}.")
    return value


def _line_of(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
