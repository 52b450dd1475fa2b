"""A program that knows only NCCL. It makes the all-reduces of a tensor-parallel model's decoding, on all the GPUs.

topocomm run -- python examples/nccl_program.py
"""

import cupy
import numpy as np
from cupy.cuda import nccl

CALLS, LENGTH = 64, 4096

gpus = [cupy.cuda.Device(each) for each in range(cupy.cuda.runtime.getDeviceCount())]
comms = nccl.NcclCommunicator.initAll(len(gpus))
inputs, outputs = [], []
for gpu in gpus:
    with gpu:
        inputs.append(cupy.asarray(np.arange(LENGTH, dtype="float32") * gpu.id))
        outputs.append(cupy.empty(LENGTH, "float32"))

for _ in range(CALLS):
    nccl.groupStart()
    for comm, source, target in zip(comms, inputs, outputs, strict=True):
        comm.allReduce(source.data.ptr, target.data.ptr, LENGTH, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
    nccl.groupEnd()

expected = np.arange(LENGTH) * sum(gpu.id for gpu in gpus)
assert all((each.get() == expected).all() for each in outputs)
print(f"{CALLS} all-reduces on {len(gpus)} GPUs were right.")
for comm in comms:
    comm.destroy()
