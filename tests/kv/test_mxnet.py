"""MXNet's optimizer objects and optimizer states. `bench.store_mxnet` compares them with MXNet itself."""

import numpy as np
import pytest

from tests.kv import training
from tests.support.values import noise
from topocomm import kv


def like_mxnets(name, **attributes):
    """An object with the attributes that MXNet 1.9.1 gives its optimizers."""
    common = {"lr": 0.1, "wd": 0.01, "rescale_grad": 0.5, "clip_gradient": 0.4, "lr_scheduler": None, "lr_mult": {}}
    return type(name, (), common | attributes)()


def clipped(gradient):
    return np.clip(gradient, -0.4, 0.4)


def sgd(weight, gradient, state, step, rate):
    state[0] = 0.9 * state[0] - rate * (clipped(0.5 * gradient) + 0.01 * weight)
    return weight + state[0]


def adagrad(weight, gradient, state, step, rate):
    state[0] += clipped(0.5 * gradient) ** 2
    return weight - rate * (clipped(0.5 * gradient) / np.sqrt(state[0] + 0.01) + 0.01 * weight)


def adam(weight, gradient, state, step, rate):
    gradient = clipped(0.5 * gradient + 0.01 * weight)
    state[:] = 0.8 * state[0] + 0.2 * gradient, 0.9 * state[1] + 0.1 * gradient**2
    return weight - rate * np.sqrt(1 - 0.9**step) / (1 - 0.8**step) * state[0] / (np.sqrt(state[1]) + 0.01)


@pytest.mark.parametrize(
    ("optimizer", "update"),
    [
        (like_mxnets("SGD", momentum=0.9), sgd),
        (like_mxnets("AdaGrad", float_stable_eps=0.01), adagrad),
        (like_mxnets("Adam", beta1=0.8, beta2=0.9, epsilon=0.01), adam),
    ],
)
def test_its_optimizers_follow_its_formulas(store, optimizer, update):
    weight, state = noise(1, 9, np.float64)[0], np.zeros((2, 9))
    store.init("w", weight)
    store.set_optimizer(optimizer)
    for step, gradient in enumerate(noise(4, 9, np.float64, seed=1), 1):
        store.push("w", gradient)
        weight = update(weight, gradient, state, step, store.learning_rate)
        store.set_learning_rate(0.1 / (1 + step))
    np.testing.assert_allclose(store.pull("w"), weight, 1e-9)
    assert store.is_capable("optimizer")


@pytest.mark.parametrize("attributes", [{"lr_scheduler": print}, {"lr_mult": {0: 2}}, {"begin_num_update": 5}], ids=str)
def test_a_setting_that_would_be_ignored_is_refused(attributes):
    with kv.create() as store, pytest.raises(ValueError, match=next(iter(attributes))):
        store.set_optimizer(like_mxnets("SGD", **attributes))


@pytest.mark.parametrize("dumps_optimizer", [False, True])
def test_values_and_optimizer_states_together_resume_a_run(store, tmp_path, dumps_optimizer):
    with kv.create() as unbroken:
        training.begin(unbroken)
        for number in range(2):
            training.step(unbroken, number)
        unbroken.save_optimizer_states(path := tmp_path / "states", dumps_optimizer)
        store.init(list(training.SHAPES), unbroken.pull(list(training.SHAPES)))
        with pytest.raises(kv.CheckpointError, match="no such key" if dumps_optimizer else "set_optimizer first"):
            store.load_optimizer_states(path)
        with pytest.raises(kv.CheckpointError, match="Use load_optimizer_states"):
            store.load(path)
        store.init_table("table", 3, "uniform", seed=5)
        ids = unbroken.row_ids("table")
        store.set_rows("table", unbroken.row_sparse_pull("table", row_ids=ids), row_ids=ids)
        if not dumps_optimizer:
            store.set_optimizer("adam", lr=0.1, weight_decay=0.01)
        store.load_optimizer_states(path)
        store.save_optimizer_states(path)
        store.load_optimizer_states(path)
        for each in (store, unbroken):
            training.step(each, 2)
        assert training.digest(store) == training.digest(unbroken)
