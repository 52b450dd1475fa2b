import pytest

import topocomm
from tests.support.values import COLLECTIVES
from topocomm.prediction.chooser import chooser_for, demand_of
from topocomm.prediction.costs import GpuCosts
from topocomm.schedule.compiler import draft
from topocomm.schedule.placement import Placement
from topocomm.schedule.simulate import Costs, simulation_of
from topocomm.schedule.staging import Staging
from topocomm.topology.presets import PRESETS

PAIR = topocomm.Topology.load("dgx1-v100").select([0, 1])


def simulation(plan, costs, staging=Staging.PUSH):
    return simulation_of(draft(plan, Placement.of(plan), staging), Placement.of(plan), costs)


@pytest.mark.parametrize("preset", PRESETS)
def test_with_nothing_but_links_a_program_delivers_its_plans_bandwidth(preset):
    for collective in ("all_reduce", COLLECTIVES[1 + len(preset) % 7]):
        plan = topocomm.plan(topocomm.Topology.load(preset), collective=collective)
        for staging in (Staging.PUSH, Staging.COPY):
            seconds, _ = simulation(plan, Costs(), staging).fastest(1 << 30)
            assert 0.99 < (1 << 30) / seconds / plan.bandwidth < 1 + 1e-9


def test_a_time_worked_out_on_paper():
    # After the launch, half of 1 MB crosses a 25 GB/s lane at 89%, twice, and is handed over each time.
    plan = topocomm.plan(PAIR, "direct")
    pushed, flagged = (simulation(plan, GpuCosts.of(PAIR, each), each) for each in (Staging.PUSH, Staging.LOW_LATENCY))
    assert pushed.seconds(1e6, 1, blocks=32) * 1e6 == pytest.approx(8.4 + 2 * (20 / 0.89 + 3.4), rel=0.005)
    assert flagged.seconds(1e6, 1, blocks=32) * 1e6 == pytest.approx(6.6 + 2 * (40 / 0.89 + 1.2), rel=0.005)
    # One block at 10 GB/s is slower than the link: its three steps make 2, 4 and 2 accesses to half of the message.
    assert flagged.seconds(1e6, 1, blocks=1) * 1e6 == pytest.approx(6.6 + 8 * 50 + 2 * 1.2)


@pytest.mark.parametrize("pieces", [1, 2, 5, 40])
def test_the_rounds_add_up_to_the_total(pieces):
    machine = topocomm.Topology.load("dgx1-v100")
    run = simulation(topocomm.plan(machine), GpuCosts.of(machine, Staging.COPY), Staging.COPY)
    *_, last = run.rounds(1e8, pieces)
    assert last.start + last.seconds == pytest.approx(run.seconds(1e8, pieces))


def test_the_choice_follows_the_size():
    machine = topocomm.Topology.load("hgx-a100")
    small, middle, large = (topocomm.plan(machine, "auto", nbytes=size).to_dict() for size in (64, 4 << 20, 1 << 30))
    assert (small["kind"], small["pieces"], small["protocol"], small["blocks"]) == ("one_shot", 1, "low-latency", 1)
    assert (middle["variant"], middle["protocol"]) == ("two-shot", "push")
    assert small["predicted_us"] < middle["predicted_us"] < large["predicted_us"]
    # Four copies of 1.5 times a piece or more must fit the scratch.
    assert large["pieces"] >= 4 * 1.5 * 1024 / 32 > middle["pieces"]


@pytest.mark.parametrize("preset", ["k80x8", "bridged-pairs", "pcie-p2p", "pcie-no-p2p", "desktop-pair", "pcie-10"])
def test_plans_on_pcie_take_few_blocks_and_are_near_their_top_speed_at_25_mib(preset):
    machine = topocomm.Topology.load(preset)
    plans = {
        size: topocomm.plan(machine, "auto", nbytes=size).to_dict() for size in (1 << 14, 1 << 18, 25 << 20, 1 << 30)
    }
    assert max(each["blocks"] for each in plans.values()) <= 8
    # The copy engine has a higher top speed, and takes longer to reach it.
    chooser = chooser_for(machine)
    every_plan = chooser.plans("auto", demand_of(machine, "all_reduce"))
    bucket, large = (chooser.fastest(every_plan, size, [Staging.PUSH]).seconds for size in (25 << 20, 1 << 30))
    assert 25 / bucket > 0.95 * 1024 / large


def test_host_memory_is_charged_for_the_cpus_own_reads():
    # Four GPUs read the result, and the CPU reads their four terms, all from memory that gives 102.4 GB/s.
    plan = topocomm.plan(topocomm.Topology.load("pcie-no-p2p"), "ps")
    seconds, _ = simulation(plan, Costs(cpu_memory_share=1)).fastest(1 << 30)
    assert (1 << 30) / seconds == pytest.approx(102.4e9 / 8, rel=0.01)


def test_on_pcie_small_calls_take_kernels_and_large_ones_the_copy_engine():
    machine = topocomm.Topology.load("pcie-p2p")
    protocols = [topocomm.plan(machine, "auto", nbytes=size).protocol for size in (8 << 10, 1 << 20, 25 << 20)]
    assert protocols == ["low-latency", "push", "copy"]


@pytest.mark.parametrize(("preset", "slowdown"), [("pcie-p2p", 2), ("pcie-10", 1), ("sxm-a100x4", 1)])
def test_kernels_pay_for_writing_from_all_to_all_only_through_a_root_complex(preset, slowdown):
    # The first four GPUs of pcie-10 share a switch.
    machine = topocomm.Topology.load(preset).select(range(4))
    for algorithm, staging, expected in (("direct", Staging.PUSH, slowdown), ("direct", Staging.COPY, 1)):
        plan = topocomm.plan(machine, algorithm, nbytes=1 << 20)
        free, charged = (simulation(plan, Costs(all_to_all_efficiency=each), staging) for each in (1, 0.5))
        assert charged.seconds_per_byte / free.seconds_per_byte == pytest.approx(expected)


def test_the_copy_engine_takes_no_less_than_its_calls_of_the_driver():
    run = simulation(topocomm.plan(PAIR, "direct"), Costs(driver_call_seconds=1e-6), Staging.COPY)
    assert run.seconds(1024, 8) == pytest.approx(run.driver_calls.most(8) * 1e-6)
    assert run.driver_calls.most(8) > run.driver_calls.most(4) + 4 * 2
