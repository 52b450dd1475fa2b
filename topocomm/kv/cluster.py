"""Finds a job's workers and servers: from a list of servers, `TF_CONFIG`, MXNet's `DMLC_*` variables or a launcher."""

import ipaddress
import re
from collections.abc import Sequence
from typing import NamedTuple

from topocomm.bootstrap import launch_env
from topocomm.bootstrap.launch_env import Job
from topocomm.config import variable
from topocomm.documents import Field
from topocomm.errors import ArgumentError, ArgumentTypeError
from topocomm.text import listing

MOST_SERVERS, MOST_WORKERS = 256, 4096
DEFAULT_NAMESPACE = "default"
_ADDRESS = re.compile(r"(?P<host>[\w.-]+|\[[0-9A-Fa-f:.]+\]):(?P<port>\d{1,5})", re.ASCII)
_TF_WORKERS, _TF_ROLES = ("chief", "master", "worker"), ("chief", "master", "worker", "ps", "evaluator")
_DMLC_RANKS = ("DMLC_WORKER_ID", "DMLC_RANK", "DMLC_TASK_ID")


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: object, origin: str, least_port: int = 1) -> "Address":
        match = _ADDRESS.fullmatch(text.strip()) if isinstance(text, str) else None
        if not match or not least_port <= int(match["port"]) < 1 << 16:
            raise ArgumentError(f"{origin} has {text!r}. Write an address as HOST:PORT, such as node1:7000.")
        return cls(match["host"].lower(), int(match["port"]))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class Cluster(NamedTuple):
    """A job as `source` describes it. `job` is None for a process that works alone.

    `server_count` may be larger than the list of `servers`, since MXNet's variables give no addresses.
    """

    source: str
    job: Job | None
    servers: Sequence[Address] = ()
    server_count: int = 0
    is_evaluator: bool = False


def listed_servers(given: object) -> list[Address]:
    """From the argument `servers`, or else from TOPOCOMM_KV_SERVERS."""
    origin = "TOPOCOMM_KV_SERVERS" if given is None else "servers"
    if (found := variable(origin) if given is None else given) is None:
        return []
    if not isinstance(found := found.replace(",", " ").split() if isinstance(found, str) else found, list | tuple):
        raise ArgumentTypeError(f"servers is {given!r}. Pass a list such as ['node1:7000', 'node2:7000'].")
    if not 1 <= len(found) <= MOST_SERVERS:
        raise ArgumentError(f"{origin} lists {len(found)} servers. List from 1 to {MOST_SERVERS}.")
    return [Address.parse(each, origin) for each in found]


def checked_namespace(name: object, origin: str, is_numbered: bool = False) -> str:
    """Only the names that topocomm gives to a script's further stores are numbered, as in `default#2`."""
    if not isinstance(name, str):
        raise ArgumentTypeError(f"{origin} is {name!r}. Pass a string.")
    if not 0 < len(name) <= 200 + 20 * is_numbered or not name.isprintable() or ("#" in name and not is_numbered):
        raise ArgumentError(f"{origin} is {name[:60]!r}. It must be 1 to 200 printable characters, with no #.")
    return name


def of_worker(has_servers: bool) -> Cluster:
    """This worker's job. Servers tell a job from others, so with them the launcher need not."""
    launched = launch_env.current(needs_key=not has_servers and not _is_described())
    if variable("TF_CONFIG") and variable("DMLC_NUM_WORKER"):
        raise ArgumentError("Both TF_CONFIG and DMLC_NUM_WORKER describe the cluster. Unset one.")
    described = _from_tf_config() or _from_dmlc(launched)
    if described is None:
        return Cluster("the launcher", launched)
    if launched is None or launched.size == 1:
        return described
    if described.job and described.job.size not in (1, launched.size):
        raise ArgumentError(
            f"{described.source} has {described.job.size} workers, but the launcher has started {launched.size}, "
            f"with {launched.origin}. Make them agree, or unset one."
        )
    return described._replace(job=launched if launched.is_named or not described.job else described.job)


def address_of_server() -> Address | None:
    """Where the cluster's description wants this server, if there is one."""
    if tf_config := _tf_config():
        tasks, role, index = tf_config
        if role != "ps":
            raise ArgumentError(f"TF_CONFIG makes this process a {role}, and not a ps. Give --bind to serve anyway.")
        return tasks["ps"][index]
    if variable("DMLC_ROLE") not in ("server", "scheduler"):
        return None
    if variable("DMLC_ROLE") == "scheduler" or launch_env.number("DMLC_NUM_SERVER", 1) != 1:
        raise ArgumentError(
            "topocomm has no scheduler, so DMLC_* can describe only one server. Start each server with --bind, and "
            "give the workers their addresses in TOPOCOMM_KV_SERVERS."
        )
    return _dmlc_root()


def _is_described() -> bool:
    return bool(variable("TF_CONFIG") or variable("DMLC_NUM_WORKER"))


def _tf_config() -> tuple[dict[str, list[Address]], str, int] | None:
    """The addresses of each role, and this process's role and index."""
    if not (text := variable("TF_CONFIG")):
        return None
    try:
        root = Field.parse(text, ArgumentError)
        tasks = {role: root["cluster"][role].elements(MOST_WORKERS) for role in root["cluster"].names()}
        if not any(tasks.values()):
            if root["task"].names() and root["task"]["index"].value not in (None, 0, "0"):
                root["cluster"].refuse("the addresses of the job's tasks")
            return None
        if unknown := [role for role in tasks if role not in _TF_ROLES]:
            raise ArgumentError(f"The role {unknown[0]!r} is not one of {listing(_TF_ROLES)}.")
        role = root["task"]["type"].choice([*(role for role in tasks if tasks[role]), "evaluator"])
        given = root["task"]["index"]
        given = Field(int(given.value), given.path, given.error) if str(given.value).isdecimal() else given
        index = 0 if role == "evaluator" else given.integer(0, len(tasks[role]) - 1)
        return (
            {role: [Address.parse(each.value, each.path) for each in own] for role, own in tasks.items()},
            role,
            index,
        )
    except ArgumentError as error:
        raise ArgumentError(f"TF_CONFIG cannot be used. {error}") from None


def _from_tf_config() -> Cluster | None:
    if not (tf_config := _tf_config()):
        return None
    tasks, role, index = tf_config
    if role == "ps":
        raise ArgumentError("TF_CONFIG makes this process a ps. Run `topocomm serve` in its place.")
    servers = tasks.get("ps", [])
    if role == "evaluator":
        return Cluster("TF_CONFIG", None, servers, len(servers), is_evaluator=True)
    workers = [(each, number) for each in _TF_WORKERS for number in range(len(tasks.get(each, ())))]
    rank, addresses = workers.index((role, index)), [tasks[each][number] for each, number in workers]
    hosts = ["" if each.is_loopback else each.host for each in addresses]
    local_rank, local_size = hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank])
    job = Job(
        "TF_CONFIG",
        rank,
        len(hosts),
        local_rank,
        local_size,
        _key(addresses[0]),
        "TF_CONFIG",
        address=str(addresses[0]),
        name=_key(addresses[0]),
    )
    return Cluster("TF_CONFIG", job, servers, len(servers))


def _from_dmlc(launched: Job | None) -> Cluster | None:
    if not variable("DMLC_NUM_WORKER"):
        if name := next(filter(variable, ("DMLC_PS_ROOT_URI", "DMLC_NUM_SERVER")), None):
            raise ArgumentError(f"{name} describes a cluster, but DMLC_NUM_WORKER is not set. Set it, or unset that.")
        return None
    if (role := variable("DMLC_ROLE") or "worker") != "worker":
        raise ArgumentError(f"DMLC_ROLE is {role!r}. Only a worker creates a store. A server runs `topocomm serve`.")
    size, server_count = launch_env.number("DMLC_NUM_WORKER", 1), launch_env.number("DMLC_NUM_SERVER", 0)
    if name := next(filter(variable, _DMLC_RANKS), None):
        rank = launch_env.number(name, 0)
    elif size == 1 or (launched and launched.size > 1):
        rank = launched.rank % max(1, size) if launched else 0
    else:
        raise ArgumentError(
            f"DMLC_NUM_WORKER is {size}, but topocomm has no scheduler to number the workers. "
            "Give each a DMLC_WORKER_ID."
        )
    if not rank < size <= MOST_WORKERS:
        raise ArgumentError(f"DMLC_* makes this worker {rank} of {size}. They count from 0, up to {MOST_WORKERS}.")
    root = _dmlc_root()
    local_rank, local_size = (rank, size) if root.is_loopback else (0, 1)
    job = Job("DMLC_*", rank, size, local_rank, local_size, _key(root), f"DMLC_NUM_WORKER={size}")
    job = job._replace(address=str(root), name=job.key)
    return Cluster("DMLC_*", job, [root] if server_count == 1 else [], server_count)


def _dmlc_root() -> Address:
    text = f"{variable('DMLC_PS_ROOT_URI') or ''}:{variable('DMLC_PS_ROOT_PORT') or ''}"
    return Address.parse(text, "DMLC_PS_ROOT_URI with DMLC_PS_ROOT_PORT")


def _key(address: Address) -> str:
    return f"{address}/{variable('TOPOCOMM_JOB') or ''}"
