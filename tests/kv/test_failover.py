"""Servers and workers that are killed, on machines that are network namespaces."""

import json
import random
import sys
import time
from contextlib import ExitStack

import numpy as np
import pytest

from tests.kv import training
from tests.support.namespaces import machines
from tests.support.ranks import PROMPT_SECONDS, Job, alone, die, raised
from tests.support.servers import Relay, Server, addresses, running, variables
from topocomm import PeerLostError, kv
from topocomm.kv.servers.session import Session

TOKEN = {"TOPOCOMM_KV_TOKEN": "open sésame"}


def in_python(module, function, *arguments):
    return [sys.executable, "-c", f"import json, {module} as m; print(json.dumps(m.{function}(*{arguments!r})))"]


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("pushes", "kills"), [(250, 3), pytest.param(25_000, 50, marks=pytest.mark.full)])
@pytest.mark.full
def test_every_push_counts_once_on_three_machines_though_servers_and_workers_are_killed(tmp_path, pushes, kills):
    progress, chooser = np.memmap(tmp_path / "progress", np.int64, "w+", shape=4), random.Random(0)
    with machines(3) as hosts, ExitStack() as undo:
        servers = []
        for host in hosts[:2]:
            flags = ("--state", tmp_path / host.address)
            servers.append(Server(*flags, bind=f"{host.address}:7000", env=TOKEN, prefix=host.prefix))
            undo.callback(servers[-1].kill)

        def start(rank):
            script = in_python("tests.kv.counting", "worker", pushes, progress.filename.as_posix())
            process = hosts[min(rank, 2)].start(
                script, RANK=rank, WORLD_SIZE=4, TOPOCOMM_KV_RESUME=1, **TOKEN, **variables(servers)
            )
            undo.callback(lambda: (process.kill(), process.communicate()))
            return process

        workers, deadline = list(map(start, range(4))), time.monotonic() + 1500
        for number, done in enumerate(sorted(chooser.sample(range(1, 3 * pushes), kills))):
            while progress.sum() < done:
                assert time.monotonic() < deadline
                assert all(each.poll() is None for each in workers)
                time.sleep(0.002)
            if number % 2:
                workers[rank := chooser.randrange(4)].kill()
                workers[rank] = start(rank)
            else:
                servers[number // 2 % 2].restart()
        results = [json.loads(each.communicate(timeout=deadline - time.monotonic())[0]) for each in workers]
    assert results == [[pushes] * 5 + [1 + 4 * pushes]] * 4


def pushing_until_an_error():
    with kv.create("dist_async", timeout=2) as store:
        store.init_table("t", 1)
        store.set_optimizer("sgd", lr=1)

        def push():
            store.push("t", -np.ones((20, 1), np.float32), row_ids=range(20))

        push()
        print(flush=True)
        error = "nothing"
        while error == "nothing":
            started, error = time.monotonic(), raised(push)
        print(json.dumps([error, time.monotonic() - started]), flush=True)
        while raised(push) != "nothing" and time.monotonic() < started + 60:
            pass
        return (store.row_sparse_pull("t", row_ids=range(20)) - store.num_pushes).ravel().tolist()


@pytest.mark.full
def test_a_cut_cable_is_an_error_that_names_the_server_and_the_store_works_once_it_is_mended():
    with machines(3) as hosts, ExitStack() as undo:
        servers = []
        for host in hosts[:2]:
            servers.append(Server(bind=f"{host.address}:7000", env=TOKEN, prefix=host.prefix))
            undo.callback(servers[-1].kill)
        script = in_python(__name__, "pushing_until_an_error")
        worker = undo.enter_context(hosts[2].start(script, **TOKEN, **variables(servers)))
        undo.callback(worker.kill)
        worker.stdout.readline()
        hosts[1].set_cable("down")
        error, seconds = json.loads(worker.stdout.readline())
        hosts[1].set_cable("up")
        assert error.startswith("CollectiveTimeoutError: Server 10.213.0.2:7000 has not answered within 2 s")
        assert seconds < PROMPT_SECONDS
        assert json.loads(worker.stdout.readline()) == [0] * 20


def pushing_ones(compression):
    with kv.create("dist_async") as store:
        store.set_gradient_compression({"type": compression, "threshold": 1})
        store.init("w", np.zeros(1 << 18, np.float32))
        for _ in range(50):
            store.push("w", np.ones(1 << 18, np.float32))
        return store.pull("w").mean().item()


def test_compression_puts_a_sixteenth_of_the_bytes_on_the_cable():
    with (
        machines(2) as (serving, working),
        running(1, bind=f"{serving.address}:7000", env=TOKEN, prefix=serving.prefix) as servers,
    ):
        with working.start(in_python(__name__, "pushing_ones", "2bit"), **TOKEN, **variables(servers)) as worker:
            assert json.loads(worker.communicate(timeout=100)[0]) == 1
        # The value that it starts with travels whole.
        assert working.bytes_sent() / (1 << 20) - 1 == pytest.approx(50 / 16, rel=0.1)


def dying_in_a_push(commits):
    with kv.create("dist_async", timeout=20) as store:
        store.init(["a", "b"], [np.zeros(1)] * 2)
        store.barrier()
        if store.rank:
            ask = Session.ask

            def commit_on_some(self, requests, *others):
                if requests[0].header["op"] == "commit":
                    ask(self, {each: requests[each] for each in commits})
                    die()
                return ask(self, requests, *others)

            Session.ask = commit_on_some
            store.push(["a", "b"], [np.ones(1)] * 2)
        store.barrier()
        return [each.item() for each in store.pull(["a", "b"])]


def with_a_death(commits):
    return Job(dying_in_a_push, 2, commits).results()[0]


@pytest.mark.parametrize("commits", [[], [0], [1]], ids=str)
def test_a_push_that_one_server_has_committed_is_finished_on_the_others(servers, commits):
    assert alone(with_a_death, commits, env=servers) == [len(commits)] * 2


def test_a_server_without_state_says_that_it_has_lost_its_values():
    with running(1) as servers, kv.create("dist_async", servers=addresses(servers)) as store:
        store.init("w", np.ones(1))
        servers[0].restart()
        for _ in range(2):
            with pytest.raises(PeerLostError, match=f"{servers[0].address}.*--state"):
                store.pull("w")


def test_a_log_that_has_been_rewritten_gives_the_same_store(tmp_path):
    def train(store, restart):
        training.begin(store)
        for number in range(9):
            training.step(store, number)
            store.row_sparse_pull("table", row_ids=[number])
            store.evict("table", idle_pushes=3)
            if number in (2, 7):
                restart()
        return training.digest(store), store.num_pushes

    server = Server("--state", tmp_path, setup="import topocomm.kv.servers.log as log; log.LEAST_COST_TO_REWRITE = 0")
    try:
        with kv.create("dist_async", servers=[server.address]) as store, kv.create() as local:
            assert train(store, server.restart) == train(local, lambda: None)
    finally:
        server.kill()
    assert b'"op":"restore"' in (tmp_path / "log").read_bytes()


@pytest.mark.full
def test_a_worker_leaves_a_connection_that_has_gone_silent_without_a_time_out():
    with (
        running(1) as (server,),
        Relay(server.address) as relay,
        kv.create("dist_async", servers=[relay.address], timeout=5) as store,
    ):
        store.init("w", np.zeros(1))
        store.set_optimizer("sgd", lr=1)
        relay.fall_silent()
        assert (store.pushpull("w", -np.ones(1)), store.num_pushes) == (1, 1)
