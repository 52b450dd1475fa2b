"""One run of pushes, which any number of workers or devices can share. Sums are exact, so all give the same bits."""

import hashlib

import numpy as np

from tests.support.values import whole_numbers
from topocomm.runtime import memory

SHAPES = {"small": (3, 5), 7: (1,), "empty": (0, 2), "other": (70,), "large": (270_001,)}
TERMS, IDS = 12, np.arange(40, dtype=np.uint64) * np.uint64(0xF234_5678_9ABC_DEF1)


def begin(store, optimizer="adam", shapes=SHAPES, tables=True):
    store.init(list(shapes), [whole_numbers(1, shape, seed=store.rank)[0] / 1000 for shape in shapes.values()])
    if tables:
        store.init_table("table", 3, "uniform", seed=5)
    if optimizer:
        store.set_optimizer(optimizer, lr=0.1, weight_decay=0.01, **({"momentum": 0.5} if optimizer == "sgd" else {}))


def step(store, number, devices=(None,), shapes=SHAPES):
    """Each worker's devices share its part of the terms, and the workers name the keys in different orders."""
    ranks = store.num_workers * len(devices)
    own = [slice(store.rank * len(devices) + index, None, ranks) for index in range(len(devices))]
    keys = list(shapes)[:: -1 if store.rank % 2 else 1]
    terms = {key: np.array(whole_numbers(TERMS, shapes[key], seed=number)) % 16 - 8 for key in keys}
    store.push(
        keys,
        [
            [memory.place(terms[key][part].sum(0), device) for part, device in zip(own, devices, strict=True)]
            for key in keys
        ],
    )
    if "table" in store.keys():  # noqa: SIM118
        ids, rows = np.random.default_rng(number).choice(IDS, TERMS), whole_numbers(1, (TERMS, 3), seed=number)[0]
        store.push("table", [rows[part] for part in own], row_ids=[ids[part] for part in own])


def digest(store, shapes=SHAPES):
    rows = store.row_sparse_pull("table", row_ids=IDS[:: -1 if store.rank % 2 else 1], create=False)
    arrays = [*map(memory.fetch, store.pull(list(shapes))), rows[:: -1 if store.rank % 2 else 1]]
    return [hashlib.sha256(each.tobytes()).hexdigest()[:12] for each in arrays] + [store.num_rows("table")]
