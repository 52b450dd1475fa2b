"""The files were written by the second release. Of its two servers' logs, one has been rewritten. Never change them."""

import shutil
from pathlib import Path

import pytest

from tests.formats import history_of_a_store
from tests.support.servers import addresses, running
from topocomm import kv

HERE = Path(__file__).parent


@pytest.fixture
def expected(tmp_path):
    with kv.create() as store:
        history_of_a_store.make(store, tmp_path / "c")
        return history_of_a_store.go_on(store)


@pytest.mark.parametrize("kind", ["local", "dist_async"])
def test_a_checkpoint_opens_whole(kind, expected):
    with kv.create(kind) as store:
        store.load(HERE / "checkpoint-2.safetensors")
        assert (store.metadata, history_of_a_store.go_on(store)) == ({"step": 3}, expected)


def test_the_state_of_two_servers_opens_whole_as_the_default_store(tmp_path, expected):
    for number in "01":
        (tmp_path / number).mkdir()
        shutil.copyfile(HERE / f"server-log-1.{number}", tmp_path / number / "log")
    with running(2, state=tmp_path) as servers:
        # Once more, from the logs as they have been upgraded.
        for each in servers:
            each.restart()
        with pytest.raises(ValueError, match="resume=True"):
            kv.create("dist_async", servers=addresses(servers))
        with kv.create("dist_async", servers=addresses(servers), resume=True) as store:
            assert (store.num_pushes, history_of_a_store.go_on(store)) == (3, expected)
