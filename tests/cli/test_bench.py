import json
import sys

import pytest

from tests.support.commands import command, succeeded
from tests.support.values import COLLECTIVES

QUICK = ("-n", "1", "-w", "0")


def test_the_table_has_nccl_tests_columns_and_says_that_it_is_not_of_gpus(tmp_path):
    path = tmp_path / "result.json"
    sizes = ("-b", "8", "-e", "1M", "-f", "32")
    text = succeeded(command("bench", "--device", "cpu", "--topology", "dgx1-v100", *sizes, "-J", path, *QUICK))
    rows = [line.split() for line in text.splitlines() if not line.startswith("#")]
    assert [row[:5] for row in rows] == [[str(n), str(n // 4), "float", "sum", "-1"] for n in (8, 256, 8192, 262144)]
    assert "not those of GPUs" in text
    assert "Out of bounds values : 0 OK" in text

    document = json.loads(path.read_text())
    assert (document["format"], document["version"], document["origin"]) == ("topocomm.bench", 1, "measured")
    assert document["devices"] == ["cpu"] * 8
    for row in document["rows"]:
        assert row["wrong"] == 0
        assert row["algbw_gb_per_s"] == pytest.approx(row["bytes"] / row["time_us"] / 1e3)
        assert row["busbw_gb_per_s"] == pytest.approx(row["algbw_gb_per_s"] * 14 / 8)


@pytest.mark.parametrize("collective", ["all_reduce", "reduce", "broadcast"])
def test_every_type_and_op_passes_its_own_check(collective):
    flags = ("--collective", collective, "-d", "all", "-o", "all", "-b", "4K", "-e", "4K", "-g", "7", "--json")
    document = json.loads(succeeded(command("bench", "--device", "cpu", "--topology", "dgx1-v100", *flags, *QUICK)))
    assert len({row["type"] for row in document["rows"]}) == 15
    assert {row["wrong"] for row in document["rows"]} == {0}


def test_gpus_are_chosen_by_nvidia_smis_index_whatever_cudas_order():
    flags = ("--gpus", "0,1,2,4", "-b", "8", "-e", "64K", "-f", "64", *QUICK)
    text = succeeded(command("bench", *flags, machine="dgx1-v100", flags=["--shuffle"]))
    assert [line.split("[")[1][5:7] for line in text.splitlines() if "Rank" in line] == ["06", "07", "0A", "85"]
    assert "0 OK" in text


@pytest.mark.parametrize("engine", ["copy", "fused"])
@pytest.mark.usefixtures("one_engine")
def test_a_wrong_value_fails_the_run(engine):
    flags = ("-g", "2", "-b", "4K", "-e", "4K", "--algorithm", "kl", "--engine", engine, *QUICK)
    process = command("bench", *flags, machine="dgx1-v100", flags=["--fault", "corrupt:0-1"])
    assert process.returncode == 1
    assert "FAILED" in process.stdout


def test_without_gpus_it_runs_a_dgx_plan_on_the_host_and_says_so():
    process = command("bench", "-e", "1K", *QUICK, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "8 ranks in one process with the plan for dgx1-v100" in succeeded(process)
    assert "no GPU was found" in process.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("-b", "lots"), "is not a size"),
        (("-b", "2M", "-e", "1M"), "more than -e"),
        (("-e", "64T"), "do not fit"),
        (("-d", "int32", "-o", "avg"), "average of int32"),
        (("--gpus", "0,9"), "has no GPU 9"),
        (("-J", "/no/such/folder/out.json"), "Cannot write"),
    ],
)
def test_bad_flags_exit_2_with_the_cause(flags, message):
    process = command("bench", "--device", "cpu", *flags)
    assert (process.returncode, process.stdout) == (2, "")
    assert message in process.stderr


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_every_collective_is_timed_and_checked(collective):
    flags = ("--device", "cpu", "-g", "3", "-b", "0", "-e", "300K", "-f", "40", "-r", "1", "--json", *QUICK)
    rows = json.loads(succeeded(command("bench", "--collective", collective, *flags)))["rows"]
    assert [row["wrong"] for row in rows] == [0] * 5


@pytest.mark.parametrize(
    ("device", "machine"), [("cpu", None), pytest.param("cuda", "bridged-pairs", marks=pytest.mark.full)]
)
def test_under_a_launcher_rank_0_prints_for_all(device, machine):
    bench = (sys.executable, "-m", "topocomm", "bench", "--device", device, "-b", "12K", "-e", "12K", "--json", *QUICK)
    document = json.loads(
        succeeded(command("launch", "-n", "3", "--", *bench, "--collective", "all_gather", machine=machine))
    )
    assert (len(document["devices"]), document["processes"]) == (3, 3)
    assert [(row["bytes"], row["wrong"]) for row in document["rows"]] == [(12288, 0)]


@pytest.mark.full
def test_algorithms_stand_side_by_side_and_nccls_rows_are_only_nccls():
    flags = ("-g", "2", "-b", "4K", "-e", "4K", "--algorithm", "tree,nccl,ps", "--engine", "copy", "-o", "all", *QUICK)
    text = succeeded(command("bench", *flags, machine="dgx1-v100"))
    rows = [line.split() for line in text.splitlines() if not line.startswith("#")]
    assert [row[3] for row in rows if row[-1] == "nccl"] == ["sum", "avg", "prod"]
    assert sum("1.00x" in line for line in text.splitlines()) == 5
    process = command("bench", "--device", "cpu", "--algorithm", "nccl")
    assert (process.returncode, "NCCL cannot be timed" in process.stderr) == (2, True)


@pytest.mark.parametrize(("bucket", "calls"), [("25M", 5), ("0", 161)])
def test_a_models_gradients_are_replayed(bucket, calls):
    flags = ("--device", "cpu", "-g", "2", "--algorithm", "direct,ps", "--bucket", bucket, "--json", *QUICK)
    rows = json.loads(succeeded(command("bench", "--model", "ResNet-50", *flags)))["rows"]
    assert [(row["bytes"], row["calls"], row["wrong"]) for row in rows] == [(4 * 25_557_032, calls, 0)] * 2
