import ctypes
import platform

import numpy as np
import pytest

from tests.support.values import COMBINATIONS, HALVES, assert_same_bits, left_to_right, noise
from topocomm import Communicator
from topocomm.core import _native


@pytest.fixture(params=_native.instruction_sets())
def communicator(request, monkeypatch):
    monkeypatch.setattr(_native, "instruction_sets", lambda: (request.param,))
    with Communicator(["cpu"] * 3, deterministic=True) as communicator:
        yield communicator


def test_every_instruction_set_gives_numpys_bits_at_every_length(communicator):
    for dtype, op in COMBINATIONS:
        for count in (1, 7, 33, 131, 2100):
            inputs = noise(3, count, dtype, seed=count)
            expected = left_to_right(inputs, op)
            assert_same_bits(communicator.all_reduce(inputs, op)[1], expected)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("op", ["sum", "avg", "prod"])
def test_every_16_bit_pattern_is_widened_and_rounded_right(communicator, dtype, op):
    random = np.random.default_rng(1)
    inputs = [random.permutation(65536).astype(np.uint16).view(dtype) for _ in range(3)]
    expected = left_to_right(inputs, op)
    assert_same_bits(communicator.all_reduce(inputs, op)[0], expected)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets x86's control register")
def test_subnormals_survive_a_thread_that_flushes_them(communicator):
    inputs = [np.arange(1, 100, dtype=np.uint32).view(np.float32).copy() for _ in range(3)]
    libm, before = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(before)
    libm.fesetenv((ctypes.c_uint32 * 8)(*before[:7], before[7] | 0x8040))
    try:
        assert not (inputs[0] + inputs[1]).view(np.uint32).any()
        communicator.all_reduce(inputs)
    finally:
        libm.fesetenv(before)
    assert inputs[0].view(np.uint32).tolist() == list(range(3, 300, 3))
