"""A small recommender with a dense head, mixed precision and clipping. Its data is made up.

topocomm serve --bind 127.0.0.1:7000 &
topocomm serve --bind 127.0.0.1:7001 &
export TOPOCOMM_KV_SERVERS=127.0.0.1:7000,127.0.0.1:7001
topocomm launch -n 2 --max-restarts 3 -- python examples/recommender.py

Kill the job, and start it again with TOPOCOMM_KV_RESUME=1: it goes on where it was. --plain trains with torch alone.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from topocomm import kv
from topocomm.kv.nn import Embedding, EmbeddingBag

USERS, TAGS, DIM = 200, 50, 8


def clicks(seed: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Users, the three tags of an item that each was shown, and whether they clicked on it."""
    truth, chance = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1 + seed)
    tastes, meanings = torch.randn(USERS, 3, generator=truth), torch.randn(TAGS, 3, generator=truth)
    users, tags = torch.randint(USERS, (count,), generator=chance), torch.randint(TAGS, (count, 3), generator=chance)
    return users, tags, ((tastes[users] * meanings[tags].sum(1)).sum(1) > 0).float()


class Recommender(nn.Module):  # type: ignore[misc]
    def __init__(self, user: nn.Module, item: nn.Module) -> None:
        super().__init__()
        self.user, self.item, self.head = user, item, nn.Sequential(nn.Linear(DIM, 16), nn.ReLU(), nn.Linear(16, 1))

    def forward(self, users: Tensor, tags: Tensor) -> Tensor:
        return self.head(self.user(users) * self.item(tags)).squeeze(1)


def trainer(model: Recommender) -> Callable[[int], None]:
    """One step on the batch of that number. It is the same code for torch's embeddings and for the store's."""
    optimizer, scaler = torch.optim.Adagrad(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")

    def step(batch: int) -> None:
        users, tags, clicked = clicks(1 + batch, 256)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.binary_cross_entropy_with_logits(model(users, tags), clicked)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    return step


@torch.no_grad()  # type: ignore[untyped-decorator]
def report(model: Recommender) -> None:
    users, tags, clicked = clicks(0, 20_000)
    print(f"Accuracy on new clicks: {((model(users, tags) > 0) == clicked).float().mean():.3f}")


def train_plainly(batches: int) -> None:
    model = Recommender(nn.Embedding(USERS, DIM), nn.EmbeddingBag(TAGS, DIM, mode="sum"))
    for each in (model.user, model.item):
        nn.init.normal_(each.weight, std=0.1)
    step = trainer(model)
    for batch in range(batches):
        step(batch)
    report(model)


def train_in_the_store(batches: int, checkpoint: str | None) -> None:
    with kv.create("dist_async", staleness=4) as store:
        model = Recommender(
            Embedding(store, "user", DIM, scale=0.1), EmbeddingBag(store, "tag", DIM, mode="sum", scale=0.1)
        )
        step, head = trainer(model), list(model.head.parameters())
        # The workers share the head too: each adds to it what its own step has changed.
        store.init("head", parameters_to_vector(head))
        store.set_optimizer("sgd", keys="head", learning_rate=1)

        # A step is two pushes, the tables' and the head's. So a restarted or resumed worker goes on where it was.
        for number in range(store.num_pushes // 2, batches // store.num_workers):
            vector_to_parameters((before := store.pull("head")).clone(), head)
            step(number * store.num_workers + store.rank)
            store.push("head", before - parameters_to_vector(head))

        store.barrier()
        if store.rank == 0:
            if checkpoint:
                store.save(checkpoint, metadata={"batches": batches})
            vector_to_parameters(store.pull("head"), head)
            report(model)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--batches", type=int, default=800, help="of all the workers together")
    parser.add_argument("--save", help="where worker 0 writes a checkpoint")
    parser.add_argument("--plain", action="store_true", help="use torch's own embeddings, in one process")
    given = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    train_plainly(given.batches) if given.plain else train_in_the_store(given.batches, given.save)


if __name__ == "__main__":
    main()
