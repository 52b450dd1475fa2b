"""The executor for ranks that are processes on the host: each runs its rounds, through scratch in shared memory."""

from topocomm.collectives import Collective
from topocomm.core.structs import c, point
from topocomm.runtime import table
from topocomm.runtime.executor import CallKey, Executor, Prepared, Schedule
from topocomm.runtime.host import cache_lines, tiles
from topocomm.runtime.tiling import tile
from topocomm.schedule.program import Buffer

# For the pieces of one call, in each rank. Even and odd calls have this much each.
SCRATCH_BYTES = 2 << 20
PAIR_SCRATCH_BYTES = 512 << 10
# Measured: a round then stays in the caches, and is still long beside its hand-over.
_PIECE_BYTES = 512 << 10
# Measured: a pair is faster with these. Its sum then finds its term in the second cache, two rounds after that left.
_PAIR_PIECE_BYTES = 128 << 10
# Where data flows one way, a rank idles while the pipeline fills, so even a short message is cut up.
_ONE_WAY_PIECES, _LEAST_PIECE_BYTES = 8, 64 << 10
# Up to here, reading the input twice costs less than a hand-over.
_TWICE_READ_BYTES = 16 << 10
# An output of this size would not stay in the caches anyway.
_UNCACHED_BYTES = 16 << 20
# From here on, data that only moves may be faster with one copy by the kernel: see core/src/pull.h.
_PULL_BYTES = 1 << 20
_MAYBE_IN_PLACE = (Collective.ALL_REDUCE, Collective.REDUCE)


def _usual_pieces(key: CallKey, ranks: int) -> int:
    nbytes, most = key.size_class, key.size_class // _LEAST_PIECE_BYTES
    piece = _PAIR_PIECE_BYTES if ranks == 2 and key.collective is not Collective.REDUCE_SCATTER else _PIECE_BYTES
    return max(1, nbytes // piece, min(_ONE_WAY_PIECES, most) * key.collective.rooted)


class RoundExecutor(Executor):
    """Each rank has two halves of `half` bytes from `address` on. A half is a call header, and then scratch."""

    zero_copy_bytes = 8 << 10

    def __init__(self, address: int, half: int, rank: int) -> None:
        self._address, self._half, self._rank = address, half, rank

    def prepare(self, key: CallKey, schedule: Schedule | None) -> Prepared:
        assert schedule is not None
        program, nbytes = schedule.program, key.size_class
        pieces = schedule.pieces or _usual_pieces(key, program.ranks)
        tiling = tile(program, key.longest_bytes, pieces, 1, self._half - c.CALL_HEADER_BYTES, key.slice_bytes)
        # Each rank then has one slot, which is written in the first round, and shares a cache line with its flag.
        is_tiny = nbytes <= c.TINY_BYTES and all(
            offset == 0 and program.writers[slot].stage == 0 for slot, offset in tiling.offsets.items()
        )
        start = self._address + (c.TINY_OFFSET if is_tiny else c.CALL_HEADER_BYTES)
        writer = table.TableWriter(
            program, tiling, key.arithmetic, lambda rank: start + 2 * rank * self._half, self._half
        )
        if not is_tiny:
            overlays, twins = cache_lines.arrange(program, tiling)
            writer = writer._replace(overlays=overlays, twins=twins)
        # A broadcast's receivers copy as much either way, and are faster from scratch that is in a cache.
        is_broadcast = key.collective is Collective.BROADCAST
        first = {each.buffer for step in table.steps_of(program, self._rank) if not step.stage for each in step.targets}
        prepared = Prepared.of(
            c.ROUNDS,
            key,
            pieces=pieces,
            slice_limit=tiling.slice_limit,
            loop=tiles.loop_for(key.arithmetic),
            splits_first_round=nbytes <= _TWICE_READ_BYTES,
            may_pull=not key.collective.reduces and nbytes >= (_UNCACHED_BYTES if is_broadcast else _PULL_BYTES),
            has_first_output=Buffer.OUTPUT in first,
            swap_group=0 if is_tiny else 1 + min(nbytes, _PIECE_BYTES).bit_length() // 4,
            # A reduction is mostly in place, and then has just read what it overwrites.
            has_uncached_output=nbytes >= _UNCACHED_BYTES and key.collective not in _MAYBE_IN_PLACE,
        )
        point(
            prepared,
            table=writer.write(self._rank, table.flag_waits(program)),
            zero_copy=schedule.zero_copy and tiles.tiled(key, schedule.zero_copy),
        )
        return prepared
