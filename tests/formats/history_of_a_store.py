"""The calls that made the stored files of the second release, and one more step that shows all they hold."""

import numpy as np

IDS = np.array([3, 2**63 + 5, 8, 11, 40], np.uint64)


def _push(store, scale):
    gradients = [scale * np.arange(3, dtype="f2"), scale * np.ones(2), scale * np.arange(8, dtype="f4").reshape(4, 2)]
    store.push(["half", 7, "table"], gradients, row_ids=[None, None, IDS[:4]])


def make(store, path):
    store.init(["half", 7], [np.ones(3, "f2"), np.arange(2.0)])
    store.init_table("table", 2, "normal", seed=5)
    store.set_optimizer("adam", learning_rate=0.1)
    store.set_optimizer("sgd", keys=[7], momentum=0.5)
    _push(store, 1)
    store.save(path)
    store.load(path)
    _push(store, -2)
    store.barrier()
    store.load_optimizer_states(path)
    store.set_learning_rate(0.2)
    store.row_sparse_pull("table", row_ids=IDS[4:])
    store.set_rows("table", np.full((1, 2), 9, "f4"), row_ids=IDS[:1])
    store.delete_rows("table", row_ids=IDS[2:3])
    _push(store, 3)


def go_on(store):
    _push(store, -1)
    rows = store.row_sparse_pull("table", row_ids=store.row_ids("table"))
    return [each.tolist() for each in (*store.pull(["half", 7]), rows)]
