"""How sends and receives end: late, too long, or after their group or their process has."""

import time
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.support.ranks import die, raised, rank
from tests.support.torch_jobs import job
from topocomm.integrations.pytorch import backend

LONG = 1 << 19


def going_wrong():
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    groups, found = [dist.new_group() for _ in range(3)], {}
    if rank():
        found["too long"] = raised(dist.recv, torch.zeros(2), 0, groups[0])
        found["late"] = raised(dist.irecv(torch.zeros(2), 0, groups[1]).wait, timedelta(seconds=0.1))
        found["nobody"] = raised(dist.irecv(torch.zeros(2), group=groups[2]).wait, timedelta(seconds=0.1))
        dist.barrier(groups[1])
        found["lost"] = raised(dist.recv, torch.zeros(2), 0)
        return found
    raised(dist.send, torch.zeros(3), 1, groups[0])
    dist.barrier(groups[1])
    return die()


def test_errors_name_their_cause_and_leave_the_collectives_alone():
    found = job(going_wrong, 2)[1]
    assert "rank 0 sends 12 bytes, but the tensor has 8" in found["too long"]
    assert "rank 0 did not send within 0.1 s" in found["late"]
    assert "any other rank did not send" in found["nobody"]
    assert "rank 0 ended" in found["lost"]


def outlasting():
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    group, tensors = dist.new_group(), [torch.arange(float(LONG)) * (1 - rank()) for _ in range(2)]
    if rank():
        work = dist.irecv(tensors[0], 0, group)
        dist.destroy_process_group(group)
        del group
        last = dist.irecv(tensors[1], 0)
        dist.barrier()
        return [work.wait(), last.wait(), *(each.equal(torch.arange(float(LONG))) for each in tensors)]
    dist.barrier()
    time.sleep(0.1)
    dist.send(tensors[0], 1, group)
    dist.isend(tensors[1], 1)
    # As the exit does, which these ranks skip.
    return backend.finish_calls()


def test_a_receive_outlasts_its_group_and_a_send_is_finished_before_the_exit():
    assert job(outlasting, 2)[1] == [True] * 4
