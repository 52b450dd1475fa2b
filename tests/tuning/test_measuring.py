"""Measuring at a job's start, on virtual GPUs that keep time."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
import pytest

import topocomm
from tests.support.cases import placed
from tests.support.commands import command, succeeded
from tests.support.gpus import nccl_calls, to_gpus
from tests.support.health import watch_children
from tests.support.ranks import Job, alone, on_ranks, rank
from tests.support.values import assert_results, noise, whole_numbers
from topocomm.collectives import Collective
from topocomm.config import cache_folder
from topocomm.health import other_users
from topocomm.polling import poll
from topocomm.topology.readers import nvml
from topocomm.tuning import agenda
from topocomm.tuning.candidates import Subject

pytestmark = pytest.mark.usefixtures("empty_cache")
# No test waits for so long: each asks for a few small sizes only.
AMPLE = {"TOPOCOMM_TUNE_BUDGET": "300"}
UNPROBED = AMPLE | {"TOPOCOMM_PROBE": "0", "NCCL_MIN_NCHANNELS": "2"}
FAST = ["--fault", "slow:nccl:0.05", "--fault", "latency:nccl:1"]
SLOW = ["--fault", "slow:nccl:30", "--fault", "latency:nccl:500"]
MACHINES = ["bridged-pairs", "dgx1-v100", "gh200", "hgx-h100", "pcie-10", "pcie-no-p2p", "power9"]
TABLE_COPY_MICROSECONDS = 3.1
CHILD = "topocomm.setup.measuring_child"


def ask_for(*sizes):
    agenda.OF_A_JOB = agenda.Agenda([Subject(Collective.ALL_REDUCE, each) for each in sizes], bisects=True)


def first_call(comm, nbytes, is_captured):
    """Its virtual microseconds, and whether NCCL has made it."""
    import cupy

    inputs, stream = whole_numbers(comm.size, nbytes // 4, seed=nbytes), cupy.cuda.Stream(non_blocking=True)
    array, before = placed(comm, inputs[comm.rank]), nccl_calls()
    cupy.cuda.Device().synchronize()
    if is_captured:
        stream.begin_capture()
        comm.all_reduce(array, stream=stream)
        graph = stream.end_capture()
        cupy.cuda.Device().synchronize()
    comm.barrier()
    start = stream.record(cupy.cuda.Event())
    graph.launch(stream) if is_captured else comm.all_reduce(array, stream=stream)
    (end := stream.record(cupy.cuda.Event())).synchronize()
    assert_results([array], [sum(inputs)])
    return comm.all_reduce(cupy.cuda.get_elapsed_time(start, end) * 1e3, "max"), nccl_calls() > before


def first_calls(measured, called, *options):
    import cupy

    cupy.cuda.Device(rank()).use()
    ask_for(*measured)
    found = []
    for given in options:
        for is_captured in (False, True):
            with topocomm.init(timeout=100, **given) as comm:
                found.append([first_call(comm, each, is_captured) for each in called])
    return found


@pytest.mark.parametrize(
    ("faults", "by_nccl"), [(FAST, [True] * 3), (SLOW, [False, False, True])], ids=["fast", "slow"]
)
def test_the_first_call_takes_the_path_that_was_faster_and_else_nccl(faults, by_nccl):
    sizes = [64 << 10, 256 << 10], [64 << 10, 128 << 10, 512 << 10]
    outcome = on_ranks(first_calls, 2, *sizes, {}, machine="pcie-no-p2p", flags=["--timed", *faults], env=UNPROBED)
    assert [[is_nccl for _, is_nccl in each] for each in outcome[0]] == [by_nccl] * 2
    assert outcome.stderr.count("Measuring 2 GPUs against NCCL") == 1


@pytest.mark.full
@pytest.mark.parametrize("faults", [FAST, [], SLOW], ids=["fast", "usual", "slow"])
@pytest.mark.parametrize("machine", MACHINES)
def test_on_every_machine_the_first_call_is_within_5_percent_of_the_faster_path(machine, faults):
    """A program's table is copied to the GPU once, ahead of its first eager call. That is allowed for only there."""
    sizes = [1 << 10, 16 << 10, 1 << 20], [1 << 10, 4 << 10, 16 << 10, 128 << 10, 1 << 20] * 2
    options, ranks = ({}, {"algorithm": "nccl"}, {"engine": "fused"}), 2 if machine == "gh200" else 3
    found = on_ranks(first_calls, ranks, *sizes, *options, machine=machine, flags=["--timed", *faults], env=UNPROBED)
    # By option, eager or captured, first or second call, and size.
    times, by_nccl = np.moveaxis(np.array(found[0]).reshape(3, 2, 2, -1, 2), -1, 0)
    auto, faster = times[0], np.minimum(*times[1:])
    print(f"RATIO {machine} {faults}: {(auto / faster).max(axis=(0, 2)).round(3)}")
    assert (by_nccl[0, :, 0] == by_nccl[0, :, 1]).all()
    auto[0, 0] -= TABLE_COPY_MICROSECONDS * (1 - by_nccl[0, 0, 0])
    assert (auto <= 1.05 * faster).all(), times


def summing(sizes):
    """The children that it has started, and the bits of a sum that depend on the order of adding."""
    ask_for(*sizes)
    children = watch_children()
    with topocomm.init(timeout=100) as comm:
        total = comm.all_reduce(placed(comm, noise(comm.size, 4096)[comm.rank]))
        return children.count(CHILD), total.get().tobytes().hex(), comm.explain(16 << 10).to_dict()


def three_jobs():
    return [Job(summing, 3, sizes).results()[0] for sizes in ([16 << 10], [16 << 10], [16 << 10, 1 << 10])]


@pytest.mark.full
def test_a_later_job_measures_only_what_is_missing_and_gives_the_same_bits(empty_cache):
    first, second, third = alone(three_jobs, machine="dgx1-v100", flags=["--timed"], env=UNPROBED)
    assert [each[0] for each in (first, second, third)] == [1, 0, 1]
    assert first[1:] == second[1:] == third[1:]
    assert {first[2][name]["origin"] for name in ("topocomm", "nccl", "nccl_tuned")} == {"measured"}
    assert first[2]["choice"]["wrong"] == 0 < first[2]["choice"]["graph_time_us"]
    (document,) = (json.loads(each.read_text()) for each in empty_cache.glob("tuning-*"))
    assert "boot" not in json.dumps(document["key"])


def with_subgroups():
    from topocomm.setup import measuring

    del os.environ["TOPOCOMM_TUNE_BUDGET"]
    children = watch_children()
    with topocomm.init(timeout=100) as comm:
        started = children.count(CHILD)
        for number in range(8):
            if part := comm.split(None if comm.rank == number % 3 else 0):
                inputs = whole_numbers(2, 1000, seed=number)
                assert_results([part.all_reduce(placed(part, inputs[part.rank]))], [sum(inputs)])
                part.close()
    return started, children.count(CHILD), measuring._spent_seconds >= 8


@pytest.mark.full
def test_with_default_settings_all_the_groups_of_a_job_share_one_budget():
    outcome = on_ranks(with_subgroups, 3, machine="dgx1-v100", flags=["--timed"])
    assert all(is_spent and 1 <= started <= in_all <= started + 1 for started, in_all, is_spent in outcome), outcome
    assert "for up to 10 s" in outcome.stderr


def with_the_users_nccl(sizes):
    """The settings, and whether the program's own NCCL adds correctly."""
    import cupy

    ask_for(*sizes)
    with topocomm.init(timeout=100) as comm, cupy.cuda.Device(comm.ordinal):
        from cupy.cuda import nccl

        inputs = whole_numbers(comm.size, 1 << 14)
        assert_results([comm.all_reduce(placed(comm, inputs[comm.rank]))], [sum(inputs)])
        identity = comm.broadcast(cupy.frombuffer(nccl.get_unique_id(), np.uint8)).get().tobytes()
        own, array = nccl.NcclCommunicator(comm.size, identity, comm.rank), placed(comm, inputs[comm.rank])
        own.allReduce(array.data.ptr, array.data.ptr, array.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, 0)
        is_right = bool((array.get() == sum(inputs)).all())
        comm.barrier()
        return os.environ.get("NCCL_P2P_LEVEL"), is_right, comm.explain(256 << 10).to_dict()


def then_the_exports(sizes):
    found = Job(with_the_users_nccl, 3, sizes).results()[0]
    return found, subprocess.check_output([sys.executable, "-m", "topocomm", "env", "--nccl-only"], text=True)


def exports_of(level):
    return f"export NCCL_P2P_LEVEL={level}\nexport NCCL_SET_BY_TOPOCOMM=NCCL_P2P_LEVEL={level}\n"


def and_again_with_the_exports(sizes):
    first = then_the_exports(sizes)
    os.environ.update(line.removeprefix("export ").split("=", 1) for line in first[1].splitlines())
    os.environ["TOPOCOMM_TUNE_BUDGET"] = "0"
    return first, then_the_exports(sizes)


@pytest.fixture
def pcie():
    """Two GPUs behind a switch, and a third on another root port."""
    return {"machine": "pcie-10", "env": AMPLE | {"CUDA_VISIBLE_DEVICES": "0,1,9", "NCCL_MIN_NCHANNELS": "2"}}


@pytest.mark.full
def test_over_sound_links_nccl_gets_peer_access_everywhere_and_the_gain_is_reported(pcie):
    outcome = on_ranks(and_again_with_the_exports, 0, [256 << 10], flags=["--timed"], **pcie)
    first, again = outcome[0]
    assert first == again
    (level, is_right, explained), exports = first
    assert (level, is_right, exports) == ("SYS", True, exports_of("SYS"))
    assert explained["nccl"]["time_us"] > 1.05 * explained["nccl_tuned"]["time_us"]
    assert outcome.stderr.count("With NCCL_P2P_LEVEL=SYS, NCCL is") == 3


@pytest.mark.parametrize(("link", "level"), [("0-9", "PXB"), ("0-1", "NVL")])
def test_a_link_that_drops_data_is_kept_from_nccl(pcie, link, level):
    faults = ["--fault", f"drop:{link}", "--fault", f"drop:{link[::-1]}"]
    (found, is_right, explained), exports = alone(then_the_exports, [], flags=faults, **pcie)
    assert (found, is_right, exports) == (level, True, exports_of(level))
    assert explained["choice"]["name"] == f"nccl, NCCL_P2P_LEVEL={level}"


@pytest.mark.parametrize("given", ["NCCL_P2P_DISABLE=2", pytest.param("NCCL_P2P_LEVEL=loc", marks=pytest.mark.full)])
@pytest.mark.full
def test_a_value_that_nccl_ignores_is_named_and_does_not_leave_a_failed_link_open(pcie, given):
    pcie["env"] |= dict([given.split("=")])
    outcome = on_ranks(then_the_exports, 0, [], flags=["--fault", "drop:0-1", "--fault", "drop:1-0"], **pcie)
    (level, is_right, _), exports = outcome[0]
    assert (level, is_right, exports) == ("NVL", True, exports_of("NVL"))
    assert outcome.stderr.count("NCCL ignores " + given.replace("=", "='") + "'") == 2


@pytest.mark.full
def test_exports_that_would_use_a_link_that_has_failed_since_get_a_warning(pcie):
    pcie["env"] |= {"NCCL_P2P_LEVEL": "SYS", "NCCL_SET_BY_TOPOCOMM": "NCCL_P2P_LEVEL=SYS"}
    outcome = on_ranks(then_the_exports, 0, [], flags=["--fault", "corrupt:0-9", "--fault", "corrupt:9-0"], **pcie)
    (_, _, explained), exports = outcome[0]
    assert (explained["nccl"], exports) == (None, exports_of("PXB"))
    assert "With NCCL_P2P_LEVEL=SYS, NCCL would use a link that has failed" in outcome.stderr


def with_a_variable_in_one_rank():
    if rank():
        os.environ["NCCL_ALGO"] = "Tree"
    return summing([16 << 10])


def test_times_with_one_ranks_own_variable_do_not_serve_jobs_without_it(empty_cache):
    on_ranks(with_a_variable_in_one_rank, 2, machine="bridged-pairs", flags=["--timed"], env=UNPROBED)
    (document,) = (json.loads(each.read_text()) for each in empty_cache.glob("tuning-*"))
    assert [each.get("NCCL_ALGO") for each in document["key"]["nccl_variables"]] == [None, "Tree"]


@pytest.mark.full
def test_the_users_own_level_wins_with_a_warning_and_topocomms_calls_stay_right(pcie):
    pcie["env"] |= {"NCCL_P2P_LEVEL": "SYS"}
    faults = ["--fault", "corrupt:0-9", "--fault", "corrupt:9-0"]
    outcome = on_ranks(then_the_exports, 0, [], flags=faults, **pcie)
    (level, is_right, explained), exports = outcome[0]
    assert (level, is_right, exports, explained["nccl"]) == ("SYS", False, "", None)
    assert outcome.stderr.count("With NCCL_P2P_LEVEL=SYS, NCCL would use a link that has failed") == 2


def after_the_users_nccl():
    from cupy.cuda import nccl

    ask_for()
    nccl.NcclCommunicator.initAll([0, 1, 2])
    with topocomm.Communicator() as comm:
        inputs = whole_numbers(3, 1 << 14)
        assert_results(comm.all_reduce(to_gpus(inputs, range(3))), [sum(inputs)] * 3)
        return comm.explain(1 << 16).to_dict()["notes"]


def test_nccl_is_not_used_if_it_had_read_its_variables_before_a_link_was_found_to_fail(pcie):
    (note,) = alone(after_the_users_nccl, flags=["--fault", "corrupt:0-1"], **pcie)
    assert "had started it before" in note


def in_one_process(sizes=(16 << 10,)):
    ask_for(*sizes)
    children = watch_children()
    with topocomm.Communicator([0, 1]) as comm:
        return children.count(CHILD), comm.explain(16 << 10).to_dict()["choice"]["name"]


def beside_another_job(comes_late):
    def other_job():
        import cupy

        assert poll(lambda: not comes_late or measuring_children(), 100)
        if comes_late:
            time.sleep(0.3)
        array = cupy.zeros(4)
        while True:
            array.data.memset_async(0, 4)
            cupy.cuda.Device().synchronize()
            (cache_folder() / "working").touch()
            time.sleep(0.02)

    cache_folder().mkdir(exist_ok=True)
    other = Job(other_job, 1)
    assert poll(lambda: comes_late or (cache_folder() / "working").exists(), 100)
    try:
        return Job(in_one_process, 1, [64 << 10, 16 << 10]).results()[0]
    finally:
        os.kill(other.pids[0], signal.SIGKILL)


@pytest.mark.parametrize("comes_late", [False, True])
def test_nothing_is_kept_that_was_timed_while_others_used_the_gpus(empty_cache, comes_late):
    env = UNPROBED | {"CUDA_VISIBLE_DEVICES": "0,1"}
    outcome = on_ranks(beside_another_job, 0, comes_late, machine="bridged-pairs", flags=["--timed", *SLOW], env=env)
    assert (outcome[0], list(empty_cache.glob("tuning-*"))) == ([int(comes_late), "nccl"], [])
    assert "other processes are using these GPUs" in outcome.stderr


@pytest.mark.parametrize(
    ("samples", "have_worked"),
    [
        ([(7, 100), (3, 4)], False),
        ([(7, 2), (3, 100)], True),
        # In a container, NVML gives our child another id.
        ([(5007, 100), (3, 4)], False),
        ([(5007, 100), (3, 100)], True),
    ],
)
def test_another_process_is_seen_though_our_child_is_nearly_idle(monkeypatch, samples, have_worked):
    monkeypatch.setattr(nvml, "handles_of", nullcontext)
    monkeypatch.setattr(nvml, "utilization_by_process", lambda handle, since: samples)
    assert other_users.have_worked(["a GPU"], 0, {7, 8}, 1) == have_worked


def measuring_children():
    """Those that have this test's cache."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            is_ours = os.environ["TOPOCOMM_CACHE_DIR"].encode() in (folder / "environ").read_bytes()
            found += [int(folder.name)] * (is_ours and CHILD.encode() in (folder / "cmdline").read_bytes())
    return found


def interrupted(how, victim):
    def job():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            return in_one_process([1 << power for power in range(10, 22)])

    running = Job(job, 1)
    assert poll(lambda: list(cache_folder().glob("tuning-*")), 200)
    os.kill(running.pids[0] if victim == "job" else measuring_children()[0], how)
    if victim == "child":
        # The job may try once more, for NCCL's other settings.
        poll(lambda: not measuring_children(), 100)
    (result,) = running.results()
    assert poll(lambda: not measuring_children(), 100)
    return result


@pytest.mark.parametrize(
    ("how", "victim"), [(signal.SIGINT, "job"), (signal.SIGKILL, "job"), (signal.SIGKILL, "child")]
)
def test_a_kill_or_ctrl_c_leaves_no_process_and_a_whole_file_and_a_dead_child_fails_no_job(empty_cache, how, victim):
    result = alone(interrupted, how, victim, machine="bridged-pairs", flags=["--timed"], env=UNPROBED)
    assert (result is None) == (victim == "job")
    assert [bool(json.loads(each.read_text())["rows"]) for each in empty_cache.glob("tuning-*")] == [True]


def with_children_that_cannot_start():
    sys.executable = "/bin/false"
    return [Job(in_one_process, 1).results()[0] for _ in range(3)]


def test_a_measurement_that_keeps_failing_is_given_up():
    outcome = on_ranks(with_children_that_cannot_start, 0, machine="bridged-pairs", env=UNPROBED)
    assert outcome[0] == [[1, "nccl"], [1, "nccl"], [0, "nccl"]]
    assert outcome.stderr.count("What has not been measured goes to NCCL") == 2


@pytest.mark.full
def test_tune_tries_the_channel_counts_and_plan_shows_the_three_times(pcie):
    del pcie["env"]["NCCL_MIN_NCHANNELS"]
    pcie |= {"flags": ["--timed"]}
    printed = succeeded(command("tune", "-b", "16K", "-e", "16K", "--budget", "300", "--json", **pcie))
    tried = {each["variant"] for each in json.loads(printed)["rows"][0]["candidates"] if each["engine"] == "nccl"}
    assert len(tried) == 4
    (verdict, *_) = json.loads(succeeded(command("plan", "--json", **pcie)))["verdict"]
    assert [verdict[name]["origin"] for name in ("topocomm", "nccl", "nccl_tuned")] == ["measured"] * 3
