"""A topology-aware communicator for the GPUs of one machine.

The names exported here are the public interface. Every module below this one is internal.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from topocomm.errors import (
    CollectiveTimeoutError,
    DeviceError,
    MismatchError,
    PeerLostError,
    TopocommError,
    TopologyError,
)
from topocomm.version import VERSION as __version__

if TYPE_CHECKING:
    from topocomm.api.local import Communicator
    from topocomm.api.process import ProcessCommunicator, init
    from topocomm.group.work import Work
    from topocomm.integrations.nccl.library import enable
    from topocomm.planning.plan import Plan
    from topocomm.prediction.chooser import plan
    from topocomm.runtime.arithmetic import Op
    from topocomm.topology.machine import Topology
    from topocomm.tuning.explanation import Explanation

__all__ = [
    "CollectiveTimeoutError",
    "Communicator",
    "DeviceError",
    "Explanation",
    "MismatchError",
    "Op",
    "PeerLostError",
    "Plan",
    "ProcessCommunicator",
    "TopocommError",
    "Topology",
    "TopologyError",
    "Work",
    "__version__",
    "enable",
    "init",
    "plan",
]

# Loaded on first use, so that reading a topology does not wait for the solver or the engines.
_HOMES = {
    "Communicator": "api.local",
    "Explanation": "tuning.explanation",
    "Op": "runtime.arithmetic",
    "Plan": "planning.plan",
    "ProcessCommunicator": "api.process",
    "Topology": "topology.machine",
    "Work": "group.work",
    "enable": "integrations.nccl.library",
    "init": "api.process",
    "plan": "prediction.chooser",
}
_FROM_MPI = {
    "COMM_WORLD": ". Use comm = topocomm.init().",
    **{op.upper(): f'. An op is a string: use op="{op}".' for op in ("sum", "min", "max", "prod")},
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'topocomm' has no attribute {name!r}{_FROM_MPI.get(name, '')}")
        globals()[name] = getattr(import_module(f"topocomm.{_HOMES[name]}"), name)
        return globals()[name]


# So that a program can name the back end. If torch comes later, its own import does this.
if "torch.distributed" in sys.modules:
    import_module("_topocomm_autoload").at_start()


def __dir__() -> list[str]:
    return __all__
