"""Every operation of torch.distributed, checked against plain tensor arithmetic on the CPU.

On CUDA tensors it uses none of torch's own kernels, which virtual GPUs cannot run.
"""

import time

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

# torch 2.13 renamed these, and warns of the old names.
ALL_GATHER = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Calls:
    def __init__(self, device, group=None):
        self.device, self.group = device, group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.ranks, self.last = range(self.size), self.size - 1

    def values(self, rank, *shape, dtype=torch.float32, seed=0):
        generator = torch.Generator().manual_seed(1000 * seed + rank)
        return torch.randint(1, 9, shape, generator=generator).to(dtype)

    def own(self, *shape, **keywords):
        return self.values(self.rank, *shape, **keywords).to(self.device)

    def blank(self, *shape, dtype=torch.float32):
        return torch.full(shape, -1).to(dtype).to(self.device)

    def every(self, *shape, **keywords):
        return torch.stack([self.values(rank, *shape, **keywords) for rank in self.ranks])

    def do(self, function, *arguments, **keywords):
        work = function(*arguments, group=self.group, async_op=self.is_async, **keywords)
        assert work.wait() if self.is_async else work is None

    def run(self, count=600, transfers=True):
        for self.is_async in (False, True):
            for check in (
                self.reductions,
                self.premultiplied,
                self.rooted,
                self.gathers,
                self.scatters,
                self.exchanges,
            ):
                check(count)
            self.coalesced()
            # NCCL's back end refuses strides, and fills the tensor of its barrier with a kernel.
            if self.device.type == "cpu":
                self.strided()
                self.do(dist.barrier)
        if transfers:
            self.transfers(count)

    def reductions(self, count):
        cases = [
            (torch.float32, ReduceOp.SUM, torch.sum),
            (torch.float32, ReduceOp.AVG, torch.mean),
            (torch.bfloat16, ReduceOp.SUM, torch.sum),
            (torch.int64, ReduceOp.MAX, torch.amax),
            (torch.int32, ReduceOp.PRODUCT, torch.prod),
        ]
        for seed, (dtype, op, oracle) in enumerate(cases * 2):
            self.do(dist.all_reduce, own := self.own(count, dtype=dtype, seed=seed), op)
            same(own, oracle(self.every(count, dtype=dtype, seed=seed), 0).to(dtype))
        for shape in ((), (0, 3)):
            self.do(dist.all_reduce, own := self.own(*shape).requires_grad_())
            same(own, self.every(*shape).sum(0))

    def premultiplied(self, count):
        for factor in (0.5, torch.tensor([0.5]).to(self.device)):
            op = dist._make_nccl_premul_sum(factor)
            self.do(dist.all_reduce, own := self.own(count), op)
            same(own, self.every(count).sum(0) / 2)
        op, whole = dist._make_nccl_premul_sum(0.25), self.own(self.size * count, dtype=torch.bfloat16)
        self.do(REDUCE_SCATTER, part := self.blank(count, dtype=torch.bfloat16), whole, op)
        same(part, (self.every(self.size, count).sum(0)[self.rank] / 4).bfloat16())
        same(whole, self.values(self.rank, self.size * count).bfloat16())

    def rooted(self, count):
        for dtype in (torch.float32, torch.float8_e4m3fn, torch.bool):
            self.do(dist.broadcast, own := self.own(count, dtype=dtype), group_src=self.last)
            same(own.cpu().float(), self.values(self.last, count, dtype=dtype).float())
        self.do(dist.reduce, own := self.own(count), group_dst=self.last)
        same(own, self.every(count).sum(0) if self.rank == self.last else self.values(self.rank, count))

    def gathers(self, count):
        self.do(ALL_GATHER, whole := self.blank(self.size, count), self.own(count))
        same(whole, self.every(count))
        # In place, as FSDP does it.
        whole = self.own(self.size, count)
        self.do(ALL_GATHER, whole, whole[self.rank])
        same(whole, torch.stack([self.values(rank, self.size, count)[rank] for rank in self.ranks]))
        self.do(dist.all_gather, parts := [self.blank(rank, 2) for rank in self.ranks], self.own(self.rank, 2))
        same(parts, [self.values(rank, rank, 2) for rank in self.ranks])
        parts = [self.blank(count) for _ in self.ranks] if self.rank == self.last else None
        self.do(dist.gather, self.own(count), parts, group_dst=self.last)
        same(parts or [], list(self.every(count)) if parts else [])

    def scatters(self, count):
        self.do(REDUCE_SCATTER, part := self.blank(count), self.own(self.size * count), ReduceOp.AVG)
        same(part, self.every(self.size, count).mean(0)[self.rank])
        self.do(
            dist.reduce_scatter,
            part := self.blank(1 + self.rank),
            [self.own(1 + rank, seed=rank) for rank in self.ranks],
        )
        same(part, self.every(1 + self.rank, seed=self.rank).sum(0))
        parts = [self.own(count, seed=rank) for rank in self.ranks] if self.rank == self.last else None
        self.do(dist.scatter, part := self.blank(count), parts, group_src=self.last)
        same(part, self.values(self.last, count, seed=self.rank))

    def exchanges(self, count):
        for is_in_place in {False, self.device.type == "cpu"}:
            own = self.own(self.size, count)
            self.do(dist.all_to_all_single, got := own if is_in_place else self.blank(self.size, count), own)
            same(got, self.every(self.size, count)[:, self.rank])
        sent, received = (
            [(2 * a + b) % 4 for a, b in pairs]
            for pairs in ([(self.rank, r) for r in self.ranks], [(r, self.rank) for r in self.ranks])
        )
        parts = [self.values(self.rank, rows, 2, seed=rank) for rank, rows in enumerate(sent)]
        expected = [self.values(rank, rows, 2, seed=self.rank) for rank, rows in enumerate(received)]
        self.do(
            dist.all_to_all_single,
            got := self.blank(sum(received), 2),
            torch.cat(parts).to(self.device),
            received,
            sent,
        )
        same(got, torch.cat(expected))
        self.do(
            dist.all_to_all, got := [self.blank(rows, 2) for rows in received], [each.to(self.device) for each in parts]
        )
        same(got, expected)

    def strided(self):
        own, expected = self.own(5, 3), self.values(self.rank, 5, 3)
        # Only one rank's is strided.
        self.do(dist.all_reduce, own[:, 1] if self.rank == 0 else own.view(-1)[:5])
        total = self.values(0, 5, 3)[:, 1] + self.every(5, 3)[1:].flatten(1)[:, :5].sum(0)
        (expected[:, 1] if self.rank == 0 else expected.view(-1)[:5]).copy_(total)
        same(own, expected)

    def coalesced(self):
        # NCCL's back end takes only one type.
        last = torch.int64 if self.device.type == "cpu" else torch.float32
        tensors = [self.own(3), self.own(2, 2), self.own(4, dtype=last)]
        wholes = [self.blank(self.size, 3), self.blank(self.size, 1)]
        parts = [self.blank(2), self.blank(1)]
        batches = [
            [(dist.all_reduce, each) for each in tensors],
            [(ALL_GATHER, each, self.own(each.shape[1])) for each in wholes],
            [(REDUCE_SCATTER, each, self.own(self.size * len(each))) for each in parts],
        ]
        for batch in batches:
            device = self.device if batch is batches[0] else None
            with dist._coalescing_manager(self.group, device, async_ops=self.is_async) as manager:
                for function, *arguments in batch:
                    function(*arguments, group=self.group)
            manager.wait()
        same(tensors, [self.every(3).sum(0), self.every(2, 2).sum(0), self.every(4, dtype=last).sum(0)])
        same(wholes, [self.every(3), self.every(1)])
        same(parts, [self.every(self.size, rows).sum(0)[self.rank] for rows in (2, 1)])

    def transfers(self, count):
        after, before = (self.rank + 1) % self.size, (self.rank - 1) % self.size
        got = [self.blank(count) for _ in range(3)]
        # All send first, both ways round, and twice to the same rank.
        batch = [
            dist.P2POp(dist.isend, self.own(count, seed=seed), group=self.group, group_peer=peer)
            for seed, peer in enumerate((after, after, before))
        ]
        batch += [
            dist.P2POp(dist.irecv, each, group=self.group, group_peer=peer)
            for each, peer in zip(got, (before, before, after), strict=True)
        ]
        for work in dist.batch_isend_irecv(batch):
            work.wait()
        same(got, [self.values(peer, count, seed=seed) for seed, peer in enumerate((before, before, after))])
        own = self.own(count)
        if self.rank:
            dist.recv(own, group=self.group, group_src=before)
        if after:
            dist.send(own, group=self.group, group_dst=after)
        same(own, self.values(0, count))

    def returns_before_the_others_come(self, store):
        """They come only once rank 0 is back from its call."""
        if self.rank:
            store.wait(["called"])
        work = dist.all_reduce(own := self.own(100), group=self.group, async_op=True)
        future = work.get_future().then(lambda done: done.value()[0])
        if not self.rank:
            time.sleep(0.05)
            assert not work.is_completed()
            assert not future.done()
            store.set("called", "yes")
        same([future.wait(), own], [self.every(100).sum(0)] * 2)


def same(actual, expected):
    on_cpu = [each.detach().cpu() for each in actual] if isinstance(actual, list) else actual.detach().cpu()
    torch.testing.assert_close(on_cpu, expected, rtol=1e-6, atol=0)
