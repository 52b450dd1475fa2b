"""Someone who comes from mpi4py is shown the right call."""

import mpi4py
import numpy as np
import pytest

import topocomm

mpi4py.rc.initialize = False

MISTAKES = {
    "topocomm.COMM_WORLD": "topocomm.init()",
    "comm.all_reduce(x, op=MPI.SUM)": "op is MPI.SUM. Choose sum, avg, min, max or prod, as a string. Use "
    'comm.all_reduce(array, op="sum")',
    "comm.reduce(1.5, MPI.MAX)": 'comm.reduce(array, op="max")',
    "comm.all_reduce(x, MPI.MAXLOC)": "one of MPI's that topocomm lacks",
    "comm.all_reduce(x, np.minimum)": 'op="min"',
    "comm.all_reduce(x, y)": "comm.all_reduce(array, out=result)",
    "comm.all_reduce(MPI.IN_PLACE, y)": "comm.all_reduce(array, out=result)",
    "comm.gather(x, y)": "comm.gather(array, root=0, out=result)",
    "comm.all_reduce(MPI.IN_PLACE, out=y)": "without out=, comm.all_reduce(array) works in place",
    "comm.broadcast([x, MPI.DOUBLE])": "Pass the array alone",
    "comm.all_reduce([1.0, 2.0])": "numpy.asarray(x)",
    "comm.scatter([x])": "numpy.concatenate(x)",
    "comm.broadcast({'a': 1})": "never pickled",
    "comm.all_gather('text')": "never pickled",
    "comm.send(1.5, 0)": "numpy.array([x])",
    "comm.recv(x, MPI.ANY_SOURCE)": "There is no MPI.ANY_SOURCE",
    "comm.sendrecv(x, MPI.PROC_NULL, y, 0)": "pass dst=None",
    "local.all_reduce([x], [y])": "out=result",
}


@pytest.fixture(scope="module")
def names():
    from mpi4py import MPI

    with topocomm.init("cpu") as comm, topocomm.Communicator(["cpu"]) as local:
        yield {"comm": comm, "local": local, "MPI": MPI, "np": np, "topocomm": topocomm}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_error_shows_the_right_call(names, mistake):
    with pytest.raises((topocomm.TopocommError, AttributeError)) as caught:
        eval(mistake, names | {"x": np.arange(3.0), "y": np.zeros(3)})
    assert MISTAKES[mistake] in str(caught.value)
