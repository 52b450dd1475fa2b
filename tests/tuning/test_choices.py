import json
import os
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import topocomm
from tests.support.measurements import entry_of, row, store
from tests.support.ranks import Job, alone, on_ranks, rank
from tests.support.values import assert_results, whole_numbers
from topocomm.collectives import Collective
from topocomm.runtime.executor import FUSED, HOST
from topocomm.schedule.placement import Placement
from topocomm.schedule.staging import Staging
from topocomm.tuning import agenda, statistics
from topocomm.tuning.candidates import NCCL, Candidate, Subject
from topocomm.tuning.programs import Programs
from topocomm.tuning.results import BY_JOB, Results, Timing
from topocomm.tuning.selector import Paths, Selector

pytestmark = pytest.mark.usefixtures("empty_cache")
RING, SERVER = Candidate("ring", "", HOST), Candidate("ps", "on one GPU", HOST)
ONE, TWO = Candidate("direct", "one-shot", FUSED), Candidate("direct", "two-shot", FUSED)
PATHS = Paths((FUSED,), None)


def on_host(ranks=3, **options):
    return topocomm.Communicator(["cpu"] * ranks, **options)


def choice(nbytes, **options):
    with on_host(**options) as comm:
        inputs = whole_numbers(comm.size, nbytes // 4)
        assert_results(comm.all_reduce([each.copy() for each in inputs]), [sum(inputs)] * comm.size)
        return comm.explain(nbytes).to_dict()


def test_stored_measurements_serve_their_own_set_up_only():
    store(on_host(), row(4096, RING))
    assert [choice(4096)[key] for key in ("origin", "overrides")] == ["measured", []]
    assert [choice(nbytes)["choice"]["name"] for nbytes in (2048, 4096, 8192, 1 << 15)] == ["ring"] * 3 + [
        "direct, one-shot"
    ]
    others = (
        {"ranks": 4},
        {"deterministic": True},
        {"topology": topocomm.Topology.load("dgx1-v100").select([0, 1, 2])},
    )
    assert [choice(4096, **each)["origin"] for each in others] == ["modelled"] * 3


def test_an_override_wins_and_is_shown(monkeypatch):
    store(on_host(), row(4096, RING))
    monkeypatch.setenv("TOPOCOMM_ALGORITHM", "ps")
    found = choice(4096)
    assert (found["choice"]["algorithm"], found["overrides"]) == ("ps", ["TOPOCOMM_ALGORITHM=ps is in force."])
    assert [each["time_us"] for each in found["candidates"] if each["name"] == "ring"] == [1]


def test_candidates_that_were_wrong_or_are_unknown_are_passed_over():
    unknown = [Candidate("butterfly", "", HOST), Candidate("ring", "of a later release", HOST), NCCL]
    stored = row(4096, *unknown, RING, SERVER)
    store(
        on_host(),
        stored._replace(timings=tuple(each._replace(wrong=7 * (each.candidate == RING)) for each in stored.timings)),
    )
    assert choice(4096)["choice"]["name"] == "ps, on one GPU"


def test_a_jobs_timing_never_replaces_a_full_one_nor_speaks_for_other_sizes():
    results = (
        Results([row(4096, RING)]).with_row(row(4096, SERVER, by=BY_JOB)).with_row(row(1 << 16, SERVER, by=BY_JOB))
    )
    found = [results.find(Subject(Collective.ALL_REDUCE, nbytes)) for nbytes in (4096, 1 << 16, 1 << 17)]
    assert [each and each.timings[0].candidate for each in found] == [RING, SERVER, None]


def test_a_stored_chunk_size_and_a_partial_run_are_read():
    entry = entry_of(on_host())
    timing = {
        "algorithm": "ring",
        "variant": None,
        "engine": "host",
        "chunk_bytes": 2048,
        "time_us": 2.5,
        "rounds": 9,
        "wrong": 0,
    }
    rows = [{"collective": "all_reduce", "bytes": 4096, "by": "tune", "candidates": [timing]}]
    head = {"format": "topocomm.tuning", "version": 1, "origin": "measured", "topocomm": "0.0.1", "key": entry.key}
    entry.path.parent.mkdir(exist_ok=True)
    entry.path.write_text(json.dumps({**head, "partial": ["reduce"], "rows": rows}))
    timing |= {"protocol": None, "blocks": None, "wire": "exact", "graph_time_us": None}
    assert entry.read().to_dict() == {"partial": ["reduce"], "fruitless": [], "rows": [rows[0] | {"host_us": None}]}
    assert choice(4096)["choice"]["name"] == "ring, pieces of 2 KiB"


@given(st.data())
def test_no_damage_to_the_file_stops_a_job(data):
    comm = on_host(2)
    entry_of(comm).path.unlink(missing_ok=True)
    store(comm, row(4096, RING._replace(piece_bytes=1024), SERVER))
    text = entry_of(comm).path.read_bytes()
    start = data.draw(st.integers(0, len(text)))
    filler = data.draw(st.sampled_from([b"", b"\0" * 9, b"\xff", b"-", b"null", b"1e999", b"9" * 30, b"[]", b'"']))
    entry_of(comm).path.write_bytes(text[:start] + filler + text[start + data.draw(st.sampled_from([0, 1, 4, 9999])) :])
    assert choice(4096, ranks=2)["bytes"] == 4096


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink(path, path)])
def test_nor_does_something_else_in_its_place(empty_cache, make, caplog):
    empty_cache.mkdir()
    make(entry_of(on_host()).path)
    assert choice(4096)["origin"] == "modelled"
    assert "is ignored" in caplog.text


def test_a_later_releases_file_is_left_alone():
    comm = on_host()
    store(comm, row(4096, RING))
    path = entry_of(comm).path
    path.write_text(text := path.read_text().replace('"version": 3', '"version": 4'))
    assert "later release" in store(on_host(), row(8192, RING))
    assert path.read_text() == text


def writing():
    comm = on_host()
    for index in range(10):
        assert store(comm, row(1 + 10 * rank() + index, RING)) is None
        assert entry_of(comm).read() is not None
    return True


def test_writers_at_the_same_time_lose_nothing(empty_cache):
    on_ranks(writing, 4)
    assert len(entry_of(on_host()).read().rows) == 40
    assert not list(empty_cache.glob(".*"))


def with_own_cache(stored):
    os.environ["TOPOCOMM_CACHE_DIR"] += str(rank() if stored is None else stored[0])
    with topocomm.init("cpu") as comm:
        if stored and comm.rank == 0:
            store(comm, row(4096, Candidate(*stored[1])))
        inputs = whole_numbers(comm.size, 1024)
        assert_results([comm.all_reduce(inputs[comm.rank].copy())], [sum(inputs)])
        return comm.explain(4096).to_dict()["choice"]["name"]


def with_different_caches():
    for stored in enumerate([RING, SERVER]):
        Job(with_own_cache, 3, stored).results()
    return Job(with_own_cache, 3, None).results()


def test_ranks_with_different_caches_agree():
    assert alone(with_different_caches) == ["ring"] * 3


def noisy(seed, factor, rounds=21):
    chooser = random.Random(seed)
    # The machine's own slow spells are far larger than the differences.
    spells = random.Random(1)
    return {number: factor * spells.uniform(1, 3) * chooser.lognormvariate(0, 0.03) for number in range(rounds)}


def test_noise_does_not_flip_a_choice_but_a_real_gain_does():
    def winners(factor):
        return {
            statistics.choice({RING: noisy(seed, 1), SERVER: noisy(-seed - 9999, factor)}, [RING])
            for seed in range(2, 100)
        }

    assert (winners(1), winners(0.9)) == ({RING}, {SERVER})


def test_poor_candidates_drop_out_early_but_not_for_one_bad_round():
    rounds = {RING: {0: 1, 1: 1, 2: 1}, SERVER: {0: 1, 1: 1.1, 2: 9}, NCCL: {0: 1.3, 1: 1.3, 2: 1.3}}
    assert statistics.still_in(rounds, list(rounds)) == [RING, SERVER]


def choices_with(*rows, sizes, is_captured=False):
    machine = topocomm.Topology.load("dgx1-v100").select([0, 1])
    selector = Selector(
        Programs(Placement(machine, machine.gpus), False, Staging.PUSH), {}, PATHS, "auto", Results(rows)
    )
    return [selector.choose_for_sum(Subject(Collective.ALL_REDUCE, each), is_captured).candidate for each in sizes]


def test_a_call_is_taken_only_where_it_was_faster_at_its_size_or_on_both_sides():
    rows = [row(1 << 12, ONE, NCCL, TWO), row(1 << 16, ONE, TWO, NCCL), row(1 << 20, TWO, NCCL, ONE)]
    rows += [row(1 << 24, NCCL, TWO), row(1 << 26, TWO, NCCL)]
    expected = [NCCL, ONE, ONE, ONE, TWO, TWO, NCCL, NCCL, TWO, NCCL]
    assert choices_with(*rows, sizes=[1 << power for power in range(10, 30, 2)]) == expected
    assert choices_with(sizes=[1 << 12]) == choices_with(row(1 << 12, ONE), sizes=[1 << 12]) == [NCCL]


@pytest.mark.parametrize(
    ("own", "queued", "captured"),
    [
        ({"seconds": 1.96e-6}, NCCL, ONE),
        ({"graph_seconds": 1e-6}, ONE, NCCL),
        ({"graph_seconds": None}, ONE, NCCL),
        ({"wrong": None}, NCCL, NCCL),
        ({"wrong": 1}, NCCL, NCCL),
    ],
)
def test_nccl_keeps_a_near_tie_a_graph_that_it_wins_and_all_that_was_not_checked(own, queued, captured):
    timings = Timing(ONE, 1e-6, 3, 0, 0.5e-6)._replace(**own), Timing(NCCL, 2e-6, 3, 0, 1e-6)
    measured = row(4096)._replace(timings=timings)
    assert [choices_with(measured, sizes=[4096], is_captured=each)[0] for each in (False, True)] == [queued, captured]


def test_a_job_measures_the_key_sizes_first_and_then_between_choices_that_differ():
    def missing(*rows, seconds=1):
        found = agenda.OF_A_JOB.missing(Results(rows), NCCL, seconds)
        return [each.nbytes >> 10 for each in found if each.collective is Collective.ALL_REDUCE]

    assert missing() == [16, 1024, 32768, 1, 128, 4096, 262144]
    small, large = row(1 << 10, ONE, NCCL)._replace(host_seconds=1e-5), row(1 << 14, NCCL, ONE)
    assert missing(small, large) == [1024, 128, 4]
    assert missing(small, row(1 << 14, ONE, NCCL), seconds=0.1) == [128]


def test_a_job_leaves_out_a_size_that_would_take_too_much_of_any_budget():
    timed = row(1 << 20, ONE, NCCL)._replace(host_seconds=1e-3)
    slower = timed._replace(collective=Collective.ALL_GATHER, host_seconds=4e-3)
    missing = agenda.OF_A_JOB._replace(most_row_seconds=2).missing(Results([timed, slower]), NCCL, 100)
    largest = [
        max(each.nbytes >> 20 for each in missing if each.collective is one.collective) for one in (timed, slower)
    ]
    assert largest == [32, 4]


def test_a_host_never_makes_a_call_that_the_user_did_not():
    with on_host() as comm:
        for _ in range(50):
            comm.all_reduce(whole_numbers(3, 1000))
        assert (comm.explain(4000).to_dict()["origin"], entry_of(comm).path.exists()) == ("modelled", False)


@pytest.mark.parametrize("arguments", [(-1,), (1.5,), (8, "all_sum")])
def test_explain_refuses_bad_arguments(arguments):
    with pytest.raises(topocomm.TopocommError, match=r"nbytes|all_sum"):
        on_host().explain(*arguments)


def test_a_path_that_was_wrong_never_serves_for_want_of_another():
    usual = Candidate("direct", "one-shot", HOST)
    store(on_host(), row(4096)._replace(timings=(Timing(usual, 1e-6, 5, wrong=3),)))
    with pytest.raises(topocomm.DeviceError, match="gave wrong results"):
        choice(4096)


def test_a_user_with_no_home_has_no_cache(monkeypatch):
    monkeypatch.setenv("TOPOCOMM_CACHE_DIR", "~no-such-user/cache")
    assert "cannot be written" in store(on_host(), row(4096, RING))
    assert choice(4096)["choice"]["name"] == "ring"
