"""Set-ups that must not undo the training: one that is too long to remember, and an evaluator's."""

import json
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from tests.support.ranks import raised
from tests.support.servers import addresses, running
from topocomm import kv
from topocomm.kv import history


@pytest.mark.parametrize("count", [0, 1], ids=["shared memory", "servers"])
def test_a_set_up_that_a_restart_would_repeat_is_refused(count, monkeypatch):
    monkeypatch.setattr(history, "MOST_SET_UP_CALLS", 3)
    with (
        running(count, setup="from topocomm.kv import history; history.MOST_SET_UP_CALLS = 3") as servers,
        kv.create("dist_async", servers=addresses(servers) or None, namespace="long") as store,
    ):
        store.init_table("t", 1)
        outcomes = [raised(store.set_rows, "t", np.ones((1, 1), "f4"), row_ids=[each]) for each in range(4)]
        assert (outcomes[:3], store.num_rows("t")) == (["nothing"] * 3, 3)
        assert "store.push([], [])" in outcomes[3]
        store.push([], [])
        store.set_rows("t", np.ones((1, 1), "f4"), row_ids=[3])
        assert store.num_rows("t") == 4


def test_an_early_evaluator_gets_the_workers_values_and_not_they_its(servers, monkeypatch):
    def task(role):
        cluster = {"worker": ["127.0.0.1:1"], "ps": servers["TOPOCOMM_KV_SERVERS"].split(",")}
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": role, "index": 0}}))
        return kv.create("dist_async", namespace=servers["TOPOCOMM_KV_NAMESPACE"], timeout=30)

    with task("evaluator") as evaluator, ThreadPoolExecutor() as pool:
        wait([early := pool.submit(evaluator.init, "w", np.zeros(1))], 0.3)
        with task("worker") as worker:
            worker.init("w", np.ones(1))
            early.result()
            assert (worker.pull("w").tolist(), evaluator.pull("w").tolist()) == ([1], [1])
