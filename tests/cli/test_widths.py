"""Every command's output fits the terminal, and loses nothing by it."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.text import Text

from tests.support.commands import command, succeeded
from topocomm.cli import output
from topocomm.cli.drawing.tables import Table
from topocomm.cli.drawing.terminal import section
from topocomm.cli.drawing.wrapping import wrap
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
    assert [line.split()[0] for line in printed(40, "topo --presets") if line[0] != " "] == list(PRESETS)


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
    assert (upper[0], lower[0]) == (names[:8], names[8:])
    assert (upper[1:], lower[1:]) == ([row[:9] for row in rows], [row[:1] + row[9:] for row in rows])


def test_text_cells_and_headings_wrap_but_figures_do_not(printed):
    rows = [["tree", "12.50 ms", "six trees of 25 GB/s each"], ["ps", "1.5 us", "one"]]
    assert printed(35, [output.table(["Name", "Modelled time", "Shape"], rows)]) == [
        "Name  Modelled time  Shape",
        "tree       12.50 ms  six trees of",
        "                     25 GB/s each",
        "ps           1.5 us  one",
    ]
    assert printed(30, [output.table(["Name", "Modelled time", "Shape"], rows)])[:2] == [
        "      Modelled",
        "Name      time  Shape",
    ]


def test_lists_and_branches_have_hanging_indents(printed):
    parts = [*section("Notes", ["one two three 25 GB/s"]), "  one two three four five", "├─ one two three four five"]
    assert printed(20, parts)[2:] == [
        "  - one two three",
        "    25 GB/s",
        "  one two three",
        "    four five",
        "├─ one two three",
        "│  four five",
    ]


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


@given(st.sampled_from(["", "  ", "  - ", " " * 50]), WORDS, st.integers(10, 60))
def test_any_text_fits_and_keeps_its_characters(margin, text, width):
    lines = list(wrap(Text(margin + text), width))
    assert max(line.cell_len for line in lines) <= width
    assert "".join(line.plain for line in lines).replace(" ", "") == (margin + text).replace(" ", "")


@given(st.lists(st.lists(WORDS.map("a{}".format), min_size=5, max_size=5), max_size=3), st.integers(20, 90))
def test_any_table_fits(rows, width):
    assert max(line.cell_len for line in Table(["A", "B", "C", "D", "E"], rows).lines(width)) <= width
