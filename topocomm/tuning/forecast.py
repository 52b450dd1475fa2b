"""What a job on some GPUs can expect of `auto`. It starts no job."""

from topocomm import config
from topocomm.collectives import Collective
from topocomm.config import Config
from topocomm.prediction.chooser import LARGE_BYTES, MOST_BLOCKS
from topocomm.schedule.placement import Placement
from topocomm.schedule.staging import Staging
from topocomm.topology.machine import Topology
from topocomm.tuning import nccl_settings
from topocomm.tuning.candidates import Subject
from topocomm.tuning.programs import Options, Programs
from topocomm.tuning.results import Results
from topocomm.tuning.selector import CLEAR_GAIN, Paths, Selector

LARGE_ALL_REDUCE = Subject(Collective.ALL_REDUCE, LARGE_BYTES)


def forecast(machine: Topology, settings: Config, paths: Paths, results: Results) -> Selector:
    """The selector that such a job would have. The model stands in for all that the job has yet to measure."""
    protocol = None if settings.protocol == "auto" else Staging(settings.protocol)
    options = Options(protocol, settings.max_blocks or MOST_BLOCKS, config.p2p_level(), settings.wire)
    programs = Programs(Placement(machine, machine.gpus), settings.deterministic, Staging.PUSH, options=options)
    nccl, widened = paths.nccl_options.winner(results), paths.nccl_options.widened
    if widened and not paths.no_nccl and not any(nccl_settings.timed_with(results, widened)):
        usual, wider = (programs.modelled(each, LARGE_ALL_REDUCE).seconds or 0 for each in (nccl, widened))
        nccl = widened if usual >= CLEAR_GAIN * wider else nccl
    return Selector(programs, {}, paths, settings.algorithm, results, nccl, trusts_model=True)
