"""What keeps kernels from running together on a real GPU: registers, loads, and shared work queues."""

import pytest

from tools import vgpu

from .support import load, module, new_stream, run, zeros

IMPATIENT = "--machine dgx1-v100 --patience 0.05"
ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}


def are_deadlocks(outcomes, cause):
    """For each list of problems: whether it has a deadlock of that cause. It must have nothing else."""
    assert all(each.startswith("deadlock") for problems in outcomes for each in problems)
    assert all(cause in problems[0] for problems in outcomes if problems)
    return [bool(problems) for problems in outcomes]


def test_registers_limit_the_resident_blocks(launch):
    grids = [("meet", 32), ("meet_with_values", 8), ("meet_with_values", 9)]
    outcomes = launch(IMPATIENT, "hazards.meetings", grids).result
    assert are_deadlocks(outcomes, "cannot become resident") == [False, False, True]


def test_registers_limit_the_occupancy_and_the_size_of_a_block(cupy):
    kernel, driver = module().get_function("meet_with_values"), cupy.cuda.driver
    # A warp then takes 2,816 or 3,072 registers, so each of the four partitions holds five.
    assert 80 < kernel.num_regs <= 96
    assert kernel.max_threads_per_block == 640
    resident = [driver.occupancyMaxActiveBlocksPerMultiprocessor(kernel.kernel.ptr, n, 0) for n in (32, 320, 640, 641)]
    assert resident == [20, 2, 1, 0]
    assert driver.occupancyMaxPotentialBlockSize(kernel.kernel.ptr, 0, 0) == (8, 640)

    count, values = zeros(0, 1), zeros(0, 40)
    run("meet_with_values", new_stream(), count, values, threads=640)
    with pytest.raises(driver.CUDADriverError, match="LAUNCH_OUT_OF_RESOURCES"):
        run("meet_with_values", new_stream(), count, values, threads=641)
    (problem,) = vgpu.take_problems()
    assert "too many registers" in problem


@pytest.mark.parametrize("loading", ["LAZY", "EAGER"])
def test_a_load_waits_for_the_work_of_its_device(launch, loading):
    found = launch(IMPATIENT, "hazards.loads", CUDA_MODULE_LOADING=loading).result
    deadlocks = dict(zip(found, are_deadlocks(found.values(), "waits for the work of gpu0"), strict=True))
    assert deadlocks == {
        "a loaded kernel": False,
        "another device": False,
        "another kernel": loading == "LAZY",
        "another module": True,
    }


def test_a_load_that_waits_for_a_host_function_is_reported_while_it_hangs(launch):
    outcome = launch(IMPATIENT, "hazards.load_behind_a_host_function")
    assert outcome.problems == ["deadlock: loading kernel meet waits for the work of gpu0"]
    assert f"vgpu: suspected {outcome.problems[0]}" in outcome.stderr


def test_a_load_orders_nothing(cupy):
    word = zeros(0, 1)
    load(0, "every_block_writes")
    run("every_block_writes", new_stream(), word)
    cupy.RawModule(code='extern "C" __global__ void unused() {}').compile()
    run("every_block_writes", new_stream(), word)
    (problem,) = vgpu.take_problems()
    assert problem.startswith("race")


def test_one_queue_is_blocked_by_work_that_cannot_start(launch):
    blocks = {
        "a kernel": False,
        "a kernel and an event": False,
        "a kernel and a timing event": True,
        "two kernels": True,
        "a wait for a kernel": True,
        "a graph of two kernels": True,
    }
    outcomes = launch(IMPATIENT, "hazards.queues", [(work, 1) for work in blocks], **ONE_QUEUE).result
    assert are_deadlocks(outcomes, "is blocked in a work queue") == list(blocks.values())


def test_there_are_eight_queues_by_default(launch, monkeypatch):
    monkeypatch.delenv("CUDA_DEVICE_MAX_CONNECTIONS", raising=False)
    outcomes = launch(IMPATIENT, "hazards.queues", [("two kernels", 7), ("two kernels", 8)]).result
    assert are_deadlocks(outcomes, "is blocked in a work queue") == [False, True]


def test_a_queue_orders_nothing(launch):
    (problem,) = launch(IMPATIENT, "hazards.one_word_written_by_two_streams", **ONE_QUEUE).result
    assert problem.startswith("race")


def test_a_blocking_launch_waits_for_its_kernel(launch):
    outcomes = launch(IMPATIENT, "hazards.queues", [("a kernel", 1)], CUDA_LAUNCH_BLOCKING="1").result
    assert are_deadlocks(outcomes, "CUDA_LAUNCH_BLOCKING") == [True]
