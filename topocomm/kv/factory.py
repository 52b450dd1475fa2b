"""`create`: the kinds of store, and MXNet's variables."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from topocomm import config
from topocomm.api import local, process
from topocomm.bootstrap import launch_env
from topocomm.bootstrap.base import waiting_for
from topocomm.bootstrap.shared_segment import SharedSegment
from topocomm.config import Config, TreeSearch
from topocomm.devices import Device
from topocomm.errors import ArgumentError, ArgumentTypeError
from topocomm.kv import cluster
from topocomm.kv.backend import Backend
from topocomm.kv.cluster import DEFAULT_NAMESPACE, Address, Cluster
from topocomm.kv.holders import Holders
from topocomm.kv.servers import require_extra
from topocomm.kv.shared_memory import SharedMemoryBackend
from topocomm.kv.store import KVStore
from topocomm.kv.synchronous import SyncBackend
from topocomm.kv.workers import Workers
from topocomm.planning.network import LINK_USAGE_PENALTY
from topocomm.text import check_choice, whole_number
from topocomm.topology.machine import Topology
from topocomm.topology.sources import Source

KINDS = ("local", "device", "nccl", "dist_sync", "dist_device_sync", "dist_async")
_ALIASES = {"dist": "dist_sync", "dist_sync_device": "dist_device_sync"}
_ARRAY_BOUND = 10_000_000

# How many unnamed stores this process has made, for each list of servers and each TOPOCOMM_KV_NAMESPACE.
_unnamed = Counter[tuple[object, ...]]()


def create(
    name: str = "local",
    *,
    devices: Sequence[Device] | None = None,
    device: Device | None = None,
    topology: Topology | Source | None = None,
    algorithm: str | None = None,
    deterministic: bool | None = None,
    timeout: float | None = None,
    engine: str | None = None,
    staleness: int | None = None,
    servers: Sequence[str] | str | None = None,
    namespace: str | None = None,
    resume: bool | None = None,
) -> KVStore:
    """A store of the kind `local`, `device`, `nccl`, `dist_sync`, `dist_device_sync` or `dist_async`.

    `devices` are the GPUs of a `device` or `nccl` store; by default, those of its first push. `device` is the GPU of a
    `dist_device_sync` worker, as for `init`. With `staleness`, a `dist_async` worker is never more than that many
    pushes ahead of another when it starts one. With `servers`, each a `HOST:PORT` of `topocomm serve`, those hold its
    values, under a `namespace`. If that holds another run's values, `resume` must say whether to go on with them or
    to start empty. The other arguments are those of a communicator.
    """
    check_choice("kind of store", name := _ALIASES.get(name, name) if isinstance(name, str) else name, KINDS)
    if staleness is not None and (name != "dist_async" or whole_number("staleness", staleness) < 0):
        raise ArgumentError(f"staleness is {staleness}. It is 0 or more, and only for dist_async.")
    if name != "dist_async" and (namespace is not None or resume is not None):
        raise ArgumentError(
            f"namespace and resume are for dist_async. A {name} store shares nothing, and starts empty."
        )
    if not isinstance(resume, bool | None):
        raise ArgumentTypeError(f"resume is {resume!r}. Pass True or False.")
    if devices is not None and name.startswith("dist"):
        raise ArgumentError(f"devices is for a store of one process. Each worker of {name} has one device.")
    if device is not None and str(device) != "cpu" and name != "dist_device_sync":
        raise ArgumentError(f"device is for dist_device_sync, and not for {name}.")
    configured = _config(name, algorithm, deterministic, timeout, engine)
    topology = config.topology() if topology is None else topology
    backend: Backend
    listed = cluster.listed_servers(servers) if servers is not None or name.startswith("dist") else []
    if listed and name != "dist_async":
        raise ArgumentError(
            f"Servers are for dist_async. The workers of {name} hold the values themselves, so leave out "
            f"{'TOPOCOMM_KV_SERVERS' if servers is None else 'servers'}."
        )
    if name == "dist_async":
        backend = _asynchronous(listed, namespace, resume, configured, staleness)
    elif name.startswith("dist"):
        backend = _distributed(configured, "cpu" if name == "dist_sync" else device, topology)
    else:

        def on_gpus(chosen: Sequence[Device]) -> Holders:
            return Holders(local.with_config(chosen, topology, configured))

        is_on_host = name == "local" or (devices is not None and all(str(each) == "cpu" for each in devices))
        holders = Holders(None) if is_on_host or devices is None else on_gpus(devices)
        follows_pushes = not (is_on_host or devices)
        backend = SyncBackend(Workers(None), holders, on_gpus if follows_pushes else None, configured.deterministic)
    return KVStore(name, backend)


def _distributed(configured: Config, device: Device | None, topology: Topology | Source | None) -> SyncBackend:
    found = cluster.of_worker(has_servers=False)
    if found.is_evaluator:
        raise ArgumentError("TF_CONFIG makes this process an evaluator. Load a checkpoint into a local store instead.")
    if found.server_count and found.job and found.job.rank == 0:
        config.logger().warning(
            "%s has servers, but a synchronous store needs none and leaves them idle.", found.source
        )
    with ExitStack() as undo:
        on_device = process.init_with(configured, device, topology if device != "cpu" else None, found.job)
        held = hosts = undo.enter_context(on_device)
        if held.device != "cpu":
            for_hosts = Config.read(
                algorithm="auto",
                deterministic=configured.deterministic,
                timeout=configured.timeout,
                engine="auto",
                wire=config.EXACT,
            )
            hosts = process.init_with(for_hosts, "cpu", None, found.job)
        undo.pop_all()
    return SyncBackend(Workers(hosts), Holders(held), None, configured.deterministic)


def _asynchronous(
    listed: Sequence[Address], namespace: str | None, resume: bool | None, configured: Config, staleness: int | None
) -> Backend:
    found = cluster.of_worker(has_servers=bool(listed))
    if listed and found.source == "TF_CONFIG" and found.servers and list(found.servers) != listed:
        raise ArgumentError("TF_CONFIG has other servers than those that were listed. Keep one of the two lists.")
    servers, settings = listed or found.servers, (staleness, configured.timeout, configured.deterministic)
    with _namespace(servers, namespace) as name:
        if not servers:
            return _in_shared_memory(found, name, *settings)
        require_extra()
        from topocomm.kv.servers.remote import RemoteBackend
        from topocomm.kv.servers.session import Destination

        if resume is None and config.variable("TOPOCOMM_KV_RESUME"):
            resume = config.switch("TOPOCOMM_KV_RESUME", False)
        return RemoteBackend(Destination(servers, name, resume), found, *settings)


@contextmanager
def _namespace(servers: Sequence[Address], given: str | None) -> Iterator[str]:
    """A script's unnamed stores are numbered. One that could not be made does not count."""
    if given is not None:
        yield cluster.checked_namespace(given, "namespace")
        return
    name = cluster.checked_namespace(
        config.variable("TOPOCOMM_KV_NAMESPACE") or DEFAULT_NAMESPACE, "TOPOCOMM_KV_NAMESPACE"
    )
    yield f"{name}#{earlier + 1}" if (earlier := _unnamed[*servers, name]) else name
    _unnamed[*servers, name] += 1


def _in_shared_memory(found: Cluster, name: str, staleness: int | None, timeout: float, deterministic: bool) -> Backend:
    if found.server_count:
        raise ArgumentError(
            f"DMLC_NUM_SERVER is {found.server_count}, but topocomm has no scheduler to find the servers. List their "
            "addresses in TOPOCOMM_KV_SERVERS."
        )
    job = found.job or launch_env.alone()
    if found.is_evaluator or job.is_spread:
        origin = found.job.origin if found.job else found.source
        raise ArgumentError(
            f"Without servers, dist_async keeps its values in the memory of one machine's workers, but with {origin} "
            "there are processes beyond those. Start `topocomm serve`, and list the servers in TOPOCOMM_KV_SERVERS."
        )
    segment = SharedSegment(f"{job.key}/store/{name}", job.rank, job.size, timeout)
    try:
        with waiting_for(job, timeout):
            return SharedMemoryBackend(segment, staleness, timeout, deterministic)
    except BaseException:
        segment.close()
        raise


def _config(
    name: str, algorithm: str | None, deterministic: bool | None, timeout: float | None, engine: str | None
) -> Config:
    search = TreeSearch()
    is_tree = name in ("device", "dist_device_sync") and config.switch("MXNET_KVSTORE_USETREE", False)
    if name == "nccl":
        if algorithm not in (None, "nccl"):
            raise ArgumentError(
                f"A store of the kind nccl cannot use the algorithm {algorithm}. Create a device store."
            )
        algorithm = "nccl"
    elif is_tree and algorithm is None:
        algorithm = "backtrack" if config.switch("MXNET_KVSTORE_TREE_BACKTRACK", False) else "kl"
        search = TreeSearch(
            _number("MXNET_KVSTORE_TREE_LINK_USAGE_PENALTY", LINK_USAGE_PENALTY, 0.01, 1),
            4 * int(_number("MXNET_KVSTORE_TREE_ARRAY_BOUND", _ARRAY_BOUND, 0, 1e18)),
            config.switch("MXNET_KVSTORE_LOGTREE", False),
        )
    # A store has its own compression, which keeps what it drops for the next push.
    configured = Config.read(
        algorithm=algorithm, deterministic=deterministic, timeout=timeout, engine=engine, wire=config.EXACT
    )
    return replace(configured, search=search, peer_access=name == "nccl" or config.switch("MXNET_ENABLE_GPU_P2P", True))


def _number(name: str, default: float, least: float, most: float) -> float:
    try:
        value = float(config.variable(name) or default)
    except ValueError:
        value = math.nan
    if not least <= value <= most:
        raise ArgumentError(f"{name} is {config.variable(name)!r}. Set it to a number from {least:g} to {most:g}.")
    return value
