"""The back end is built once for all the ranks. If that fails, the job goes on with gloo."""

import os
import sysconfig
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import rank
from tests.support.torch_jobs import gloo_calls, job
from topocomm.integrations.pytorch import builder


def with_nothing_built(data):
    usual = sysconfig.get_path
    sysconfig.get_path = lambda name: data if name == "data" else usual(name)
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.tensor([1.0 + rank()]), group=dist.new_group())
    dist.all_reduce(total)
    return total.item(), gloo_calls()


def first_job(folder, script, data):
    """Its compiler is a shell script."""
    (compiler := folder / "c++").write_text(f"#!/bin/sh\necho run >> {folder}/runs; sleep 1\n{script}\n")
    compiler.chmod(0o755)
    outcome = job(with_nothing_built, 3, str(data), env={"CXX": str(compiler), "TOPOCOMM_CACHE_DIR": str(folder)})
    assert (folder / "runs").read_text() == "run\n"
    assert outcome.stderr.count("building its back end") == 1
    return outcome


def test_one_rank_builds_for_all_in_the_cache_if_the_environment_cannot_be_written(tmp_path):
    script = f'while [ "$1" != -o ]; do shift; done; cp {builder.library()} "$2"'
    assert first_job(tmp_path, script, Path(os.devnull)) == [[18, 0]] * 3
    assert len(list(tmp_path.glob("torch/*.so"))) == 1


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("echo 'error: no Python.h' >&2; exit 1", "error: no Python.h. It needs Python's headers"),
        pytest.param(
            'while [ "$1" != -o ]; do shift; done; echo > "$2"', "to have it built again", marks=pytest.mark.full
        ),
    ],
)
def test_if_it_cannot_be_built_or_loaded_one_warning_names_the_remedy(tmp_path, script, words):
    outcome = first_job(tmp_path, script, tmp_path)
    assert outcome == [[18, 1]] * 3
    assert (outcome.stderr.count("warning"), words in outcome.stderr) == (1, True)
