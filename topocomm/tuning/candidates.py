"""The ways in which a call can be made, by names that outlast a release."""

from typing import Any, NamedTuple

from topocomm.collectives import Collective
from topocomm.config import EXACT
from topocomm.planning.planner import TREE_SEARCHES
from topocomm.runtime import executor
from topocomm.schedule.staging import Staging
from topocomm.text import counted, format_size

_STORED_NAMES = {"piece_bytes": "chunk_bytes"}


class Candidate(NamedTuple):
    """One way to make a call. `piece_bytes` is the length of a piece. If that or `blocks` is 0, the model decides.

    NCCL's `variant` has the variables that topocomm sets for it, as in "NCCL_P2P_LEVEL=SYS NCCL_MIN_NCHANNELS=8".
    """

    algorithm: str
    variant: str
    engine: str
    piece_bytes: int = 0
    # These two are the fused engine's.
    protocol: str = Staging.PUSH.value
    blocks: int = 0
    wire: str = EXACT

    @property
    def family(self) -> str:
        """The name by which `algorithm=` asks for it, the three searches being one."""
        return "tree" if self.algorithm in TREE_SEARCHES else self.algorithm

    @property
    def is_nccl(self) -> bool:
        return self.engine == executor.NCCL

    @property
    def variables(self) -> dict[str, str]:
        """NCCL's."""
        return {name: value for name, _, value in (each.partition("=") for each in self.variant.split())}

    def with_variable(self, name: str, value: object) -> "Candidate":
        variables = self.variables | {name: str(value)}
        return self._replace(variant=" ".join(map("=".join, variables.items())))

    def __str__(self) -> str:
        details = {
            "copy engine": self.engine == executor.COPY,
            self.protocol: self.protocol != Staging.PUSH,
            f"pieces of {format_size(self.piece_bytes)}": self.piece_bytes,
            counted(self.blocks, "block"): self.blocks,
            self.wire: self.wire != EXACT,
        }
        return ", ".join(filter(None, (self.algorithm, self.variant, *filter(details.get, details))))

    def to_dict(self) -> dict[str, Any]:
        fields = self._asdict() | {"protocol": self.engine == executor.FUSED and self.protocol}
        return {_STORED_NAMES.get(name, name): value or None for name, value in fields.items()}


NCCL = Candidate("nccl", "", executor.NCCL)


class Subject(NamedTuple):
    """What a choice depends on. `root` is a rank."""

    collective: Collective
    nbytes: int
    root: int | None = None

    @classmethod
    def of(cls, collective: Collective, nbytes: int) -> "Subject":
        return cls(collective, nbytes, 0 if collective.rooted else None)


class Offer(NamedTuple):
    """A candidate with its time. `seconds` is modelled, and None on the host, of which there is no model."""

    candidate: Candidate
    seconds: float | None
