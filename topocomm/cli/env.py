"""`topocomm env`."""

import shlex
import sys
from typing import Annotated

import typer

from topocomm import config
from topocomm.cli import options
from topocomm.errors import ArgumentError
from topocomm.integrations.nccl import library


def env(
    nccl_only: Annotated[bool, typer.Option("--nccl-only", help="Only NCCL's settings, for any program.")] = False,
    gpus: Annotated[
        str | None, typer.Option(metavar="0,1,2", help="Those of the job. Default: all that are visible.")
    ] = None,
) -> None:
    """Print shell exports: what switches topocomm on, or the NCCL settings that doctor and tune have found."""
    if gpus and not nccl_only:
        raise ArgumentError("--gpus chooses among NCCL's settings, so it needs --nccl-only.")
    if not nccl_only:
        variables = library.variables()
    else:
        variables = config.marked_as_own(_nccl_variables(options.MachineFlags(gpus=gpus)))
        for name in (each for each in config.marked_as_own(config.own_nccl_variables()) if each not in variables):
            print(f"unset {shlex.quote(name)}")
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")


def _nccl_variables(flags: options.MachineFlags) -> dict[str, str]:
    from topocomm.cli import verdict
    from topocomm.devices import within_peer_limit
    from topocomm.health import known_links
    from topocomm.health.paths import Circumstances, MachineHealth, warnings_about_nccl
    from topocomm.setup.measuring_display import gain_of_settings
    from topocomm.topology.machine import layout_of
    from topocomm.tuning import results

    if not flags.is_live:
        raise ArgumentError("NCCL's settings are found on the machine itself. Unset TOPOCOMM_TOPOLOGY.")
    machine, settings = within_peer_limit(flags.load_with_known_faults()), config.Config.read()
    health, stored = MachineHealth(known_links.tested_links(machine)), results.stored_for(machine, settings)
    choices = verdict.paths_for(machine, settings, health).nccl_options
    notes = [
        *warnings_about_nccl(machine, Circumstances.of_this_environment(), health),
        gain_of_settings(stored, tuned := choices.winner(stored), choices.untuned),
    ]
    if health.failed_links and choices.safe:
        notes.append("A link has failed its test, and these settings keep NCCL off it.")
    if any(has_access and two not in health.links for two, has_access in layout_of(machine).peer_access.items()):
        notes.append("Some links have not been tested since the machine was booted. Run `topocomm doctor`.")
    if not stored.rows:
        notes.append("Nothing has been measured on these GPUs with these variables. Run `topocomm tune`.")
    for note in filter(None, notes):
        print(f"topocomm: {note}", file=sys.stderr)
    return tuned.variables
