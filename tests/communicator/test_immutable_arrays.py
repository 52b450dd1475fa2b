"""No call writes into an array that its library holds immutable, by whichever protocol it comes."""

import numpy as np
import pytest

from tests.support.gpus import to_gpus
from tests.support.values import assert_results
from topocomm import Communicator, kv


class LikeJax:
    """Its capsule has no version, and so no flag for being read-only. For bfloat16, JAX has no other protocol."""

    def __init__(self, array):
        self._array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, stream=None, max_version=None):
        return self._array.__dlpack__(stream=stream)


class ReadOnlyByInterface:
    """Has the array's interface, which says that it is read-only."""

    def __init__(self, array):
        name = "__array_interface__" if isinstance(array, np.ndarray) else "__cuda_array_interface__"
        interface = getattr(array, name)
        setattr(self, name, interface | {"data": (interface["data"][0], True)})


class ReadOnlyButForDlpack(ReadOnlyByInterface):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class ReadOnlyByDlpack:
    def __init__(self, array):
        (view := array.view()).flags.writeable = False
        self.__dlpack__, self.__dlpack_device__ = view.__dlpack__, view.__dlpack_device__


def read_only_buffer(array):
    return memoryview(array).toreadonly()


CASES = [
    *((each, "cpu") for each in (LikeJax, ReadOnlyButForDlpack, ReadOnlyByDlpack, read_only_buffer)),
    *((each, 0) for each in (LikeJax, ReadOnlyButForDlpack, ReadOnlyByInterface)),
]
ONES = np.ones(4, np.float32)


def fresh(device, count):
    return to_gpus([ONES.copy() for _ in range(count)], [None if device == "cpu" else device] * count)


@pytest.mark.parametrize(("frozen", "device"), CASES)
def test_a_collective_only_reads_it(cupy, frozen, device):
    arrays, out = fresh(device, 2), fresh(device, 2)
    given = list(map(frozen, arrays))
    with Communicator([device] * 2) as comm:
        comm.all_reduce(given, out=out)
        for call in (lambda: comm.all_reduce(given), lambda: comm.broadcast(out, out=given)):
            with pytest.raises(ValueError, match="is read-only"):
                call()
    assert_results([*arrays, *out], [ONES, ONES, 2 * ONES, 2 * ONES])


@pytest.mark.parametrize(("frozen", "device"), CASES)
def test_a_store_only_reads_it(cupy, frozen, device):
    given = frozen(array := fresh(device, 1)[0])
    with kv.create("local") as store:
        store.init("w", 3 * ONES)
        for call in (lambda: store.pull("w", out=given), lambda: store.pushpull("w", given)):
            with pytest.raises(ValueError, match="is read-only"):
                call()
        store.push("w", [given, given])
        assert_results([array, store.pull("w")], [ONES, 2 * ONES])


def test_a_tensor_is_writable_although_torch_2_8_gives_its_capsule_no_version():
    torch = pytest.importorskip("torch")

    class Unversioned(torch.Tensor):
        def __dlpack__(self, stream=None):
            return super().__dlpack__(stream=stream)

    tensors = [torch.ones(4).as_subclass(Unversioned) for _ in range(2)]
    with Communicator(["cpu"] * 2) as comm:
        comm.all_reduce(tensors)
    assert [each.tolist() for each in tensors] == [[2] * 4] * 2
