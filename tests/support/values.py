"""Data that differs by rank and position, and the right results by NumPy alone."""

from functools import reduce

import ml_dtypes
import numpy as np

from topocomm.collectives import Collective
from topocomm.runtime import memory
from topocomm.runtime.arithmetic import OPS, TYPE_NAMES, named_type

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HALVES = (np.dtype(np.float16), BFLOAT16)
DTYPES = list(map(named_type, TYPE_NAMES))
COMBINATIONS = [
    (dtype, op)
    for dtype in DTYPES
    for op in OPS
    if not (op == "avg" and dtype.kind in "biu") and not (op in ("min", "max") and dtype.kind == "c")
]
_UFUNCS = {"sum": np.add, "avg": np.add, "min": np.minimum, "max": np.maximum, "prod": np.multiply}


def noise(ranks, shape, dtype=np.float32, seed=0):
    """Values that use all their bits, so that the order of reduction shows in floats, and integers wrap."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    size = (ranks, *np.empty(shape, bool).shape)
    if dtype.kind == "b":
        values = random.random(size) < 0.5
    elif dtype.kind in "iu":
        values = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, size, dtype, endpoint=True)
    else:
        values = random.normal(size=size) + (1j * random.normal(size=size) if dtype.kind == "c" else 0)
    return [np.array(each, dtype) for each in values]


def whole_numbers(ranks, shape, dtype=np.float32, seed=0):
    """Values whose sum is exact in any order."""
    size = (ranks, *np.empty(shape, bool).shape)
    limit = 2 if np.dtype(dtype).kind == "b" else 16 if np.dtype(dtype).itemsize <= 2 else 100_000
    return [np.array(each).astype(dtype) for each in np.random.default_rng(seed).integers(0, limit, size)]


def left_to_right(arrays, op="sum"):
    """The bits that deterministic mode promises."""
    dtype = arrays[0].dtype
    with np.errstate(all="ignore"):
        if dtype in HALVES:
            total = reduce(_UFUNCS[op], [each.astype(np.float64 if op == "avg" else np.float32) for each in arrays])
            return _rounded_once(total / len(arrays), dtype) if op == "avg" else total.astype(dtype)
        total = np.asarray(reduce(_multiply if dtype.kind == "c" and op == "prod" else _UFUNCS[op], arrays))
        if op != "avg":
            return total.copy()
        return (total.reshape(-1).view(total.real.dtype) / len(arrays)).view(dtype).reshape(total.shape)


def _multiply(a, b):
    """NumPy's own complex product may fuse a multiplication with an addition."""
    product = np.empty_like(a)
    product.real, product.imag = a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real
    return product


def _rounded_once(values, dtype):
    """ml_dtypes goes from float64 to bfloat16 through float32, which rounds twice."""
    if dtype != BFLOAT16:
        return values.astype(dtype)
    spacing = np.exp2(np.maximum(np.frexp(values)[1] - 8, -133).astype(np.float64))
    return (np.rint(values / spacing) * spacing).astype(dtype)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if actual.tobytes() != expected.tobytes():
        wide = np.complex128 if actual.dtype.kind in "fcV" else actual.dtype
        # NaN payloads are the one thing that may differ.
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(actual.astype(wide), expected.astype(wide))
        numbers = actual == actual
        assert actual[numbers].tobytes() == expected[numbers].tobytes(), "the signs of zeros differ"


def assert_close(actual, expected):
    """Equal but for the order of rounding."""
    if expected.dtype.kind in "biu":
        return assert_same_bits(actual, expected)
    tolerance = 16 * float(ml_dtypes.finfo(expected.dtype).eps)
    actual, expected = actual.astype(np.complex128), expected.astype(np.complex128)
    return np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_within_wire_bound(actual, inputs, op, wire, narrowings):
    """The bound of docs/wire.md, for flat arrays whose terms are each narrowed at most so many times."""
    terms, divisor = np.array(inputs).astype(np.float64), len(inputs) if op == "avg" else 1
    sizes, expected = np.abs(terms), terms.sum(axis=0) / divisor
    if wire == "int8":
        blocks = np.pad(sizes, ((0, 0), (0, -len(expected) % 32))).reshape(len(terms), -1, 32)
        sizes = blocks.max(axis=2).repeat(32, axis=1)[:, : len(expected)]
    relative = (1 + {"bf16": 1 / 256, "int8": 1 / 250}[wire]) ** narrowings - 1 + len(terms) * 2.0**-24
    bound = relative * sizes.sum(axis=0) / divisor + (len(terms) + 2) * 2.0**-134
    # The result is then rounded to the array's type.
    limits = ml_dtypes.finfo(actual.dtype)
    bound += (np.abs(expected) + bound) * float(limits.eps) / 2 + float(limits.smallest_subnormal) / 2
    errors = np.abs(actual.astype(np.float64) - expected)
    assert (errors <= bound).all(), f"{np.max(errors / bound):.3f} times the bound at {np.argmax(errors / bound)}"


COLLECTIVES = [str(each) for each in Collective]


def call_of(collective, op="sum", root=0, counts=None):
    """The keywords that this collective takes."""
    kind = Collective(collective)
    wanted = {"op": kind.reduces, "root": kind.rooted, "counts": counts is not None and kind.parts(2) > 1}
    return {name: value for name, value in {"op": op, "root": root, "counts": counts}.items() if wanted[name]}


def oracle(collective, inputs, op="sum", root=0, counts=None):
    """Each rank's result, by NumPy alone. None for a rank that gets none."""
    ranks = range(len(inputs))

    def split(array, rows):
        return np.split(array, len(inputs) if rows is None else np.cumsum(rows)[:-1])

    if collective == "all_to_all":
        parts = [split(each, counts and counts[rank]) for rank, each in enumerate(inputs)]
        return [np.concatenate([each[rank] for each in parts]) for rank in ranks]
    if collective in ("all_gather", "gather"):
        result = np.concatenate(inputs)
    else:
        result = inputs[root] if collective in ("broadcast", "scatter") else left_to_right(inputs, op)
    if collective.endswith("scatter"):
        return split(result, counts)
    return [result if rank == root or collective not in ("reduce", "gather") else None for rank in ranks]


def uneven_case(collective, ranks, rows, row_shape, dtype, seed, values=whole_numbers):
    """Inputs, and counts that give each rank up to `rows` rows of each segment."""
    random = np.random.default_rng(seed)
    counts = random.integers(0, rows + 1, (ranks, ranks) if collective == "all_to_all" else ranks).tolist()
    if collective == "all_to_all":
        lengths = list(map(sum, counts))
    else:
        lengths = counts if collective.endswith("gather") else [sum(counts)] * ranks
    inputs = values(ranks, (max(lengths), *row_shape), dtype, seed)
    return [each[:length].copy() for each, length in zip(inputs, lengths, strict=True)], counts


def assert_results(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        if wanted is not None:
            assert_same_bits(memory.fetch(result), wanted)
