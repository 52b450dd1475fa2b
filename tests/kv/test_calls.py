import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import topocomm
from tests.support.values import BFLOAT16, assert_same_bits, noise, whole_numbers
from topocomm import kv

OPTIMIZERS = [
    ("sgd", {"lr": 0.1}),
    ("sgd", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
    ("sgd", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    ("adagrad", {"lr": 0.1, "lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("adam", {"lr": 0.01, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.1}),
    ("adam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
]


def test_a_push_sums_the_devices_and_replaces_the_value(store):
    first, *others = whole_numbers(6, (3, 4))
    store.init(["w", 3], [first, np.arange(3)])
    assert_same_bits(store.pull("w"), first)
    store.push(["w", 3, "w"], [others[:3], np.array([4, 5, 6]), others[3]], priority=[0, 5, 0])
    outputs = [np.zeros((3, 4), np.float32), np.zeros((4, 3), np.float32).T, torch.zeros(3, 4, requires_grad=True)]
    store.pull("w", out=outputs)
    for each in (*outputs[:2], outputs[2].detach().numpy()):
        assert_same_bits(each, sum(others[:4]))
    assert store.pull([3])[0].tolist() == [4, 5, 6]
    assert (store.rank, store.num_workers, store.num_pushes, store.keys()) == (0, 1, 1, ["w", 3])


@pytest.mark.parametrize("outputs", ["in place", "apart", "one", "rows of one array", "the values reversed"])
def test_pushpull(store, outputs):
    store.broadcast("w", np.ones(700, np.float32), out=(ones := [np.empty(700, np.float32) for _ in range(2)]))
    assert (np.array(ones) == 1).all()
    for seed in range(3):
        given = whole_numbers(3, 700, seed=seed)
        total, blank = sum(given), np.zeros((3, 700), np.float32)
        choices = {
            "in place": None,
            "apart": [each.copy() for each in blank],
            "one": [blank[0]],
            "rows of one array": list(blank),
        }
        out = choices.get(outputs, given[::-1])
        for each in [*store.pushpull("w", given, out), store.pull("w")]:
            assert_same_bits(each, total)


def test_results_come_in_the_library_of_the_input(store):
    store.init("w", torch.arange(6.0).view(3, 2).bfloat16())
    store.init_table("t", 2)
    assert store.pull("w").dtype == torch.bfloat16
    assert store.row_sparse_pull("w", row_ids=torch.tensor([2, 0])).tolist() == [[4, 5], [0, 1]]
    assert store.row_sparse_pull("t", row_ids=torch.ones(4, 5, dtype=torch.int32)).shape == (4, 5, 2)
    assert store.row_sparse_pull("t", row_ids=[]).shape == (0, 2)


def reference(name, settings, start):
    # The first square root that torch takes in a second thread can be off by 1e-4.
    torch.set_num_threads(1)
    weights = torch.tensor(start, requires_grad=True)
    return weights, {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "adam": torch.optim.Adam}[name](
        [weights], **settings
    )


@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS, ids=str)
def test_optimizers_match_torchs(store, name, settings):
    start, *gradients = noise(13, 40_000)
    weights, optimizer = reference(name, settings, start)
    store.init("w", start)
    store.set_optimizer(name, **settings)
    for step in range(6):
        if step == 3:
            store.set_learning_rate(0.03)
            optimizer.param_groups[0]["lr"] = store.learning_rate
        store.push("w", pair := gradients[2 * step :][:2])
        weights.grad = torch.tensor(sum(pair))
        optimizer.step()
    np.testing.assert_allclose(store.pull("w"), weights.detach(), rtol=1e-5, atol=2e-6)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize(
    ("name", "kind"), [("sgd", torch.optim.SGD), ("adagrad", torch.optim.Adagrad), ("adam", torch.optim.SparseAdam)]
)
def test_tables_match_torchs_sparse_embeddings(store, name, kind):
    store.init_table("t", 5, "normal", scale=1)
    store.set_optimizer(name, lr=0.1, **({} if name == "sgd" else {"eps": 0.01}))
    spread = np.arange(30, dtype=np.uint64) * np.uint64(0x1234_5678_9ABC_DEF1)
    embedding = torch.nn.Embedding.from_pretrained(
        torch.tensor(store.row_sparse_pull("t", row_ids=spread, create=False)), False, sparse=True
    )
    optimizer, random = (
        kind(embedding.parameters(), lr=0.1, **({} if name == "sgd" else {"eps": 0.01})),
        np.random.default_rng(0),
    )
    for gradient in noise(8, (12, 5)):
        ids = random.integers(0, 30, 12)
        store.push("t", [gradient[:7], gradient[7:]], row_ids=[spread[ids[:7]], spread[ids[7:]]])
        optimizer.zero_grad()
        embedding(torch.tensor(ids)).backward(torch.tensor(gradient))
        optimizer.step()
    np.testing.assert_allclose(
        store.row_sparse_pull("t", row_ids=spread), embedding.weight.detach(), rtol=1e-5, atol=1e-6
    )


def test_only_the_rows_that_are_pushed_decay(store):
    store.init_table("t", 1)
    store.push("t", np.full((2, 1), 8, np.float32), row_ids=[1, 2])
    store.set_optimizer("sgd", lr=0.5, weight_decay=1, momentum=0.5)
    for row in (1, 2, 2):
        store.push("t", np.zeros((1, 1), np.float32), row_ids=[row])
    assert store.row_sparse_pull("t", row_ids=[1, 2]).ravel().tolist() == [4, 0]


def test_16_bit_values_have_32_bit_state(store):
    store.init(["h", "b"], [np.ones(2, np.float16), np.ones(2, BFLOAT16)])
    store.set_optimizer("adam", lr=0.25)
    store.push(["h", "b"], [np.array([1e-4, 0], np.float16), np.array([1e-4, 0], BFLOAT16)])
    assert [each.astype(float).tolist() for each in store.pull(["h", "b"])] == [[0.75, 1]] * 2


@pytest.mark.parametrize("store", ["local", "device", "dist_sync", "dist_async"], indirect=True)
def test_an_updater_gets_whole_values_and_cannot_change_the_callers(store):
    def updater(key, pushed, stored):
        pushed *= key
        stored += pushed.T

    store.init(2, np.zeros((2, 2), np.float32))
    store.set_updater(updater)
    store.push(2, given := np.array([[1, 2], [3, 4]], np.float32))
    assert (store.pull(2).tolist(), given[0, 0]) == ([[2, 6], [4, 8]], 1)


@pytest.mark.parametrize(
    ("settings", "pulled"),
    [
        ({"type": "2bit"}, [[0, -0.5, 0.5], [0.5, -0.5, 0.5], [0, -0.5, 0.5]]),
        ({"type": "1bit", "threshold": 0}, [[1, -1, 1], [-1, -1, 1], [1, -1, 1]]),
    ],
)
def test_what_compression_leaves_out_comes_later(store, settings, pulled):
    store.set_gradient_compression(settings)
    store.init(0, np.zeros(3, np.float32))
    assert [store.pushpull(0, np.array([0.3, -0.7, 2], np.float32)).tolist() for _ in range(3)] == pulled


IDS = st.sampled_from([0, 1, 2**32, 2**53 + 1, 2**53, 2**63, 2**64 - 1]) | st.integers(0, 2**64 - 1)


@pytest.mark.parametrize("kind", ["local", "dist_async"])
@given(st.lists(st.lists(IDS, max_size=8), max_size=6))
def test_a_table_is_a_dictionary_of_rows(kind, batches):
    with kv.create(kind) as store:
        store.init_table("t", 2)
        store.set_optimizer("sgd", lr=1)
        model = {}
        for seed, ids in enumerate(batches):
            store.push("t", rows := whole_numbers(1, (len(ids), 2), seed=seed)[0], row_ids=ids)
            for each, row in zip(ids, rows, strict=True):
                model[each] = model.get(each, 0) - row
        asked = np.array([*model, 12345], np.uint64)
        for ids in (asked, asked.view(np.int64)):
            assert store.row_sparse_pull("t", row_ids=ids, create=False).tolist() == [
                *(each.tolist() for each in model.values()),
                [0, 0],
            ]
        assert store.num_rows("t") == len(model)


@pytest.mark.filterwarnings("ignore:The tables")
def test_a_table_grows_and_its_rows_start_from_seed_and_id_alone(store):
    ids = np.random.default_rng(0).integers(0, 2**64, 200_000, np.uint64)
    for key, seed in (("a", 7), ("b", 7), ("c", 8)):
        store.init_table(key, 3, "normal", scale=2, seed=seed)
    unseen = store.row_sparse_pull("b", row_ids=ids, create=False)
    grown = np.concatenate([store.row_sparse_pull("a", row_ids=part) for part in np.array_split(ids, 40)])
    assert_same_bits(grown, unseen)
    assert_same_bits(store.row_sparse_pull("a", row_ids=ids[::-1]), unseen[::-1])
    assert [store.num_rows(key) for key in "ab"] == [200_000, 0]
    assert (unseen.mean(), unseen.std()) == pytest.approx((0, 2), abs=0.02)
    assert abs(np.corrcoef(unseen[:, 0], store.row_sparse_pull("c", row_ids=ids)[:, 0])[0, 1]) < 0.01


GOOD, ROW = np.ones(3, np.float32), np.ones((1, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda s: s.push(["w", "x"], [GOOD, GOOD]), KeyError, "no key 'x'"),
        (
            lambda s: s.push(["w", "v"], [GOOD, GOOD[:2]]),
            topocomm.MismatchError,
            r"float32\[2\], but must be float32\[3\]",
        ),
        (lambda s: s.push("w", GOOD.astype(float)), topocomm.MismatchError, "float64"),
        (lambda s: s.push(["w", "t"], [GOOD, ROW], row_ids=[None, np.array([1.0])]), TypeError, "low bits"),
        (lambda s: s.push("t", ROW, row_ids=[1.0]), TypeError, "low bits"),
        (lambda s: s.push("t", ROW, row_ids=[2**64]), ValueError, "64 bits"),
        (lambda s: s.push("t", ROW, row_ids=[1, 2]), topocomm.MismatchError, r"must be float32\[2, 2\]"),
        (lambda s: s.push("t", ROW), ValueError, "is a table"),
        (lambda s: s.push("w", GOOD, row_ids=[0]), ValueError, "not a table"),
        (lambda s: s.push(1.5, GOOD), TypeError, "integers or strings"),
        (lambda s: s.push("w", [1.0, 2.0, 3.0]), TypeError, "cannot be used"),
        (lambda s: s.pushpull("w", GOOD, out=GOOD[:2]), topocomm.MismatchError, "output"),
        (lambda s: s.pushpull("w", np.broadcast_to(np.float32(1), 3)), ValueError, "read-only"),
        (lambda s: s.row_sparse_pull(["t", "x"], row_ids=[[1], [1]]), KeyError, "no key 'x'"),
        (lambda s: s.row_sparse_pull("w", row_ids=[3]), ValueError, "beyond the rows"),
        (lambda s: s.init(["new", "w"], [GOOD, GOOD]), ValueError, "made already"),
        (lambda s: s.init_table("new", 0), ValueError, "dim is 0"),
        (lambda s: s.set_optimizer("adam", momentum=0.9), ValueError, "no setting 'momentum'"),
        (lambda s: s.set_optimizer("sgd", lr=float("nan")), ValueError, "learning_rate is nan"),
        (lambda s: s.set_learning_rate(0.1), ValueError, "no optimizer"),
        (lambda s: s.set_gradient_compression({"type": "2bit", "threshold": 0}), ValueError, "threshold"),
        (lambda s: s.set_optimizer("sgd", keys=["w", "x"]), KeyError, "no key 'x'"),
        (lambda s: s.set_optimizer(object()), TypeError, "MXNet's SGD"),
        (lambda s: s.set_rows("w", ROW, row_ids=[1]), ValueError, "not a table"),
        (lambda s: s.set_rows("t", ROW, row_ids=[1, 2]), topocomm.MismatchError, "must be"),
        (lambda s: s.evict("t", idle_pushes=-1), ValueError, "0 or more"),
        (lambda s: s.pushpull("t", ROW, out=GOOD, row_ids=[1]), topocomm.MismatchError, "output"),
        (lambda s: s.save("/nonexistent/c", metadata={"a": {1: 2}}), TypeError, "string keys"),
        (lambda s: s.save_optimizer_states("/nonexistent/c"), ValueError, "no optimizer"),
        (lambda s: s.is_capable("sparsity"), ValueError, "capability"),
    ],
)
@pytest.mark.parametrize("kind", ["local", "dist_async", "servers"])
def test_a_bad_call_names_its_cause_and_changes_nothing(create, kind, call, error, text):
    with create(kind) as store:
        store.init(["w", "v"], [0 * GOOD] * 2)
        store.init_table("t", 2)
        with pytest.raises(error, match=text) as raised:
            call(store)
        assert isinstance(raised.value, topocomm.TopocommError)
        assert (store.keys(), store.pull("w").any(), store.num_rows("t"), store.learning_rate) == (
            ["w", "v", "t"],
            False,
            0,
            None,
        )


def test_asynchronous_workers_on_several_machines_are_refused(monkeypatch):
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "TOPOCOMM_JOB": "x"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match="one machine"):
        kv.create("dist_async")


def test_keys_may_share_their_arrays_but_a_scalar_is_no_output(store):
    store.init(["a", "b"], [np.zeros((), np.float32)] * 2)
    shared = [np.array(each, np.float32) for each in (1, 2)]
    store.pushpull(["a", "b"], [shared, shared])
    assert store.pull(["a", "b"]) == [3, 3]
    with pytest.raises(ValueError, match="scalar"):
        store.pushpull("a", np.float32(5))


def test_compression_recovers_from_nan_and_keeps_the_residual_of_a_device_that_stops(store):
    store.set_gradient_compression({"type": "2bit", "threshold": 1})
    store.init(0, np.zeros(2, np.float32))
    with pytest.warns(RuntimeWarning, match="gradient of 0 has NaN or infinity"):
        store.push(0, [np.array([np.nan, 0.4], np.float32), np.array([0, 0.4], np.float32)])
    assert store.pushpull(0, np.array([1, 0.4], np.float32)).tolist() == [1, 1]
