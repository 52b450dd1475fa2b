"""Errors that show the right call, mostly for the habits of someone who comes from mpi4py."""

import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import wraps
from typing import Any, NoReturn, TypeVar, cast

from topocomm.collectives import Collective
from topocomm.errors import ArgumentError, ArgumentTypeError
from topocomm.runtime.arithmetic import OPS
from topocomm.runtime.scalars import is_number
from topocomm.text import checked_root, listing

Method = TypeVar("Method", bound=Callable[..., Any])

# `{x}` is an array, or a list of them.
_COLLECTIVE_CALLS = {
    "allreduce": 'comm.all_reduce({x}, op="sum", out=result{more})',
    "reduce": 'comm.reduce({x}, op="sum", root=0, out=result{more})',
    "bcast": "comm.broadcast({x}, root=0{more})",
    "allgather": "result = comm.all_gather({x}{more})",
    "allgatherv": "result = comm.all_gather({x}, counts=counts{more})",
    "gather": "result = comm.gather({x}, root=0{more})",
    "gatherv": "result = comm.gather({x}, root=0, counts=counts{more})",
    "scatter": "part = comm.scatter({x}, root=0{more})",
    "scatterv": "part = comm.scatter({x}, root=0, counts=counts{more})",
    "reduce_scatter": 'part = comm.reduce_scatter({x}, op="sum", counts=counts{more})',
    "reduce_scatter_block": 'part = comm.reduce_scatter({x}, op="sum"{more})',
    "alltoall": "result = comm.all_to_all({x}{more})",
    "alltoallv": "result = comm.all_to_all({x}, counts=counts{more})",
}
_TRANSFERS = {
    "send": "comm.send(array, dst{more})",
    "ssend": "comm.send(array, dst{more})",
    "bsend": "comm.send(array, dst{more})",
    "recv": "comm.recv(array, src{more})",
    "sendrecv": "comm.sendrecv(outgoing, dst, incoming, src{more})",
    "sendrecv_replace": "comm.sendrecv(array, dst, array, src{more})",
}
_NO_TAGS = "There are no tags: the messages from one rank to another arrive in the order in which they were sent."
_KEYWORD_ADVICE = {
    "dest": "dest= is called dst=.",
    "source": "source= is called src=.",
    **dict.fromkeys(("tag", "sendtag", "recvtag"), _NO_TAGS),
    "status": "There is no status: the receiver names the sender, and passes an array of the message's shape.",
}
_OP_NAMES = {"add": "sum", "mean": "avg", "average": "avg", "minimum": "min", "maximum": "max", "amin": "min"}
_OP_NAMES |= {"amax": "max", "mul": "prod", "multiply": "prod", "product": "prod", "lor": "max", "land": "min"}
_OP_NAMES |= {op: op for op in OPS}


def _spellings(calls: Mapping[str, str], x: str) -> dict[str, str]:
    """mpi4py has each call with a small and a capital letter, and with an `i` for asynchronous."""
    return {
        spell(prefix + name): f"Use {call.format(x=x, more=more)}."
        for name, call in calls.items()
        for prefix, more in (("", ""), ("i", ", async_op=True"))
        for spell in (str.lower, str.capitalize)
    }


_BOTH_KINDS = {
    **dict.fromkeys(("Get_size", "world_size"), "Use comm.size."),
    **dict.fromkeys(("Free", "free", "Disconnect"), "Use comm.close()."),
    **dict.fromkeys(("Ibarrier", "ibarrier"), "Use comm.barrier(async_op=True)."),
    "Barrier": "Use comm.barrier().",
}
OF_PROCESSES = {
    **_BOTH_KINDS,
    **_spellings(_COLLECTIVE_CALLS | _TRANSFERS, "array"),
    **dict.fromkeys(("Dup", "Clone"), "Use comm.split(0, key=comm.rank)."),
    **dict.fromkeys(("Scan", "scan"), "For a number, use comm.all_gather(x).cumsum()[comm.rank]."),
    **dict.fromkeys(("Exscan", "exscan"), "For a number, use comm.all_gather(x)[: comm.rank].sum()."),
    **dict.fromkeys(("Probe", "probe", "Iprobe", "iprobe"), "Send the length first, then use comm.recv(array, src)."),
    "Get_rank": "Use comm.rank.",
    "Split": "Use comm.split(color, key).",
    "Abort": "Raise an exception or call sys.exit(1). The other ranks then get a PeerLostError.",
    "ordinals": "Use comm.ordinal.",
}
OF_ONE_PROCESS = {
    **_BOTH_KINDS,
    **_spellings(_COLLECTIVE_CALLS, "arrays"),
    **dict.fromkeys(
        ("rank", "Get_rank", "split", "Split", *_spellings(_TRANSFERS, "")),
        "It drives every rank from one process. For a process for each rank, as in MPI, use comm = topocomm.init().",
    ),
    "ordinal": "Use comm.ordinals[rank].",
}
OF_WORK = {
    "Wait": "Use work.wait().",
    **dict.fromkeys(("Test", "test"), "Use work.is_completed()."),
    **dict.fromkeys(("Waitall", "waitall"), "Call wait() on each, or make the calls inside `with comm.group():`."),
}


class _Missing:
    """An attribute that a class lacks, with advice. A `__getattr__` would slow every method of the class down."""

    def __init__(self, name: str, advice: str) -> None:
        self._name, self._advice = name, advice

    def __get__(self, instance: object, owner: type) -> NoReturn:
        raise AttributeError(f"{owner.__name__} has no attribute {self._name!r}. {self._advice}")


def _present(owner: type, names: Iterable[str]) -> list[str]:
    return [name for name in names if not isinstance(inspect.getattr_static(owner, name, None), _Missing)]


class _AdvisingType(type):
    def __dir__(cls) -> list[str]:
        return _present(cls, super().__dir__())


class Advising(metaclass=_AdvisingType):
    """The base of a class with advice for names that it lacks. `dir`, `hasattr` and mypy do not see those."""

    __slots__ = ()

    def __init_subclass__(cls, advice: Mapping[str, str] | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name, text in (advice or {}).items():
            if not hasattr(cls, name):
                setattr(cls, name, _Missing(name, text))

    def __dir__(self) -> list[str]:
        return _present(type(self), super().__dir__())


def showing_its_call(method: Method) -> Method:
    """For a send or a receive: arguments that do not fit its signature get an error with the right call."""
    call = _TRANSFERS[method.__name__].format(more="")

    @wraps(method)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        try:
            return method(*arguments, **keywords)
        except TypeError as error:
            # With a further frame, the method has started, so its arguments did fit.
            if error.__traceback__ and error.__traceback__.tb_next:
                raise
            advice = dict.fromkeys(text for name, text in _KEYWORD_ADVICE.items() if name in keywords)
            has_tag = len(arguments) > method.__code__.co_argcount
            cause = " ".join(advice) or (_NO_TAGS if has_tag else f"{str(error).partition('() ')[2].capitalize()}.")
            fills = "" if method.__name__ == "send" else " It fills an array that you pass, from a rank that you name."
            raise ArgumentTypeError(f"{method.__name__}: {cause} Use {call}.{fills}") from None

    return cast(Method, checked)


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
