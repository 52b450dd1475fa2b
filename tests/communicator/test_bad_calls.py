import numpy as np
import pytest

from tests.support.commands import run
from tests.support.gpus import to_gpus
from tests.support.values import assert_same_bits, whole_numbers
from topocomm import Communicator, MismatchError, TopocommError, TopologyError


def replaced(arrays, rank, array):
    return [array if index == rank else each for index, each in enumerate(arrays)]


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


BAD_CALLS = {
    "count": (lambda c, a: c.all_reduce(a[:2]), MismatchError, "2 arrays, but the communicator has 3 ranks"),
    "one array": (lambda c, a: c.all_reduce(a[0]), TypeError, "a list with one array for each rank"),
    "shape": (lambda c, a: c.all_reduce(replaced(a, 1, a[1][:9])), MismatchError, r"rank 1 passed float32\[9\]"),
    "type": (lambda c, a: c.all_reduce(replaced(a, 2, a[2].view("i4"))), MismatchError, "rank 2 passed int32"),
    "not an array": (lambda c, a: c.all_reduce(replaced(a, 1, [1.0] * 10)), TypeError, "rank 1's array, a list"),
    "byte order": (lambda c, a: c.all_reduce([each.view(">f4") for each in a]), TypeError, "byte order"),
    "objects": (lambda c, a: c.all_reduce([each.astype(object) for each in a]), TypeError, "object"),
    "dates": (lambda c, a: c.all_reduce([each.view("M8[s]") for each in a]), TypeError, "datetime64"),
    "read-only": (lambda c, a: c.all_reduce(replaced(a, 2, read_only(a[2]))), ValueError, "rank 2's .* read-only"),
    "bytes": (lambda c, a: c.all_reduce([bytes(4), bytearray(4), bytearray(4)]), ValueError, "read-only"),
    "same array": (lambda c, a: c.all_reduce(replaced(a, 1, a[0])), ValueError, "share memory"),
    "shifted": (lambda c, a: c.all_reduce([x[:9] for x in a], out=[x[1:] for x in a]), ValueError, "share memory"),
    "swapped out": (lambda c, a: c.all_reduce(a, out=a[::-1]), ValueError, "share memory"),
    "repeats itself": (
        lambda c, a: c.all_reduce(replaced(a, 0, np.lib.stride_tricks.as_strided(a[0], strides=(0,)))),
        ValueError,
        "elements that share memory",
    ),
    "out shape": (lambda c, a: c.all_reduce(a, out=whole_numbers(3, 9)), MismatchError, "rank 0's output"),
    "op": (lambda c, a: c.all_reduce(a, "mean"), ValueError, "sum, avg, min, max or prod"),
    "integer avg": (lambda c, a: c.all_reduce([each.view("i4") for each in a], "avg"), TypeError, "average of int32"),
    "complex max": (lambda c, a: c.all_reduce([each.view("c8") for each in a], "max"), TypeError, "no order"),
    "root": (lambda c, a: c.broadcast(a, 3), ValueError, "the ranks are 0 to 2"),
    "negative root": (lambda c, a: c.reduce(a, root=-1), ValueError, "the ranks are 0 to 2"),
    "stream": (lambda c, a: c.all_reduce(a, stream=0), ValueError, "stream= is for GPUs"),
}


@pytest.mark.parametrize(("call", "kind", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_a_bad_call_names_its_cause_writes_nothing_and_spoils_nothing(call, kind, message):
    arrays, originals = whole_numbers(3, 10), whole_numbers(3, 10)
    with Communicator(["cpu"] * 3) as communicator:
        communicator.all_reduce(whole_numbers(3, 10))  # So that the call could pass for a repeated one.
        with pytest.raises(kind, match=message) as caught:
            call(communicator, arrays)
        assert isinstance(caught.value, TopocommError)
        assert_same_bits(arrays, originals)
        assert_same_bits(communicator.all_reduce(arrays)[0], sum(originals))


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"devices": []}, ValueError, "1 to 64"),
        ({"devices": "cpu"}, TypeError, "one for each rank"),
        ({"devices": ["cpu", 0]}, ValueError, "mixes the host with GPUs"),
        ({"devices": ["tpu"]}, ValueError, "not a device"),
        ({"devices": [0, 99]}, ValueError, "no cuda:99"),
        ({"devices": ["cpu"] * 3, "topology": "dgx1-v100"}, TopologyError, "8 GPUs, but devices names 3"),
        ({"devices": ["cpu"], "algorithm": "fastest"}, ValueError, "Choose auto"),
        ({"devices": ["cpu"], "timeout": 0}, ValueError, "positive number"),
    ],
)
def test_a_bad_communicator_is_refused(arguments, kind, message):
    with pytest.raises(kind, match=message):
        Communicator(**arguments)


@pytest.mark.parametrize("variable", ["TOPOCOMM_TIMEOUT", "TOPOCOMM_DETERMINISTIC", "TOPOCOMM_LOG"])
def test_a_bad_variable_is_named(monkeypatch, variable):
    monkeypatch.setenv(variable, "maybe")
    with pytest.raises(ValueError, match=f"{variable} is 'maybe'"):
        Communicator(["cpu"])


def test_a_closed_communicator_says_so():
    with Communicator(["cpu"] * 2) as communicator:
        pass
    communicator.close()
    with pytest.raises(ValueError, match="closed"):
        communicator.all_reduce(whole_numbers(2, 4))


def test_arrays_on_the_wrong_device_are_refused(virtual):
    values = whole_numbers(2, 8)
    with Communicator([0, 1]) as on_gpus, Communicator(["cpu"] * 2) as on_host:
        with pytest.raises(ValueError, match="rank 0's array is on cuda:1, but the rank is on cuda:0"):
            on_gpus.all_reduce(to_gpus(values, [1, 0]))
        with pytest.raises(ValueError, match="is on the host, but the rank is on cuda:0"):
            on_gpus.all_reduce(values)
        with pytest.raises(ValueError, match="is on cuda:0, but the rank is on the host"):
            on_host.all_reduce(to_gpus(values, [0, 1]))


def test_without_cupy_the_error_says_what_to_install():
    process = run("-c", "import sys, topocomm; sys.modules['cupy'] = None; topocomm.Communicator([0])")
    assert "DeviceError" in process.stderr
    assert 'pip install ".[cuda13]"' in process.stderr


def test_without_a_gpu_the_error_says_which_flag_to_pass():
    process = run("-c", "import topocomm; topocomm.Communicator()", env={"CUDA_VISIBLE_DEVICES": ""})
    assert "CUDA finds no GPU" in process.stderr
    assert "--device cpu" in process.stderr


def test_a_repeated_call_is_still_checked():
    good = [np.full(8, rank, np.float32) for rank in range(3)]
    memory, frozen = np.zeros(12, np.float32), np.zeros(8, np.float32)
    frozen.flags.writeable = False
    with Communicator(["cpu"] * 3) as communicator:
        for _ in range(2):
            communicator.all_reduce([each.copy() for each in good])
            communicator.all_reduce(good, out=[each.copy() for each in good])
        for others in ([memory[:8], memory[4:]], [good[0], good[1]], [good[1], frozen], [good[1], good[2][:7]]):
            with pytest.raises(ValueError, match="No array was changed"):
                communicator.all_reduce([good[0], *others])
        with pytest.raises(ValueError, match="share memory"):
            communicator.all_reduce(good, out=good[::-1])
        assert [each[0] for each in good] == [0, 1, 2]
        communicator.all_reduce([good[0][::-1], np.arange(8, dtype=np.float32), good[2]])
    assert good[0].tolist() == list(range(9, 1, -1))
