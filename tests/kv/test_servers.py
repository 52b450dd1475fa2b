"""`topocomm serve`: what it refuses, and other numbers of servers."""

import copy
import json
import random
import time
from functools import reduce
from operator import getitem

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import flight

from tests.kv import training
from tests.support.commands import command
from tests.support.ranks import Job, alone, free_port, raised
from tests.support.servers import addresses, running
from topocomm import CollectiveTimeoutError, kv
from topocomm.kv.servers import messages
from topocomm.kv.servers.channel import Channel
from topocomm.kv.servers.messages import Message
from topocomm.kv.servers.service import Stream
from topocomm.kv.servers.stores import Stores


def test_a_checkpoint_moves_between_numbers_of_servers_and_other_kinds(create, tmp_path):
    with running(3, "--max-request", "2M") as three, kv.create() as unbroken:
        training.begin(unbroken)
        unbroken.save(path := tmp_path / "c")
        legs = [lambda: create("servers"), lambda: kv.create("dist_async", servers=addresses(three)), kv.create]
        for number, leg in enumerate(legs * 2):
            with leg() as store:
                store.load(path)
                for each in (store, unbroken):
                    training.step(each, number)
                store.save(path, metadata={"step": number})
                assert training.digest(store) == training.digest(unbroken)
                assert store.metadata == ({"step": number - 1} if number else {})


def test_a_list_that_differs_from_the_stores_is_refused(shared_servers):
    first, second = shared_servers["TOPOCOMM_KV_SERVERS"].split(",")
    kv.create("dist_async", servers=[first, second], namespace="listed").close()
    for servers, text in [([second, first], "same order"), ([first], "1 of 1 in this list"), ([first] * 2, "once")]:
        with pytest.raises(ValueError, match=text):
            kv.create("dist_async", servers=servers, namespace="listed")
    with (
        kv.create("dist_async", servers=f"{first}, {second}", namespace="listed") as store,
        pytest.raises(ValueError, match="no code"),
    ):
        store.set_updater(print)


def test_a_server_that_is_not_there_is_named_at_the_time_out():
    with pytest.raises(CollectiveTimeoutError, match=f"127.0.0.1:{(port := free_port())} has not answered within 0.3"):
        kv.create("dist_async", servers=[f"127.0.0.1:{port}"], timeout=0.3)


def exchange(address, headers=(), descriptor=messages.PROTOCOL):
    options = flight.FlightCallOptions(headers=list(headers), timeout=20)
    return flight.FlightClient(f"grpc://{address}").do_exchange(
        flight.FlightDescriptor.for_command(descriptor), options
    )


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (("--bind", "192.0.2.1:7000"), "needs a token"),
        (("--bind", "7000"), "HOST:PORT"),
        (("--tls-key", "README.md"), "both"),
        (("--tls-key", "README.md", "--tls-cert", "README.md"), "not a certificate"),
        (("--max-request", "1K"), "at least 1M"),
        (("--sync-every", "1"), "needs --state"),
        (("--insecure", "--tls-cert", "README.md"), "Keep one"),
    ],
)
def test_a_bad_flag_is_named(flags, text):
    process = command("serve", *flags)
    assert (process.returncode, text in process.stderr) == (2, True)


def batch(values, kind):
    return pa.record_batch([pa.array(values, kind)], pa.schema([pa.field("bytes", kind, nullable=False)]))


def test_what_is_too_large_or_unreadable_is_refused_and_the_server_lives_on():
    def refusal(envelope, data=None, **keywords):
        writer, reader = exchange(servers[0].address, **keywords)
        # A server that ended the stream before the request came would lose its own answer.
        time.sleep(0.05)
        writer.begin(messages.SCHEMA if data is None else data.schema)
        writer.write_metadata(envelope) if data is None else writer.write_with_metadata(data, envelope)
        return messages.receive(reader)[0]["text"]

    with running(1, "--max-request", "1M") as servers, kv.create("dist_async", servers=addresses(servers)) as store:
        store.init_table("t", 256)
        with pytest.raises(ValueError, match="at most 1 MiB"):
            store.row_sparse_pull("t", row_ids=range(1025))
        with pytest.raises(ValueError, match="at most 1 MiB"):
            store.push("t", np.ones((1025, 256), np.float32), row_ids=range(1025))
        assert "not JSON" in refusal(b"\x80\x04 not JSON")
        assert "not JSON" in refusal(b"[" * 100_000)
        assert "at most 1 MiB" in refusal(b'{"sizes": [2000000], "header": {}}')
        assert "not the bytes" in refusal(b'{"sizes": [8], "header": {}}', batch([1.0], pa.float64()))
        assert "another protocol" in refusal(b"{}", descriptor=b"topocomm.kv/1")
        assert "at most 1 MiB" in refusal(b'{"sizes": [], "header": {"op": "%s"}}' % (b"x" * 2_000_000))
        with pytest.raises(ValueError, match="at most 1 MiB"):
            store.init("k" * 2_000_000, np.ones(1))
        assert (store.num_rows("t"), store.num_pushes) == (0, 0)


@pytest.fixture(scope="module")
def requests_of_a_job(tmp_path_factory):
    """What a worker sends to its only server, with every kind of request."""
    sent, submit, path = [], Channel.submit, tmp_path_factory.mktemp("job") / "c"

    def recorded(self, request, *others):
        if request.header["op"] != "heartbeat":
            sent.append(Message(copy.deepcopy(request.header), [messages.bytes_of(a).copy() for a in request.arrays]))
        return submit(self, request, *others)

    with running(1) as servers, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Channel, "submit", recorded)
        with kv.create("dist_async", servers=addresses(servers)) as store:
            training.begin(store, shapes={"w": (4,)})
            store.pushpull(
                ["w", "table"], [np.ones(4, np.float32), rows := np.ones((2, 3), np.float32)], row_ids=[None, [1, 2]]
            )
            store.set_gradient_compression({"type": "2bit"})
            store.set_optimizer("sgd", keys=["w"], momentum=0.5)
            store.set_learning_rate(0.3)
            store.push("w", np.ones(4, np.float32))
            store.set_rows("table", rows, row_ids=[2, 3])
            store.delete_rows("table", row_ids=[1])
            store.evict("table", idle_pushes=5)
            store.row_ids("table")
            store.barrier()
            store.save(path)
            store.load(path)
            store.load_optimizer_states(path)
    return sent


def paths_in(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [each for name, inner in items for each in ((*path, name), *paths_in(inner, (*path, name)))]


WRONG = [None, True, -1, 0, 1, 3, 2**31, 2**63, 2**64, 0.5, float("nan"), "", "w", "push", [], [0], {}]


def check_with_wrong_field(requests, number, path, wrong):
    """Without a `path`, the arrays are cut short instead."""

    def state():
        found = map(messages.pack, (each for held in service._held() for each in held._shard.snapshot()))
        return [(envelope, [piece.tobytes() for piece in pieces]) for envelope, pieces in found]

    service, stream, (header, arrays) = Stores(None, 1 << 20), Stream(), copy.deepcopy(requests[number])
    for each in requests[:number]:
        assert "error" not in service.answer(stream, copy.deepcopy(each)).header
    if path:
        reduce(getitem, path[:-1], header)[path[-1]] = wrong
    else:
        arrays = [each[: len(each) // 2] for each in arrays]
    # Any request tells the worker's clock, as a heartbeat does.
    service.answer(stream, Message(header | {"op": "heartbeat"}))
    before = state()
    if "error" in service.answer(stream, Message(header, arrays)).header:
        assert state() == before
    for each in requests[number + 1 :]:
        json.dumps(service.answer(stream, copy.deepcopy(each)).header)


@pytest.mark.parametrize("count", [200, pytest.param(None, marks=pytest.mark.full)])
def test_a_request_with_any_wrong_field_is_served_or_refused_whole(requests_of_a_job, monkeypatch, count):
    monkeypatch.setattr("os._exit", lambda _: pytest.fail("the server ends"))
    # The requests name the run as their server had named it.
    monkeypatch.setattr("secrets.token_hex", lambda _: requests_of_a_job[-1].header["worker"][0])
    monkeypatch.setattr("topocomm.kv.servers.service.PROOF_SECONDS", 0)
    cases = [
        (number, path, wrong)
        for number, request in enumerate(requests_of_a_job)
        for path in [(), *paths_in(request.header)]
        for wrong in WRONG
    ]
    for case in random.Random(0).sample(cases, count or len(cases)):
        check_with_wrong_field(requests_of_a_job, *case)


def test_a_taken_port_is_refused_under_any_name(shared_servers):
    port = shared_servers["TOPOCOMM_KV_SERVERS"].rpartition(":")[2]
    for host in ("127.0.0.1", "localhost"):
        process = command("serve", "--bind", f"{host}:{port}", timeout=60)
        assert (process.returncode, "port is taken" in process.stderr) == (2, True)


def forking():
    with kv.create("dist_async"):
        return Job(raised, 1, kv.create, "dist_async").results()[0]


def test_a_forked_child_is_told_why_it_gets_no_store(servers):
    assert "does not survive a fork" in alone(forking, env=servers)
