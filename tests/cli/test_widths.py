"""Every command's output fits the terminal, and loses nothing by it."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.text import Text

from tests.support.commands import command, succeeded
from topocomm.cli import output
from topocomm.cli.drawing.terminal import section
from topocomm.topology.presets import PRESETS


@pytest.fixture
def printed(capsys, monkeypatch):
    """Gives the lines that a command, or `output.show`, prints on a terminal of some width."""

    def lines(columns, what):
        monkeypatch.setenv("COLUMNS", str(columns))
        if isinstance(what, str):
            found = succeeded(command(*what.split())).splitlines()
        else:
            output.show(what)
            found = capsys.readouterr().out.splitlines()
        assert max(map(cell_len, found)) <= columns
        return found

    return lines


def figures(lines):
    return sorted(re.findall(r"(?<![\w.])\d+(?:\.\d+)?", " ".join(lines)))


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_fits_with_all_its_figures(preset, printed):
    whole = figures(printed(2000, f"topo {preset}"))
    assert figures(printed(80, f"topo {preset}")) == figures(printed(40, f"topo {preset}")) == whole


@pytest.mark.parametrize(
    "words",
    [
        "topo --presets",
        "plan --topology dgx1-v100 --gpus 0,1,2,4,5 --size 25M",
        "predict --topology bridged-pairs --model resnet50 --step-ms 100",
    ],
)
def test_planning_commands_fit(words, printed):
    assert set(figures(printed(80, words))) == set(figures(printed(2000, words)))


def test_the_presets_are_listed_in_a_narrow_terminal(printed):
    assert [line.split()[0] for line in printed(40, "topo --presets")[1:] if line[0] != " "] == list(PRESETS)


def test_bench_fits_but_for_the_columns_of_nccl_tests(monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    flags = ["--device", "cpu", "-g", "2", "-b", "1K", "-e", "1K", "-n", "1", "--algorithm", "tree,ring,direct,ps"]
    lines = succeeded(command("bench", *flags)).splitlines()
    wide = [line for line in lines if len(line) > 50]
    assert [line.split()[:2] for line in wide[3:]] == [["1024", "256"]] * 4
    assert all(line.startswith("#") for line in lines if line not in wide)


def test_a_wide_matrix_continues_in_blocks_that_name_their_rows(printed):
    names = [f"GPU{gpu}" for gpu in range(16)]
    rows = [[name, *(f"{100 + row}.{column}" for column in range(16))] for row, name in enumerate(names)]
    lines = printed(80, [output.table(["", *names], rows, right=True)])
    upper, lower = ([line.split() for line in block.splitlines()] for block in "\n".join(lines).split("\n\n"))
    assert (upper[0], lower[0]) == (names[:10], names[10:])
    assert (upper[1:], lower[1:]) == ([row[:11] for row in rows], [row[:1] + row[11:] for row in rows])


def test_text_cells_wrap_but_figures_do_not(printed):
    rows = [["tree", "12.50 ms", "six trees of 25 GB/s each"], ["ps", "1.5 us", "one"]]
    assert printed(31, [output.table(["Name", "Time", "Shape"], rows)]) == [
        "Name      Time  Shape",
        "tree  12.50 ms  six trees of 25",
        "                GB/s each",
        "ps      1.5 us  one",
    ]


def test_lists_have_hanging_indents_and_no_markup(printed):
    assert printed(20, list(section("Notes", ["one [b]two :x: three"])))[2:] == ["  - one [b]two :x:", "    three"]


def test_wrapped_text_keeps_its_style(printed, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert [line[:4] for line in printed(30, [Text("a" * 20 + " " + "b" * 20, "bold")])] == ["\x1b[1m"] * 2


def test_a_pipe_and_a_file_get_120_columns(monkeypatch, tmp_path):
    monkeypatch.delenv("COLUMNS", raising=False)
    piped = succeeded(command("topo", "dgx2"))
    output.show(["word " * 100], str(tmp_path / "text"))
    for text in (piped, (tmp_path / "text").read_text()):
        assert 80 < max(map(len, text.splitlines())) <= 120


WORDS = st.text("ab1 漢", max_size=70)


@given(st.lists(st.lists(WORDS.map("a{}".format), min_size=5, max_size=5), max_size=3), st.integers(20, 90))
def test_any_table_fits_and_keeps_its_characters(rows, width):
    text = output.rendered([output.table(["A", "B", "C", "D", "E"], rows)], width)
    assert max(map(cell_len, text.splitlines())) <= width
    assert text.count("1") >= str(rows).count("1")
