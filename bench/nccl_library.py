"""The host's time for a call through the NCCL library: one that it serves, and one that it passes on.

A loop in C makes the calls, so that no binding's time is in them. It needs a C compiler. Without GPUs:
python -m tools.vgpu --machine dgx1-v100 --no-execute -- topocomm launch -n 2 -- python -m bench.nccl_library
"""

import argparse
import ctypes
import os
import subprocess
import tempfile
from functools import partial
from typing import Any

import cupy

import topocomm
from bench.timing import interleaved, machine
from tools.nccl_client import address_of, join, real_function
from topocomm.integrations.nccl import library

_COUNT, _FLOAT32, _INT32, _SUM, _AVERAGE = 1024, 7, 2, 0, 4
_LOOPS = """
typedef void *P;
void reduce(int (*call)(P, P, long, int, int, P, P), int n, P array, long count, int type, int op, P comm, P stream) {
    while (n--) call(array, array, count, type, op, comm, stream);
}
void launch(int (*call)(P, int, int, int, int, int, int, int, P, P, P), int calls, P kernel, P array, P stream) {
    while (calls--) call(kernel, 1, 1, 1, 32, 1, 1, 0, stream, &(P){&array}, 0);
}
"""


def _compiled(source: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        command = ("cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/loops.so")
        subprocess.run(command, input=source, text=True, check=True, timeout=60)
        return ctypes.CDLL(f"{folder}/loops.so")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--calls", type=int, default=200)
    given, loops, pointer = parser.parse_args(), _compiled(_LOOPS), ctypes.c_void_p
    # topocomm then serves every call that it can make, and it has no average of integers.
    os.environ.update(TOPOCOMM_ALGORITHM="direct", TOPOCOMM_PROBE="0", TOPOCOMM_LOG="warning")
    library.load()
    with topocomm.init("cpu") as hosts:
        comm, array = join(hosts), cupy.zeros(_COUNT, cupy.float32)
        stream, kernel = (
            cupy.cuda.Stream(non_blocking=True),
            cupy.RawKernel('extern "C" __global__ void bare(float *) {}', "bare"),
        )
        is_last, has_begun = hosts.rank == hosts.size - 1, list[bool]()
        place, on = pointer(array.data.ptr), pointer(stream.ptr)

        def reducing(function: Any, kind: int, op: int) -> Any:
            return partial(loops.reduce, function, given.calls, place, ctypes.c_long(_COUNT), kind, op, comm, on)

        def through_cupy() -> None:
            for _ in range(given.calls):
                kernel((1,), (32,), (array,), stream=stream)

        def take_turns() -> None:
            """The last rank, which compares the calls and is the one reported, calls when the others have."""
            if not is_last and has_begun:
                hosts.barrier()
            has_begun.append(True)
            stream.synchronize()
            hosts.barrier()
            if is_last:
                hosts.barrier()

        launch = ctypes.CDLL("libcuda.so.1").cuLaunchKernel
        rivals = {
            "cupy": through_cupy,
            "driver": partial(loops.launch, launch, given.calls, pointer(kernel.kernel.ptr), place, on),
            "served": reducing(address_of("ncclAllReduce"), _FLOAT32, _SUM),
            "passed": reducing(address_of("ncclAllReduce"), _INT32, _AVERAGE),
            "nccl": reducing(real_function("ncclAllReduce"), _INT32, _AVERAGE),
        }
        us = {name: each * 1e6 / given.calls for name, each in interleaved(rivals, given.rounds, 1, take_turns).items()}
        if not is_last:
            hosts.barrier()
        stream.synchronize()
        if is_last:
            gpu = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
            print(f"Host time of {hosts.size} processes, measured on {machine()} with {gpu}: medians of rounds")
            print(f"A bare launch: {us['cupy']:.2f} us through CuPy, {us['driver']:.2f} us through the driver")
            ratios = (us["served"] / us[each] for each in ("cupy", "driver"))
            print("Served: {:.2f} us, which is {:.2f} and {:.2f} times those".format(us["served"], *ratios))
            print(f"Passed on: {us['passed']:.2f} us, {us['passed'] - us['nccl']:.2f} us more than NCCL's own call")


if __name__ == "__main__":
    main()
