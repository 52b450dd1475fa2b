import json
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

import topocomm
from tests.support.commands import command, succeeded
from tests.support.values import COLLECTIVES

pytestmark = pytest.mark.usefixtures("empty_cache")
HOST = ("--device", "cpu", "-g", "3")


def test_the_choices_are_printed_stored_drawn_and_used(tmp_path):
    process = command("tune", *HOST, "-e", "64K", "--budget", "3", "--plot", tmp_path / "t.svg")
    assert "Measured on host memory: 3 ranks in one process" in succeeded(process)
    assert "Over ps" in process.stdout
    assert "%" in process.stderr
    assert len(ElementTree.parse(tmp_path / "t.svg").findall(".//{*}polyline")) >= 3
    shown = json.loads(succeeded(command("tune", *HOST, "--show", "-b", "64K", "-e", "256K", "--json")))
    assert (shown["format"], shown["version"], shown["partial"]) == ("topocomm.tuning", 3, [])
    assert [each["origin"] for each in shown["explanations"]] == ["measured", "measured", "modelled"]
    chosen = shown["rows"][-1]["candidates"][0]
    assert chosen["wrong"] == 0
    with topocomm.Communicator(["cpu"] * 3) as comm:
        assert (
            comm.explain(65536).to_dict()["choice"].items()
            >= {"algorithm": chosen["algorithm"], "time_us": chosen["time_us"]}.items()
        )


@pytest.mark.full
def test_every_collective_is_tuned_across_processes():
    tune = (sys.executable, "-m", "topocomm", "tune", "--device", "cpu", "--collective", "all", "-e", "1K", "--json")
    stored = json.loads(succeeded(command("launch", "-n", "2", "--", *tune, "--budget", "8", timeout=100)))
    assert sorted(row["collective"] for row in stored["rows"]) == sorted(COLLECTIVES)
    assert stored["key"]["processes"] == 2


@pytest.mark.full
@pytest.mark.parametrize(
    ("faults", "family"),
    [
        (["slow:nccl:3"], ("packing", "kl", "backtrack")),
        (["slow:nccl:0.02"], ("nccl",)),
        (["slow:nvlink:100"], ("ps",)),
    ],
    ids=["trees", "nccl", "ps"],
)
def test_it_follows_speeds_that_the_topology_does_not_show(faults, family):
    flags = ["--timed", *(word for each in faults for word in ("--fault", each))]
    arguments = ("--gpus", "0,1,2,4", "-b", "512K", "-e", "512K", "--budget", "1", "--json")
    stored = json.loads(
        succeeded(command("tune", *arguments, machine="dgx1-v100", flags=flags, env={"TOPOCOMM_PROBE": "0"}))
    )
    candidates = stored["rows"][0]["candidates"]
    assert candidates[0]["algorithm"] in family, candidates
    assert candidates[0]["time_us"] < 1.03 * min(each["time_us"] for each in candidates)


@pytest.mark.full
def test_a_candidate_that_is_wrong_fails_the_run_and_is_not_chosen():
    flags = ["--timed", "--fault", "corrupt:0-1"]
    arguments = ("-g", "2", "-b", "64K", "-e", "64K", "--budget", "2", "--json")
    process = command("tune", *arguments, machine="dgx1-v100", flags=flags, env={"TOPOCOMM_PROBE": "0"})
    chosen, *others = json.loads(process.stdout)["rows"][0]["candidates"]
    assert (process.returncode, chosen["wrong"]) == (1, 0)
    assert any(each["wrong"] for each in others)


@pytest.mark.parametrize(("how", "status"), [(signal.SIGTERM, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_run_keeps_what_it_has(empty_cache, how, status):
    def stored():
        return [json.loads(each.read_text()) for each in empty_cache.glob("tuning-*.json")]

    with subprocess.Popen(
        [sys.executable, "-m", "topocomm", "tune", *HOST], stdout=subprocess.PIPE, text=True
    ) as process:
        deadline = time.monotonic() + 60
        while not any(each["rows"] for each in stored()) and time.monotonic() < deadline:
            time.sleep(0.01)
        process.send_signal(how)
        printed = process.communicate(timeout=60)[0]
    assert (process.returncode, stored()[0]["partial"]) == (status, ["all_reduce"])
    assert ("Partial" in printed) == (how == signal.SIGTERM)
    shown = succeeded(command("tune", *HOST, "--show", "-e", "1K"))
    assert ("did not finish" in shown, shown.splitlines()[1].split()[:2]) == (True, ["Collective", "Sizes"])


def test_a_budget_that_is_too_small_gives_a_partial_result():
    assert "Partial" in succeeded(command("tune", *HOST, "--budget", "0.001"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--budget", "0"), "positive number"),
        (("--collective", "sum"), "not available"),
        (("-g", "1"), "nothing to tune"),
        (("--plot", "/no/such/folder/t.svg"), "Cannot write"),
        (("-e", "64T"), "do not fit"),
    ],
)
def test_bad_flags_exit_2_with_the_cause(flags, message):
    process = command("tune", "--device", "cpu", *flags)
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr


def test_it_does_not_start_if_the_results_would_be_lost(empty_cache):
    empty_cache.touch()
    process = command("tune", *HOST)
    assert process.returncode == 2
    assert "TOPOCOMM_CACHE_DIR" in process.stderr
