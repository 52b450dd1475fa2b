"""Tells the user what is being measured, and what has come of it."""

import sys
import time
from collections.abc import Sequence
from typing import Any

from topocomm import config
from topocomm.setup.survey import Setup
from topocomm.text import counted, format_size, printable
from topocomm.tuning import choices, nccl_settings
from topocomm.tuning.candidates import Candidate
from topocomm.tuning.results import Results, Row


class Display:
    """It prints nothing until there is something to show, and for a job nothing with TOPOCOMM_LOG=warning."""

    def __init__(self, found: Setup, seconds: float, is_for_tune: bool) -> None:
        self._found, self._seconds, self._is_for_tune, self._started = found, seconds, is_for_tune, time.monotonic()
        self._is_quiet = not is_for_tune and (config.variable("TOPOCOMM_LOG") or "").lower() == "warning"
        self._bar: Any = None
        self._has_rows = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None

    def show(self, activity: str) -> None:
        if self._is_quiet:
            return
        if self._bar is None:
            self._begin()
        elapsed = min(self._seconds, time.monotonic() - self._started)
        self._bar.update(self._bar.task_ids[0], description=activity, completed=elapsed, refresh=True)

    def show_row(self, row: Row) -> None:
        self._has_rows = True
        self.show(f"{row.collective} of {format_size(row.nbytes)}")
        times = "; ".join(f"{each.candidate} {each.seconds * 1e6:.1f} us" for each in row.timings)
        config.logger().info("Measured %s of %s: %s", row.collective, format_size(row.nbytes), times)

    def conclude(self, results: Results, problems: Sequence[str]) -> None:
        has_shown = self._bar is not None
        self.__exit__()
        if self._is_for_tune:
            return
        for problem in problems[:1]:
            config.logger().warning("Measuring has stopped: %s. What has not been measured goes to NCCL.", problem)
        if has_shown:
            options = self._found.paths.nccl_options
            nccl, seconds = options.winner(results), time.monotonic() - self._started
            rows = [row for row in results.rows.values() if choices.compares(row, nccl)]
            won = sum(choices.faster_than(nccl, [row]) is not None for row in rows)
            outcome = f"topocomm's own paths beat NCCL at {won} of {counted(len(rows), 'measured size')}."
            notes = [f"After {seconds:.1f} s, {outcome}" if rows else None]
            if not self._has_rows and not problems:
                notes.append("Nothing new has fitted in the time. `topocomm tune` can take longer.")
            notes.append(gain_of_settings(results, nccl, options.untuned))
            print("topocomm:", *filter(None, notes), file=sys.stderr)

    def _begin(self) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

        console = Console(file=sys.stderr)
        if not self._is_for_tune:
            gpus, seconds = counted(len(self._found.peers), "GPU"), round(self._seconds, 1)
            what = f"Measuring {gpus} against NCCL, for up to {seconds:g} s."
            print(f"topocomm: {what} Later jobs use the result.", file=sys.stderr, flush=True)
        # It redraws only when told to, as a thread of its own would disturb the timing.
        self._bar = Progress(
            TextColumn("{task.description:28}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            console=console,
            auto_refresh=False,
            transient=not self._is_for_tune,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not (self._is_for_tune or console.is_terminal),
        )
        self._bar.add_task("", total=self._seconds)
        self._bar.start()


def gain_of_settings(results: Results, tuned: Candidate, untuned: Candidate) -> str | None:
    if tuned == untuned or not (gains := nccl_settings.gains(results, tuned, untuned)):
        return None
    factors = " to ".join(dict.fromkeys(f"{each:.2f}" for each in (min(gains), max(gains))))
    return printable(f"With {tuned.variant}, NCCL is {factors} times as fast as by default (measured).")
