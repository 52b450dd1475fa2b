"""How a session runs, apart from the machine that it runs on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """Each field is a flag of the launcher, whose `--help` explains it."""

    shuffle: bool = False
    seed: int = 0
    patience: float = 2.0
    execute: bool = True
    timed: bool = False
    nccl: bool = True
