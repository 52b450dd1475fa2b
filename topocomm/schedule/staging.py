"""Staging modes: where an executor puts data on its way from one node of a tree to the next."""

from enum import StrEnum

# For the pieces of one call on GPUs: on each of them, and in each NUMA node. Flags take half of a low-latency buffer.
GPU_SCRATCH_BYTES, LOW_LATENCY_BUFFER_BYTES = 32 << 20, 4 << 20
# Where a NUMA node passes data on, it holds that of several GPUs. So the copy engine has this many times as much there.
HOST_SCRATCH_FACTOR = 2
# As core/table.h has them: a GPU's streams for copies, and the rounds that a copy may take.
COPY_STREAMS, COPY_LAG = 8, 2
# As core/table.h has it: a shorter message is always exact.
LEAST_NARROW_BYTES = 64 << 10


class Staging(StrEnum):
    # The ranks share an address space, and one worker takes a piece through all of its steps.
    SHARED = "shared"
    # Host processes: a rank writes to its own scratch, and the others read from there.
    HOST_PULL = "host-pull"
    # GPU kernels: a rank writes to the reader's scratch, as writes cross most links faster than reads do.
    PUSH = "push"
    # The same, but every word carries a flag, so the reader polls the data itself and no fence is needed.
    LOW_LATENCY = "low-latency"
    # For PCIe machines that write slowly: a rank writes to its own scratch, and its peers read from there.
    PULL = "pull"
    # For those that write slowly to many peers at once: a rank pushes to one after another.
    ONE_PEER = "one-peer"
    # For arrays that peers can address: they read inputs and write outputs where those lie.
    ZERO_COPY = "zero-copy"
    # Kernels touch only their own GPU's memory, and copy engines move the data to and from everywhere else.
    COPY = "copy"

    @property
    def on_gpus(self) -> bool:
        return self not in (Staging.SHARED, Staging.HOST_PULL)

    @property
    def lag(self) -> int:
        """The rounds from a write until another worker may read it.

        A GPU hands one round over while it works on the next, so that its links do not wait for flags.
        """
        return 2 if self.on_gpus and self is not Staging.LOW_LATENCY else 1

    def room(self, owner: int) -> int:
        """An owner's scratch, as a multiple of a GPU's."""
        return HOST_SCRATCH_FACTOR if self is Staging.COPY and owner < 0 else 1


# The modes among which the fused engine chooses. Users know them as protocols.
PROTOCOLS = (Staging.PUSH, Staging.LOW_LATENCY, Staging.PULL, Staging.ONE_PEER)
