"""Errors that show the right call, mostly for the habits of someone who comes from mpi4py."""

import operator
import sys
from typing import Any

from topocomm.collectives import Collective
from topocomm.errors import ArgumentError, ArgumentTypeError
from topocomm.runtime.arithmetic import OPS
from topocomm.runtime.scalars import is_number
from topocomm.text import checked_root, listing

_OP_NAMES = {"add": "sum", "mean": "avg", "average": "avg", "minimum": "min", "maximum": "max", "amin": "min"}
_OP_NAMES |= {"amax": "max", "mul": "prod", "multiply": "prod", "product": "prod", "lor": "max", "land": "min"}
_OP_NAMES |= {op: op for op in OPS}


def check_op_and_root(collective: Collective, op: Any, root: Any) -> None:
    """Refuses an output in their place, and another library's op."""
    if not collective.reduces:
        if collective.rooted and _is_buffer(root) and not _is_integer(root):
            raise ArgumentTypeError(
                f"The second argument is root, not the output. Use comm.{collective}(array, root=0, out=result)."
            )
    elif not (isinstance(op, str) and op in OPS):
        if _is_buffer(op):
            raise ArgumentError(f"The second argument is op, not the output. Use comm.{collective}(array, out=result).")
        name, known = _name_of(op)
        right = f' Use comm.{collective}(array, op="{known}").' if known else ""
        raise ArgumentError(f"op is {name}. Choose {listing(OPS, 'or')}, as a string.{right}")


def checked_peer(rank: Any, size: int, name: str) -> int:
    """`name` is `dst` or `src`. MPI's special ranks are negative."""
    if rank is None or (isinstance(rank, int) and rank < 0):
        raise (ArgumentTypeError if rank is None else ArgumentError)(
            f"{name} is {rank}, but the ranks are 0 to {size - 1}. There is no MPI.ANY_SOURCE. For MPI.PROC_NULL, "
            f"leave the call out, or pass {name}=None to comm.sendrecv."
        )
    return checked_root(rank, size, name)


def advice_for_array(value: object, is_transfer: bool) -> str | None:
    """For something that is no array."""
    if _is_from_mpi(value):
        return "There is no MPI.IN_PLACE: without out=, comm.all_reduce(array) works in place."
    if isinstance(value, list | tuple) and any(map(_is_from_mpi, value)):
        return "Pass the array alone, not [array, MPI.DOUBLE]: it knows its type. Uneven lengths go in counts=."
    if is_number(value) and is_transfer:
        return "Sends and receives take arrays. Pass numpy.array([x]), and receive into an array of that shape."
    if is_number(value):
        return (
            "Numbers work in all_reduce, reduce, broadcast, all_gather and gather, without counts= and if every rank "
            "passes one. Otherwise pass numpy.array([x])."
        )
    if value is None:
        return "Pass an array. To receive one, make it first, as with numpy.empty(shape, dtype)."
    if isinstance(value, list | tuple) and all(map(is_number, value)):
        return "Make it an array with numpy.asarray(x)."
    if isinstance(value, list | tuple) and all(hasattr(each, "shape") for each in value):
        return "Pass one array, such as numpy.concatenate(x)."
    if hasattr(value, "shape"):
        return None
    return (
        "Python objects are never pickled. Pass a number or an array, such as a structured one, or "
        "bytearray(json.dumps(x).encode())."
    )


def advice_for_device(found: int | None, wanted: int | None, takes_lists: bool) -> str:
    """For an array on the wrong device."""
    if wanted is None:
        return "Copy it to the host, or make the communicator on GPUs"
    if takes_lists:
        return "Make each rank's array inside `with cupy.cuda.Device(comm.ordinals[rank]):`, or on comm.devices[rank]"
    select = "cupy.cuda.Device(comm.ordinal).use() or torch.cuda.set_device(comm.ordinal)"
    if found is None:
        return f'Select the GPU with {select} and copy the array there, or use topocomm.init("cpu")'
    return f"Select the GPU before you make arrays, with {select}"


def _is_from_mpi(value: object) -> bool:
    return type(value).__module__.startswith("mpi4py")


def _is_buffer(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_buffer, value))
    return hasattr(value, "shape") and not isinstance(value, str | type) and not is_number(value)


def _is_integer(value: Any) -> bool:
    """An array of one integer may be."""
    try:
        operator.index(value)
    except TypeError:
        return False
    return True


def _name_of(op: object) -> tuple[str, str | None]:
    """What an error calls the op, and topocomm's name for it if it has one."""
    if _is_from_mpi(op):
        names = (name.upper() for name in _OP_NAMES)
        found = next((name for name in names if getattr(sys.modules["mpi4py.MPI"], name, None) == op), None)
        return (f"MPI.{found}", _OP_NAMES[found.lower()]) if found else ("one of MPI's that topocomm lacks", None)
    name = op if isinstance(op, str) else getattr(op, "name", getattr(op, "__name__", ""))
    return repr(op), _OP_NAMES.get(str(name).lower())
