"""Scripts that must behave alike on gloo and on topocomm. Each runs on both, in the same two processes."""

import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp, _functional_collectives

from tests.support.ranks import raised, rank
from tests.support.torch_calls import ALL_GATHER, REDUCE_SCATTER
from tests.support.torch_jobs import gloo_calls, job

SCRIPTS = {}


def script(function):
    SCRIPTS[function.__name__] = function
    return function


def own(count=4):
    return torch.arange(float(count)) * (1 + rank()) + rank()


@script
def traced(group):
    from torch.fx.experimental.proxy_tensor import make_fx

    def summed(tensor):
        dist.all_reduce(total := tensor * 2, group=group)
        return total

    graph = make_fx(summed)(torch.zeros(4))
    total = graph(own())
    # The graph has no wait for the call.
    dist.barrier(group)
    return total.tolist(), [str(each.target) for each in graph.graph.nodes if "c10d" in str(each.target)]


@script
def functional(group):
    whole = torch.zeros(8)
    torch.ops._c10d_functional.all_gather_into_tensor_out(own(), 2, group.group_name, out=whole)
    torch.ops._c10d_functional.wait_tensor(whole)
    return whole.tolist(), (_functional_collectives.all_reduce(own(), "max", group) + 0).tolist()


@script
def profiled(group):
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(own(), group=group)
        dist.broadcast(own(6), 0, group=group, async_op=True).wait()
    events = [each for each in profile.function_events if each.name.startswith(("gloo:", "topocomm:", "c10d::"))]
    return sorted((each.name, each.is_async, each.input_shapes[:1]) for each in events)


@script
def version_counters(group):
    calls = {
        "all_reduce": lambda out: dist.all_reduce(out, group=group),
        "broadcast": lambda out: dist.broadcast(out, 0, group=group),
        "all_gather": lambda out: ALL_GATHER(out, own(2), group=group),
        "reduce_scatter": lambda out: REDUCE_SCATTER(out, own(8), group=group),
        "all_to_all": lambda out: dist.all_to_all_single(out, own(), group=group),
    }
    found = {}
    for name, call in calls.items():
        call(out := own())
        found[name] = out._version > 0, out.tolist()
    return found


@script
def splits_on_one_rank_only(group):
    sizes = [[2, 2]] * 2 if rank() else []
    dist.all_to_all_single(out := torch.zeros(4), own(), *sizes, group=group)
    return out.tolist()


@script
def several_tensors(group):
    group.allreduce(tensors := [own(), own() + 1]).wait()
    return [each.tolist() for each in tensors]


@script
def a_subclass_on_one_rank(group):
    class Marked(torch.Tensor):
        pass

    dist.all_reduce(tensor := own().as_subclass(Marked) if rank() else own(), ReduceOp.MIN, group=group)
    return tensor.tolist()


@script
def a_message_shorter_than_its_buffer(group):
    dist.send(tensor := own(2), 1, group=group) if rank() == 0 else dist.recv(tensor := own(), 0, group=group)
    return tensor.tolist()


@script
def an_input_that_is_overwritten_before_the_wait(group):
    time.sleep(0.05 * rank())
    work = REDUCE_SCATTER(part := torch.zeros(2), whole := own(), group=group, async_op=True)
    whole.zero_()
    return work.wait() and part.tolist()


@script
def the_values_of_futures(group):
    works = [
        ALL_GATHER(torch.zeros(8), own(), group=group, async_op=True),
        dist.all_gather([own(), own()], own(), group=group, async_op=True),
        dist.all_reduce(tensor := own(), group=group, async_op=True),
    ]
    values = [each.get_future().wait() for each in works]
    return [[each.tolist() for each in value] for value in values], values[2][0] is tensor


@script
def lists_whose_tensors_overlap(group):
    dist.all_gather(same := [torch.zeros(4)] * 2, own(), group=group)
    parts = [own(), own() + 10]
    dist.all_gather(parts, parts[1 - rank()], group=group)
    return [each.tolist() for each in (*same, *parts)]


@script
def a_signal_handler_makes_a_call(group):
    tensors = own(), own(5).double()
    signal.signal(signal.SIGALRM, lambda *_: dist.all_reduce(tensors[1], group=group))
    time.sleep(0.3) if rank() else signal.setitimer(signal.ITIMER_REAL, 0.1)
    dist.all_reduce(tensors[0], ReduceOp.PRODUCT, group=group)
    signal.raise_signal(signal.SIGALRM) if rank() else time.sleep(0.2)
    return [each.tolist() for each in tensors]


@script
def a_long_send_that_nobody_waits_for_yet(group):
    """Each rank in turn is in a barrier while its transfer has to move."""
    found = []
    for waiter in range(2):
        tensor = own(1 << 19)
        work = dist.irecv(tensor, 0, group=group) if rank() else dist.isend(tensor, 1, group=group)
        steps = work.wait, lambda: dist.barrier(group)
        for step in steps[:: 1 if rank() == waiter else -1]:
            step()
        found.append(tensor[::99_999].tolist())
    return found


@script
def a_barrier_after_a_call_that_one_rank_got_wrong(group):
    if rank():
        assert raised(dist.all_reduce, own().to_sparse(), ReduceOp.MAX, group) != "nothing"
    return dist.barrier(group)


@script
def the_builtin_hook_for_float16(group):
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1), process_group=group)
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    model(own() / 3).sum().backward()
    return model.module.weight.grad.tolist(), model._get_ddp_logging_data()["gloo_num_threads"]


def on_both():
    dist.init_process_group("gloo", timeout=timedelta(seconds=20))
    served = dist.new_group(backend="topocomm")
    found = {name: [function(served), function(dist.group.WORLD)] for name, function in SCRIPTS.items()}
    return {**found, "gloo_calls": [gloo_calls(served), gloo_calls()]}


@pytest.fixture(scope="module")
def results():
    return job(on_both, 2, env={"TOPOCOMM": "0"})


@pytest.mark.parametrize("name", SCRIPTS)
def test_it_gives_what_gloo_does(results, name):
    for each in results:
        ours, theirs = each[name]
        if name == "profiled":
            ours = sorted([title.replace("topocomm:", "gloo:"), *rest] for title, *rest in ours)
        assert ours == theirs


def test_only_one_of_the_two_groups_used_gloo(results):
    assert [(each["gloo_calls"][0], each["gloo_calls"][1] > 10) for each in results] == [(0, True)] * 2


def compiled_whole():
    from torch.distributed.tensor.debug import CommDebugMode

    dist.init_process_group("gloo")

    def summed(tensor):
        dist.all_reduce(total := tensor * 2)
        return total + 1

    with CommDebugMode() as mode:
        summed(own())
    total = torch.compile(summed, backend="aot_eager", fullgraph=True)(own())
    return total.tolist(), mode.get_total_counts(), gloo_calls()


@pytest.mark.full
def test_a_whole_graph_and_the_debug_mode():
    assert job(compiled_whole, 2) == [[[3, 9, 15, 21], 1, 0]] * 2


def wrong_splits():
    dist.init_process_group("gloo")
    out = torch.full((4,), -1.0)
    return raised(dist.all_to_all_single, out, own(), [3, 1], [2, 2]), out.tolist()


def test_output_splits_that_do_not_match_what_is_sent_are_refused():
    for error, out in job(wrong_splits, 2):
        assert "rank 0 sends 8 bytes to rank 0, whose split sizes expect 12" in error
        assert out == [-1] * 4


def changed_timeouts():
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    group, other = dist.new_group(), dist.new_group()
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    set_timeout(timedelta(seconds=0.1), group)
    (options := dist.AllreduceOptions()).timeout = timedelta(seconds=30)
    time.sleep(0.3 * rank())
    group.allreduce([tensor := own()], options).wait()
    dist.broadcast(own(3), 0, group=other)
    error = None if rank() else raised(dist.all_reduce, own(), group=group)
    dist.barrier() if rank() == 0 else time.sleep(0.5) or dist.barrier()
    return tensor.tolist(), error


def test_a_call_has_its_own_time_out_or_its_groups_latest_and_the_error_gives_the_last_calls():
    total, error = job(changed_timeouts, 2)[0]
    assert total == [1, 4, 7, 10]
    assert "Timed out" in error
    assert "rank 1 did not make this call within 0.1 s" in error
    assert "rank 1: broadcast #1 of 12 B" in error
