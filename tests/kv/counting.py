"""A worker of `dist_async` whose pushes can be counted afterwards, however often it was restarted."""

import select
import time

import numpy as np

from topocomm import kv

WIDTH, WORKERS = 2000, 4


def ids_of(worker, push):
    """One row that all share, and one that is new, so that the table grows throughout."""
    return np.array([7, (1 + worker) << 40 | push], np.uint64)


def worker(pushes, progress_file=None, may_end=None):
    """It goes on from the pushes that count. Each adds 1 to its own column of two values and two rows."""
    progress = np.memmap(progress_file, np.int64) if progress_file else np.zeros(WORKERS)
    with kv.create("dist_async", timeout=100) as store:
        store.init(["a", "b"], [np.zeros((WIDTH, WORKERS))] * 2)
        store.init_table("t", WORKERS)
        store.set_optimizer("sgd", lr=1)
        own = -np.eye(WORKERS)[store.rank]
        dense, rows = np.tile(own, (WIDTH, 1)), np.tile(own, (2, 1)).astype(np.float32)
        for push in range(store.num_pushes, pushes):
            store.push(["a", "t", "b"], [dense, rows, dense], row_ids=[None, ids_of(store.rank, push), None])
            progress[store.rank] = push
        # A barrier would not wait for a worker that is being restarted.
        while store.pull("b").min() < pushes:
            time.sleep(0.01)
        # A store in shared memory ends with its last worker, and a restart after that would find none.
        assert may_end is None or select.select([may_end], [], [], 500)[0]
        every = np.array([ids_of(each, push)[1] for each in range(WORKERS) for push in range(pushes)])
        assert (store.row_sparse_pull("t", row_ids=every, create=False) == np.eye(WORKERS).repeat(pushes, 0)).all()
        return [
            *np.unique(store.pull(["a", "b"])).tolist(),
            *store.row_sparse_pull("t", row_ids=[7])[0].tolist(),
            store.num_rows("t"),
        ]
