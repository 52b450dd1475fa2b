"""A file is replaced whole, and no draft of it stays for long."""

import os

import pytest

from topocomm import files
from topocomm.tuning.cache import Entry


@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_a_file_is_replaced_whole_or_not_at_all_and_stays_private(has_unnamed_files, tmp_path, monkeypatch):
    if not has_unnamed_files:
        monkeypatch.setattr(files, "_O_TMPFILE", os.O_DIRECTORY)
    (path := tmp_path / "file").write_text("old")
    path.chmod(0o600)
    with pytest.raises(ZeroDivisionError), files.replacing(path) as file:
        file.write(b"half" * (1 // 0))
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
    files.replace_file(path, b"new")
    assert (list(tmp_path.iterdir()), path.read_text(), path.stat().st_mode & 0o777) == ([path], "new", 0o600)


def test_the_cache_removes_the_draft_of_a_killed_writer(empty_cache):
    entry = Entry("rates", 1, {}, lambda root: root.value)
    entry.update(lambda _: {})
    (draft := empty_cache / f".{entry.path.name}.0f.draft").write_text("{")
    entry.update(lambda _: {"n": 1})
    assert (draft.exists(), entry.read()["n"]) == (False, 1)
