"""The C extension, built from `native/`."""

SCRATCH_BYTES_PER_THREAD: int

# Chunks, operands, steps, sources and weights as native/tiles.h lays them out; a loop; the size of an element.
_Tables = tuple[bytes, bytes, bytes, bytes, bytes, object, int]

def address_of(array: object, /) -> int:
    """The address of the first element of anything with the buffer protocol."""

def read_dlpack(capsule: object, /) -> tuple[int, tuple[int, int, int], tuple[int, ...], tuple[int, ...] | None, bool]:
    """Address, (type code, bits, lanes), shape, strides in elements, and whether writes reach the original."""

def instruction_sets() -> tuple[str, ...]:
    """Those that this processor has, fastest first."""

def find_loop(instruction_set: str, name: str, /) -> object: ...
def run(tables: _Tables, regions: list[tuple[int, tuple[int, ...]]], scratch_address: int, threads: int, /) -> None:
    """Runs a program on the inputs, then the outputs, in `regions`, without the GIL."""
