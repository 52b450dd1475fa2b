"""Turns what a user names (nothing, a preset, a file, `-`) into a layout."""

import os
import sys
from pathlib import Path

from topocomm.errors import TopologyError
from topocomm.text import listing
from topocomm.topology.layout import Layout
from topocomm.topology.presets import PRESETS
from topocomm.topology.readers import smi

Source = str | os.PathLike[str]


def read(source: Source | None) -> Layout:
    if source is None:
        from topocomm.topology.readers import nvml

        return nvml.read()
    if isinstance(source, str) and source in PRESETS:
        return PRESETS[source].layout(source)
    try:
        data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
    except FileNotFoundError:
        raise TopologyError(f"{str(source)!r} is no file and no preset. The presets are {listing(PRESETS)}.") from None
    except OSError as error:
        raise TopologyError(f"Cannot read {str(source)!r}: {error.strerror}.") from None
    try:
        return smi.read(data.decode(errors="replace"), Path(source).name)
    except TopologyError as error:
        raise TopologyError(f"{source}: {error}") from None
