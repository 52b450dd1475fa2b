"""`topocomm build`."""

import sys
from importlib.util import find_spec

from topocomm.errors import ArgumentError
from topocomm.text import printable


def build() -> None:
    """Build the PyTorch back end for CPU tensors now, as for an image, rather than in the first job."""
    if find_spec("torch") is None:
        raise ArgumentError("The back end is built for the torch that is installed, and there is none.")
    from topocomm.integrations.pytorch import backend, builder, hook

    hook.check_version()
    try:
        backend.load()
    except builder.BuildError as error:
        print(*map(printable, error.output.splitlines()), sep="\n", end="\n" * bool(error.output), file=sys.stderr)
        raise
    print(printable(str(builder.library())))
