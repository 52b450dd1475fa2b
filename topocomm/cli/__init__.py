"""Internal: the `topocomm` command. Each command imports what it needs when it runs, so that the others start fast."""

import os
import sys
from typing import Annotated

import typer

from topocomm.cli import bench, build, doctor, env, launch, pick, plan, predict, report, run, serve, stores, topo, tune
from topocomm.errors import CollectiveTimeoutError, PeerLostError, TopocommError
from topocomm.text import printable
from topocomm.version import VERSION

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for command in (topo.topo, plan.plan, pick.pick, predict.predict, bench.bench, tune.tune, doctor.doctor, report.report):
    app.command()(command)
app.command(context_settings=launch.SETTINGS)(launch.launch)
app.command(context_settings=run.SETTINGS)(run.run)
app.command()(env.env)
app.command()(build.build)
app.command()(serve.serve)
app.command()(stores.stores)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"topocomm {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """A topology-aware communicator for the GPUs of one machine."""


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="topocomm")
    except TopocommError as error:
        print("topocomm:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        if isinstance(error, CollectiveTimeoutError):
            # The GPUs are stuck, and a normal exit would wait for them while freeing their memory.
            sys.stdout.flush()
            os._exit(1)
        sys.exit(1 if isinstance(error, PeerLostError) else 2)
