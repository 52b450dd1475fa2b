"""Turns what a user names (a preset, a file, `-`) into a layout. A file's content picks its reader."""

import os
import re
import sys
from pathlib import Path

from topocomm.documents import read_text
from topocomm.errors import TopologyError
from topocomm.text import listing
from topocomm.topology.layout import Layout
from topocomm.topology.presets import PRESETS

Source = str | os.PathLike[str]

_ROOT_ELEMENT = re.compile(r"<(?:\w+:)?(system|topology|graphs|nvidia_smi_log)[\s>/]")
_OTHER_XML = {
    "graphs": "It holds NCCL's rings and trees. Its topology comes from NCCL_TOPO_DUMP_FILE, not NCCL_GRAPH_DUMP_FILE.",
    "nvidia_smi_log": "It is from `nvidia-smi -q -x`, which shows no links. Run `nvidia-smi topo -m` instead.",
}
_JSON_KEY = re.compile(r"""["'](?:topocomm\.\w+|matrix|gpus)["']""")


def read(source: Source) -> Layout:
    if not isinstance(source, str | os.PathLike):
        raise TopologyError(f"A topology is a preset's name or a file's path, not {source!r}.")
    if isinstance(source, str) and source.lower() in PRESETS and (source in PRESETS or not os.path.exists(source)):
        return PRESETS[source.lower()].layout(source.lower())
    name = "standard input" if source == "-" else os.fsdecode(source)
    if source == "-" and sys.stdin.isatty():
        print("Paste the topology, then press Ctrl-D.", file=sys.stderr)
    if source != "-" and not os.path.exists(os.path.expanduser(source)):
        raise TopologyError(f"{name[:200]!r} is no file and no preset. The presets are {listing(PRESETS)}.")
    text = read_text(source, TopologyError)
    try:
        return parse(text, Path(name).name)
    except TopologyError as error:
        raise TopologyError(f"{name}: {error}") from None


def parse(text: str, name: str) -> Layout:
    """Readers are imported on demand, so that each format pays only for its own parser."""
    if not text.strip():
        raise TopologyError("It is empty.")
    root, key = _root_element(text), _JSON_KEY.search(text)
    if key and "{" in text[: key.start()] and not (root and root.start() < key.start()):
        from topocomm.topology.readers import saved

        if "topocomm." in text or text.lstrip().startswith("{"):
            return saved.read(text, name)
    if root is None:
        from topocomm.topology.readers import smi

        return smi.read(text, name)
    if root[1] in _OTHER_XML:
        raise TopologyError(_OTHER_XML[root[1]])
    from topocomm.topology.readers import hwloc_xml, nccl_xml

    return (nccl_xml.read if root[1] == "system" else hwloc_xml.read)(text, root.start(), name)


def _root_element(text: str) -> re.Match[str] | None:
    """The first that is outside a comment."""
    position = 0
    while match := _ROOT_ELEMENT.search(text, position):
        opened = text.rfind("<!--", position, match.start())
        if opened < 0 or (closed := text.find("-->", opened)) < match.start():
            return match
        position = closed
    return None
