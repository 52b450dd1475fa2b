"""The modules in ordinary training loops, beside torch's own."""

import copy
import gc
import io
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from tests.kv.models import DIM, ROWS, WEIGHTS, assert_alike, batches, loss, pair, plain_steps
from tests.support.commands import ROOT, run, succeeded
from tests.support.servers import addresses, running, variables
from topocomm import kv
from topocomm.kv.nn import Embedding, EmbeddingBag
from topocomm.polling import poll

# Updates are lazy, so only with these do all rows move as torch's do, whichever are looked up.
LAZY = {
    "sgd": partial(optim.SGD, lr=0.1),
    "adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.1, initial_accumulator_value=0.1),
}
OTHERS = {
    "momentum": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1, maximize=True),
    "adam": partial(optim.Adam, lr=torch.tensor(0.1), eps=1e-3, weight_decay=0.1),
    "adamw": partial(optim.AdamW, lr=0.1, betas=(0.5, 0.9)),
}


def weights(store):
    return torch.tensor(store.row_sparse_pull("t", row_ids=range(ROWS), create=False))


def compare(store, train, optimizer=LAZY["adagrad"]):
    models = pair(store)
    for each in models:
        train(each, optimizer(each.parameters()))
    assert_alike(*models)


@pytest.mark.parametrize("name", [*LAZY, *OTHERS])
def test_the_torch_optimizers_rule_runs_beside_the_rows_with_its_current_settings(store, name):
    def train(model, optimizer):
        schedule = optim.lr_scheduler.OneCycleLR(optimizer, 0.2, 6, cycle_momentum=name in OTHERS)
        for ids in batches(2, 5):
            optimizer.zero_grad()
            # Twice in a pass, which is still one step.
            (loss(model, ids[0]) + loss(model, ids[1] if name in LAZY else torch.arange(ROWS))).backward()
            optimizer.step()
            schedule.step()

    compare(store, train, (LAZY | OTHERS)[name])
    assert store.num_pushes == 5


def test_sparse_adam_and_padding_match_torchs_sparse_embedding(store):
    modules = [
        each.from_pretrained(*given, WEIGHTS.clone(), False, padding_idx=3, sparse=True)
        for each, given in ((Embedding, (store, "t")), (nn.Embedding, ()))
    ]
    for each in modules:
        plain_steps(each, optim.SparseAdam(each.parameters(), 0.1))
    assert_alike(*modules)
    assert torch.equal(modules[0](torch.tensor(3)), WEIGHTS[3])


def scaled(model, optimizer, clips=False):
    scaler = torch.amp.GradScaler("cpu")
    for number, ids in enumerate(batches(7)):
        optimizer.zero_grad()
        scaler.scale(loss(model, ids) * (float("inf") if number == 2 else 1)).backward()
        if clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()


def each_step(between):
    """A loop that calls `between(model, optimizer, ids)` after each backward pass."""

    def train(model, optimizer):
        for ids in batches(7):
            model.zero_grad(set_to_none=False)
            loss(model, ids).backward()
            between(model, optimizer, ids)
            optimizer.step()

    return train


def halve(model, *_):
    for each in model.parameters():
        each.grad = each.grad / 2


def with_a_failed_pass(model, optimizer, ids):
    (early := torch.ones(1, requires_grad=True) * 2).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (early * loss(model, ids + 1)).sum().backward()
    optimizer.zero_grad()
    loss(model, ids).backward()


def with_closures(model, optimizer):
    for number, ids in enumerate(batches(7)):
        closure = lambda: (optimizer.zero_grad(), loss(model, ids).backward())  # noqa: B023, E731
        optimizer.step(closure) if number % 2 else optimizer.step(closure=closure)


def checkpointed(is_reentrant, model, optimizer, ids):
    one = torch.ones(1, requires_grad=True)
    sum(
        checkpoint(lambda by, own: by * loss(model, own), one, each, use_reentrant=is_reentrant)
        for each in (ids, ids // 2)
    ).backward()


def frozen_for_a_while(model, optimizer):
    for is_trained in (True, False, True):
        model[0].requires_grad_(is_trained)
        plain_steps(model, optimizer)


def back_to_the_best(model, optimizer):
    plain_steps(model, optimizer)
    best = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    plain_steps(model, optimizer)
    model.load_state_dict(best[0])
    optimizer.load_state_dict(best[1])
    plain_steps(model, optimizer)


def with_hooks(model, optimizer):
    for each in model.parameters():
        each.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    each_step(lambda model, _, ids: loss(model, ids // 2).backward())(model, optimizer)


def with_states_cleared(model, _):
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for _ in range(3):
        optimizer.zero_grad()
        loss(model, torch.arange(ROWS)).backward()
        optimizer.step()
        optimizer.state.clear()


def after_a_step_that_raised(model, optimizer):
    handle = optimizer.register_step_post_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        plain_steps(model, optimizer, 3)
    handle.remove()
    plain_steps(model, optimizer)


LOOPS = {
    "with hooks": with_hooks,
    "with states cleared": with_states_cleared,
    "after a step that raised": after_a_step_that_raised,
    "with a group's own start": lambda model, _: plain_steps(
        model, optim.Adagrad([{"params": model.parameters(), "initial_accumulator_value": 5}])
    ),
    "scaled": scaled,
    "scaled and clipped": partial(scaled, clips=True),
    "clipped by value": each_step(lambda model, *_: nn.utils.clip_grad_value_(model.parameters(), 0.01)),
    "clipped by the largest": each_step(lambda model, *_: nn.utils.clip_grad_norm_(model.parameters(), 0.01, "inf")),
    "accumulated": each_step(lambda model, _, ids: [loss(model, ids // each).backward() for each in (2, 3)]),
    "stepped twice": each_step(lambda _, optimizer, __: optimizer.step()),
    "with autograd.grad": each_step(lambda model, _, ids: torch.autograd.grad(loss(model, ids), [*model.parameters()])),
    "halved": each_step(halve),
    "with a failed pass": each_step(with_a_failed_pass),
    "with closures": with_closures,
    "checkpointed": each_step(partial(checkpointed, False)),
    "reentrant": each_step(partial(checkpointed, True)),
    "frozen for a while": frozen_for_a_while,
    "in float64": lambda model, _: plain_steps(model.double(), optim.SGD(model.parameters(), 0.1)),
    "two optimizers in turn": lambda model, _: [plain_steps(model, optim.Adagrad(model.parameters())) for _ in "ab"],
    "only the head": lambda model, _: plain_steps(model, optim.SGD(model[1].parameters(), 0.1)),
    "back to the best": back_to_the_best,
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("kind", ["local", "servers"])
def test_an_ordinary_loop_gives_torchs_weights(create, kind, name):
    with create(kind) as store:
        compare(store, LOOPS[name])


@pytest.mark.parametrize("clips", [False, True])
def test_a_fused_optimizer_unscales_and_skips_by_itself(clips):
    with kv.create() as store:
        compare(store, partial(scaled, clips=clips), partial(optim.SGD, lr=0.1, fused=True))


def test_the_stores_own_optimizer_is_the_rule_whatever_steps(store):
    ours, theirs = (each[0] for each in pair(store))
    store.set_optimizer("adagrad", lr=0.1)
    scaled(ours, optim.RMSprop(ours.parameters(), 5))
    scaled(theirs, optim.Adagrad(theirs.parameters(), 0.1))
    assert_alike(ours, theirs)


@pytest.mark.parametrize("by", ["torch.save", "store.save"])
def test_training_goes_on_in_another_store_as_if_unbroken(store, tmp_path, by):
    with kv.create() as first:
        ours, theirs = pair(first)
        optimizers = [optim.Adagrad(each.parameters(), 0.1) for each in (ours, theirs)]
        list(map(plain_steps, (ours, theirs), optimizers))
        first.save(tmp_path / "c")
        torch.save([ours.state_dict(), optimizers[0].state_dict()], file := io.BytesIO())
    weights, states = torch.load(io.BytesIO(file.getvalue()))
    if by == "store.save":
        store.load(tmp_path / "c")
        del weights["0.weight"], states["param_groups"][0]["table_states"]
    (resumed := nn.Sequential(Embedding(store, "t", DIM), nn.Linear(DIM, 1))).load_state_dict(weights, strict=False)
    (optimizer := optim.Adagrad(resumed.parameters())).load_state_dict(states)
    plain_steps(resumed, optimizer)
    plain_steps(theirs, optimizers[1])
    assert_alike(resumed, theirs)


def test_a_state_has_any_ids_and_loading_it_forgets_later_rows(store):
    module, ids = Embedding(store, "t", DIM, scale=1), torch.tensor([-5, 2**62, 7])
    optimizer = optim.SGD(module.parameters(), 0.1)
    for own in (ids[:2], ids):
        state, expected = module.state_dict(), module(ids).detach()
        loss(module, own).backward()
        optimizer.step()
    assert not torch.equal(module(ids), expected)
    module.load_state_dict(state)
    assert (torch.equal(module(ids), expected), state["ids"].tolist()) == (True, [2**62, -5])
    with pytest.raises(RuntimeError, match="takes a row of 4"):
        module.load_state_dict({"weight": torch.zeros(2, 3)})


def test_a_cast_changes_the_output_and_keeps_the_tables_precision():
    with kv.create() as store:
        module = Embedding.from_pretrained(store, "t", WEIGHTS, freeze=False).bfloat16()
        (output := module(torch.tensor([1]))).sum().backward()
        optim.SGD(module.parameters(), 1e-4).step()
        assert output.dtype == torch.bfloat16
        torch.testing.assert_close(weights(store)[1], WEIGHTS[1] - 1e-4, rtol=0, atol=1e-6)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_match_torchs(mode):
    with kv.create() as store:
        options, scales = {"freeze": False, "mode": mode, "padding_idx": 7}, torch.rand(20) if mode == "sum" else None
        bags = (
            EmbeddingBag.from_pretrained(store, "t", WEIGHTS, **options),
            nn.EmbeddingBag.from_pretrained(WEIGHTS.clone(), **options),
        )
        for bag in bags:
            call = partial(bag, offsets=torch.tensor([0, 3, 3, 11]), per_sample_weights=scales)
            plain_steps(call, optim.SGD(bag.parameters(), 0.1), 20)
        assert_alike(*bags)


class Sign(optim.SGD):
    def step(self):
        raise AssertionError("It must be refused first.")


@pytest.mark.parametrize("optimizer", [optim.RMSprop, partial(optim.Adam, amsgrad=True), Sign])
def test_an_optimizer_that_cannot_run_beside_the_rows_is_refused_before_anything_moves(optimizer):
    with kv.create() as store:
        ours, theirs = pair(store)
        with pytest.raises(ValueError, match="cannot run beside the rows of the table 't'"):
            plain_steps(ours, optimizer(ours.parameters()))
        assert_alike(ours, theirs)


def test_a_program_that_relied_on_the_backward_pass_is_shown_the_lines_to_change():
    with kv.create() as store:
        model = pair(store)[0]
        store.set_optimizer("sgd", lr=1)
        with pytest.raises(ValueError, match=r"(?s)would not be trained.*optimizer\.step\(\)"):
            plain_steps(model, optim.SGD(model[1].parameters()))
    with pytest.raises(ValueError, match=r"optimizer\.step\(\)"):
        from topocomm.kv.nn import accumulate  # noqa: F401


def with_frozen_objects(model):
    gc.freeze()
    try:
        plain_steps(model, optim.SGD(model[1].parameters()))
    finally:
        gc.unfreeze()


def with_the_head_alone_unfrozen(model):
    model.requires_grad_(False)[1].requires_grad_(True)
    plain_steps(model, optim.SGD(model[1].parameters()))


def clearing_only_the_head(model):
    (optimizer := optim.SGD(model.parameters())).zero_grad = model[1].zero_grad
    plain_steps(model, optimizer)


@pytest.mark.parametrize("train", [with_frozen_objects, with_the_head_alone_unfrozen, clearing_only_the_head])
def test_so_are_its_variants(train):
    with kv.create() as store:
        model = pair(store)[0]
        store.set_optimizer("sgd", lr=1)
        with pytest.raises(ValueError, match=r"optimizer\.zero_grad\(\)"):
            train(model)
        model.zero_grad()
        model[0].requires_grad_(False)
        before = weights(store)
        plain_steps(model, optim.SGD(model[1].parameters()))
        assert torch.equal(weights(store), before)


def test_what_treats_the_empty_parameter_as_the_rows_is_refused():
    with kv.create() as store:
        (ours, theirs), ids = pair(store), batches(3)[0]
        penalty = sum(each.square().sum() for each in ours.parameters())
        with pytest.raises(ValueError, match="weight_decay"):
            (loss(ours, ids) + penalty).backward()
        with pytest.raises(ValueError, match="Call backward"):
            (ours[0].rows.grad,) = torch.autograd.grad(loss(ours, ids), [ours[0].rows])
        optimizers = [optim.Adagrad(each.parameters()) for each in (ours, theirs)]
        plain_steps(theirs, optimizers[1])
        optimizers[0].load_state_dict(optimizers[1].state_dict())
        with pytest.raises(ValueError, match="states of a torch module"):
            plain_steps(ours, optimizers[0])
        del optimizers[0].state[ours[0].rows]
        plain_steps(ours, optimizers[0])
        assert not torch.equal(weights(store), WEIGHTS)


def test_a_new_optimizer_goes_on_with_the_states_that_were_just_loaded(store, tmp_path):
    ours, theirs = pair(store)
    plain_steps(ours[0], optim.Adagrad(ours[0].parameters(), 0.1))
    store.save(tmp_path / "c")
    store.load(tmp_path / "c")
    plain_steps(ours[0], optim.Adagrad(ours[0].parameters(), 0.1))
    for optimizer in [optim.Adagrad(theirs[0].parameters(), 0.1)] * 2:
        plain_steps(theirs[0], optimizer)
    assert_alike(ours, theirs)


class Normalised(Embedding):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.gain, self.norm = nn.Parameter(torch.rand(DIM)), nn.LayerNorm(DIM)


def test_a_subclass_saves_and_loads_what_it_adds_and_the_padding_keeps_its_place(store):
    one, other = (Normalised(store, key, DIM, padding_idx=0) for key in "tu")
    store.set_rows("t", WEIGHTS[1:], row_ids=range(1, ROWS))
    other.load_state_dict(state := one.state_dict())
    assert (list(state), len(state["weight"])) == (["weight", "gain", "norm.weight", "norm.bias"], ROWS)
    assert_alike(one, other)


def test_what_would_silently_miss_the_table_is_refused():
    with kv.create() as store:
        module = pair(store)[0][0]
        with pytest.raises(AttributeError, match="load_state_dict"):
            nn.init.zeros_(module.weight)
        with pytest.raises(ValueError, match="no max_norm"):
            Embedding(store, "u", DIM, max_norm=1)
        first, second = (optim.Adagrad(module.parameters()) for _ in range(2))
        with pytest.raises(ValueError, match="states of only one"):
            [plain_steps(module, each) for each in (first, second, first)]
        with pytest.raises(ValueError, match="a push has no rule"):
            store.push("t", WEIGHTS, row_ids=range(ROWS))
        module.zero_grad()
        with pytest.raises(ValueError, match="has been replaced"):
            module.to("meta")(torch.tensor([1]))


def test_random_tables_differ_by_default(store):
    for key in "tu":
        store.init_table(key, DIM, "normal")
    assert (store.row_sparse_pull("t", row_ids=[1]) != store.row_sparse_pull("u", row_ids=[1])).all()


def test_torchs_sparse_gradients_can_be_pushed(store):
    theirs = torch.nn.Embedding(ROWS, DIM, sparse=True)
    loss(theirs, batches(9)[0]).backward()
    store.init_table("t", DIM)
    store.init("w", torch.zeros(ROWS, DIM))
    store.push(["t", "w"], [theirs.weight.grad] * 2)
    for pulled in (weights(store), store.pull("w")):
        torch.testing.assert_close(pulled, theirs.weight.grad.to_dense())
    with pytest.raises(TypeError, match="sparse tensor"):
        store.pushpull("w", theirs.weight.grad)


@pytest.mark.full
def test_the_recommender_comes_near_plain_torch_on_two_servers_and_two_workers_though_it_is_killed(tmp_path):
    def accuracy(process):
        return float(succeeded(process).split()[-1])

    launch, script = (sys.executable, "-m", "topocomm", "launch", "-n", "2", "--"), "examples/recommender.py"
    with running(2) as servers:
        env = variables(servers) | {"TOPOCOMM_KV_RESUME": "1"}

        def pushes():
            with kv.create("dist_async", servers=addresses(servers), namespace="default", resume=True) as store:
                return store.num_pushes

        with subprocess.Popen([*launch, sys.executable, script], cwd=ROOT, env=os.environ | env) as killed:
            assert poll(lambda: pushes() > 200, 200)
            killed.kill()
        assert pushes() < 790
        resumed = accuracy(run(script, "--save", tmp_path / "c", prefix=launch, env=env))
        # A kill between the two pushes of a step repeats the first.
        assert pushes() <= 801
    assert resumed == pytest.approx(accuracy(run(script, "--plain")), abs=0.02)
    assert resumed > 0.9
    with kv.create() as store:
        store.load(tmp_path / "c")
        assert (store.num_rows("user"), store.metadata) == (200, {"batches": 800})
