"""Translated PTX computes what NumPy does."""

import ml_dtypes
import numpy
import pytest
from numpy.testing import assert_array_equal

from tools.vgpu import VgpuError
from tools.vgpu.ptx.parser import parse
from tools.vgpu.ptx.translator import translate

from .support import new_stream, on_device, run


def evaluate(name, x, y):
    out, stream = on_device(0, numpy.zeros((9, x.size), x.dtype)), new_stream()
    run(name, stream, out, on_device(0, x), on_device(0, y), x.size, blocks=3)
    stream.synchronize()
    return out.get()


def truncated_quotient(x, y):
    return (x - numpy.fmod(x, y)) // y


def test_integers(cupy):
    generator = numpy.random.default_rng(0)
    x, y = generator.integers(-(2**63), 2**63, (2, 2000)) >> generator.integers(0, 63, (2, 2000))
    expected = [
        x * y,
        truncated_quotient(x, y | 1),
        numpy.fmod(x, y | 1),
        x >> (y & 63),
        numpy.minimum(x, y),
        [int(value).bit_count() for value in x.view("u8")],
        truncated_quotient(x.astype("i4"), y.astype("i4") | 1),
        (x.view("u8") // (y | 1).view("u8")).view("i8"),
        x.astype("i1"),
    ]
    assert_array_equal(evaluate("integers", x, y), expected)


def test_floats(cupy):
    generator = numpy.random.default_rng(0)
    x, y = (generator.normal(size=(2, 2000)) * 10.0 ** generator.integers(-8, 8, (2, 2000))).astype("f4")
    x[:5], y[:5] = [numpy.nan, numpy.inf, 0, 2.5, 65520], [1, -numpy.inf, 0, numpy.nan, 0]
    with numpy.errstate(all="ignore"):
        expected = [x + y, x * y, x / y, numpy.sqrt(abs(x)), numpy.fmax(x, y), numpy.rint(x), x.astype("f8") / 3]
        expected += [x.astype("f2") + y.astype("f2"), x.astype(ml_dtypes.bfloat16) * y.astype(ml_dtypes.bfloat16)]
    assert_array_equal(evaluate("floats", x, y), [row.astype("f4") for row in expected])


def test_threads_cooperate(cupy):
    values, stream = numpy.arange(512) ** 3, new_stream()
    result = on_device(0, numpy.zeros(1, "i8"))
    run("total", stream, result, on_device(0, values), blocks=4, threads=128)
    stream.synchronize()
    assert result.get()[0] == values.sum()


def test_cupys_own_kernels_run(cupy):
    assert (cupy.asarray([1.5, 2.5]) * 2).get().tolist() == [3, 5]


@pytest.mark.parametrize("instruction", ["frobnicate.b32 %r1, %r1", "add.strangely.s32 %r1, %r1, 1"])
def test_unknown_instructions_and_modifiers_are_refused(instruction):
    with pytest.raises(VgpuError, match="is not modelled"):
        translate(parse(f".entry k() {{ .reg .b32 %r<2>; {instruction}; }}"))


def test_conversions_to_bfloat16_round_to_even_and_have_one_nan(cupy):
    cases = {0x3F808000: 0x3F80, 0x3F818000: 0x3F82, 0x3F808001: 0x3F81, 0x7F7FFFFF: 0x7F80, 0x80018000: 0x8002}
    cases |= {0xFF800000: 0xFF80, 0x7F800001: 0x7FFF, 0xFFC12345: 0x7FFF}
    out, stream = on_device(0, numpy.zeros((len(cases), 2), "u4")), new_stream()
    run("to_bfloat16", stream, out, on_device(0, numpy.array(list(cases), "u4")), threads=len(cases))
    assert out.get(stream).tolist() == [[bits, 0x3F800000 | bits] for bits in cases.values()]


def test_a_parameter_can_be_indexed(cupy):
    out, stream = on_device(0, numpy.zeros(32, "i8")), new_stream()
    run("look_up", stream, out, numpy.arange(32).view([("words", "i8", 32)])[0])
    assert_array_equal(out.get(stream), numpy.arange(32)[::-1])
